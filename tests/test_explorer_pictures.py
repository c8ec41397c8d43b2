"""Pictures in the explorer page: every format, every rotation, and enlarging."""

# ruff: noqa: F811

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from browsers import answered, browser, upload, visit  # noqa: F401
from conceptserve import load
from conceptserve.cli.demo import demo_directory
from conceptserve.inputs.images import encode_image, open_upright
from servers import eventually, fetch, held, serving
from test_dicom import dicom

PREVIEW = "/explorer/models/fashion/preview"


@pytest.fixture(scope="module")
def demo():
    with serving(demo_directory()) as server:
        yield server


def corner(width=80):
    """One white quarter, so that each rotation and reflection looks different."""
    image = Image.new("RGB", (width, width // 2))
    image.paste("white", (0, 0, width // 2, width // 4))
    return image


def saved(image, image_format, orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, exif=exif.tobytes())
    else:
        image.save(file, image_format, exif=exif)
    return file.getvalue()


def drawn(canvas):
    return Image.open(io.BytesIO(base64.b64decode(canvas.evaluate("c => c.toDataURL()")[22:])))


def look(image):
    quarters = np.asarray(image.convert("L").resize((2, 2), Image.Resampling.NEAREST)) > 127
    return image.width > image.height, quarters.tolist()


def send(page, name, file):
    page.get_by_role("button", name="Clear").click()
    upload(page, name, file)
    expect(page.locator(".preview canvas[data-drawn]")).to_be_visible()
    return answered(page)


def test_every_format_and_rotation_is_shown_as_the_server_sees_it(visit, demo):
    page = answered(visit(demo, "fashion"))
    cases = [("JPEG", orientation) for orientation in range(2, 9)]
    cases += [("WEBP", 5), ("PNG", 8), ("AVIF", 6), ("TIFF", 3), ("HEIF", 6)]
    files = {f"{turn}.{form}": saved(corner(), form, turn) for form, turn in cases}
    for name, file in (files | {"scan.dcm": dicom(np.asarray(corner().convert("L")))}).items():
        shown = drawn(send(page, name, file).locator(".preview canvas"))
        assert look(shown) == look(open_upright(file, 80)[0]), name
        assert name == "scan.dcm" or look(shown) != look(corner()), name


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "TIFF"])
def test_boxes_lie_in_the_right_place_on_a_large_rotated_photo(visit, demo, image_format):
    file = saved(corner(2000), image_format, 6)
    page = send(answered(visit(demo, "fashion")), "photo", file)
    terms = load(demo_directory() / "fashion").predict(file, top_k=6).explanation.terms
    expect(page.locator(".match canvas[data-drawn]")).to_have_count(4 * len(terms))
    shown, box, zoom = drawn(page.locator(".match canvas").first), terms[0].box, 400 / 2000
    assert shown.size == (200, 400)
    edge = ((box.x + box.width / 2) * zoom, box.y * zoom + 1)
    assert shown.getpixel(edge) == (255, 212, 0, 255)


def test_a_file_that_is_no_picture_is_named_with_the_formats(visit, demo):
    page = answered(visit(demo, "fashion"))
    for name, file, words in (
        ("notes.txt", b"hello", "notes.txt is not a picture; expected a JPEG, PNG"),
        ("$& empty.jpg", b"", "$& empty.jpg is not a picture; expected a JPEG, PNG"),
        ("cut.png", encode_image(corner())[:60], "cut.png: got a damaged image"),
    ):
        upload(page, name, file)
        expect(page.locator(".answer [role=alert]")).to_contain_text(words)
        expect(page.locator(".preview")).to_have_text("No picture")
        expect(page.get_by_role("button", name="Try again")).to_have_count(0)


def test_a_picture_enlarges_on_a_phone(visit, demo):
    page = answered(visit(demo, "fashion", width=360))
    for close in (lambda: page.keyboard.press("Escape"), page.get_by_role("dialog").click):
        (small := page.locator(".match button").nth(1)).click()
        expect(large := page.get_by_role("dialog").locator("[data-drawn]")).to_be_in_viewport()
        assert large.bounding_box()["width"] > 330 > 4 * small.bounding_box()["width"]
        close()
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(small).to_be_focused()


def test_a_preview_has_the_limits_of_a_prediction(directory, tmp_path, garment, monkeypatch):
    (tmp_path / "tokens").write_text(token := "0123456789abcdef")
    headers = {"Authorization": f"Bearer {token}"}
    limits = {"token_file": tmp_path / "tokens", "max_request_mb": 1, "max_queue_requests": 1}
    with serving(directory, **limits) as server, ThreadPoolExecutor() as pool:
        assert fetch(server, PREVIEW, garment).status == 401
        assert fetch(server, "/explorer/models").status == 401
        assert fetch(server, PREVIEW, garment, headers).json["width"] == 28
        assert fetch(server, PREVIEW, b"", headers | {"Content-Length": "2000000"}).status == 413
        bomb = fetch(server, PREVIEW, b"P5 20000 20000 255 ", headers)
        assert (bomb.status, "megapixels" in bomb.json["error"]["message"]) == (400, True)
        with held(monkeypatch, "fashion") as batches:
            call = pool.submit(fetch, server, "/v1/models/fashion:predict", garment, headers)
            eventually(lambda: batches)
            assert fetch(server, PREVIEW, garment, headers).status == 429
        assert call.result().status == 200
