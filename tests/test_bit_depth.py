"""16-bit files that use only their low bits are scaled alike in training and serving."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import conceptserve_training
from conceptserve import load
from conceptserve.bundle.manifest import ImageSpec
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.demo import demo_directory
from conceptserve.inputs.images import decode_image, decode_with_warning, open_file, open_upright
from conceptserve.inputs.raw import raw_input
from conceptserve_training.data.sources import read_source
from conceptserve_training.inputs.images.kind import ImageKind
from conceptserve_training.recipe import Recipe

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def spec(bits=16, channels=1):
    return ImageSpec(height=16, width=16, channels=channels, white_level=2**bits - 1)


def saved(values, image_format="PNG", **options):
    Image.fromarray(values).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def colour_png(values):
    """Pillow can't write 16 bits in more than one channel."""

    def chunk(body):
        return (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)

    header = struct.pack(">IIBB3x", 16, 16, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def colour_tiff(values, order, deflated):
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 110, 277: 3}
    entries = [struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items()]
    entries.append(struct.pack(f"{order}HHII", 279, 4, 1, len(strip)))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 8)
    return start + b"".join(entries) + bytes(4) + strip


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_every_level_of_a_grey_file_is_kept(bits, image_format):
    file = saved(RAMP << (bits - 8), image_format)
    pixels, _, warning = decode_with_warning(file, spec(bits))
    assert (pixels[..., 0] == RAMP).all()
    assert not warning
    assert (np.asarray(open_upright(file, 16)[0]) == RAMP).all()  # as it is displayed


@pytest.mark.parametrize(
    "file",
    [
        colour_png(COLOURS << 4),
        *(colour_png(np.dstack([COLOURS << 4, RAMP * 0 + alpha])) for alpha in (4095, 65535)),
        *(colour_tiff(COLOURS << 4, order, deflated) for order in "<>" for deflated in (0, 1)),
    ],
    ids=lambda file: str(len(file)),
)
def test_every_level_of_a_colour_file_is_kept(file):
    assert (decode_image(file, spec(12, 3))[0] == COLOURS).all()


def test_transparency_and_rotation_still_apply():
    hidden = RAMP == 7
    expected = np.where(hidden, 255, RAMP)
    with_alpha = colour_png(np.dstack([RAMP << 4, ~hidden * 65535]))
    for file in (with_alpha, saved(RAMP << 4, transparency=7 << 4)):
        assert (decode_image(file, spec(12))[0][..., 0] == expected).all()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for image_format in ("PNG", "TIFF"):
        file = saved(np.rot90(RAMP << 4), image_format, exif=exif)
        for sent in (file, raw_input(Image.open(io.BytesIO(file))).value):
            assert (decode_image(sent, spec(12))[0][..., 0] == RAMP).all()


def test_a_model_without_a_white_level_reads_as_ever_and_warns():
    assert "white_level" not in spec().model_dump()
    assert (decode_image(saved(RAMP << 4), spec())[0][..., 0] == RAMP >> 4).all()
    assert (decode_image(colour_png(COLOURS << 4), spec(16, 3))[0] == COLOURS >> 4).all()
    model = load(demo_directory() / "fashion")
    dark, full = model.predict_batch([saved(RAMP << 4), saved(RAMP << 8)])
    assert "uses only 12 of its 16 bits" in dark.warnings[0]
    assert not full.warnings


@pytest.mark.parametrize(
    ("values", "shown", "warning"),
    [
        (RAMP.astype(np.uint8), RAMP, ""),
        (RAMP << 2, RAMP >> 2, ""),  # a dim picture stays dim
        (RAMP << 5, (RAMP * 2).clip(max=255), "took higher values as white"),
        (RAMP << 8, RAMP, "scaled it by its full range"),
    ],
)
def test_other_depths_sent_to_a_12_bit_model(values, shown, warning):
    pixels, _, given = decode_with_warning(saved(values), spec(12))
    assert (pixels[..., 0] == shown).all()
    assert given.partition("; ")[2] == warning


def test_a_hot_pixel_doesnt_set_the_depth():
    values = np.tile(RAMP << 4, (8, 8))
    values[3, 3] = 65535
    assert open_file(saved(values), 1).wide.white_level == 4095


def test_a_header_tells_a_dark_picture_from_a_shallow_one():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([12]))
    files = [
        saved(RAMP, pnginfo=chunks),
        saved(RAMP << 4, pnginfo=chunks),  # scaled, as the standard asks
        b"P5 16 16 4095\n" + RAMP.astype(">u2").tobytes(),  # scaled by Pillow
    ]
    assert [open_file(file, 1).wide.white_level for file in files] == [4095, 65535, 65535]


@pytest.mark.parametrize(
    ("depths", "bits", "warns"),
    [([10] * 200 + [12], 12, False), ([16] * 20 + [10], 16, False), ([12, 12, 16], 16, True)],
)
def test_training_takes_the_brightest_file(tmp_path, capsys, depths, bits, warns):
    (tmp_path / "a").mkdir()
    for index, depth in enumerate(depths):
        (tmp_path / "a" / f"{index}.png").write_bytes(saved(RAMP << (depth - 8)))
    assert ImageKind.infer_spec(read_source(tmp_path).examples, Recipe(), ()) == spec(bits)
    assert ("nearly black" in capsys.readouterr().err) == warns


def test_a_model_of_12_bit_files_answers_as_for_8_bits(digit_folders, tmp_path, capsys):
    files = sorted(digit_folders.glob("train/*/*"))[::4]
    for file in files:
        (folder := tmp_path / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / file.name).write_bytes(saved(np.asarray(Image.open(file), np.uint16) << 4))
    folders = {"out": tmp_path / "out", "checkpoints": tmp_path / "checkpoints"}
    path = conceptserve_training.train(
        "protonet", tmp_path / "data", settings={"episodes": 2}, **folders
    )
    assert "use 12 bits, so 4,095 is taken as white" in capsys.readouterr().err
    manifest = open_bundle(path).manifest
    assert (manifest.format_version, manifest.input.white_level) == (2, 4095)

    wide = folder / files[-1].name
    replies = load(path).predict_batch([files[-1], wide, Image.open(wide)])
    assert [reply.probability for reply in replies] == pytest.approx([replies[0].probability] * 3)
    assert not any(reply.warnings for reply in replies)
    originals = {Image.open(file).tobytes() for file in files}
    with zipfile.ZipFile(path / "exemplars.zip") as archive:
        shown = {Image.open(archive.open(name)).tobytes() for name in archive.namelist()}
    assert shown
    assert shown <= originals
