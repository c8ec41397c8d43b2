"""Finding each picture's mask, and reading it however it was saved."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from conceptserve import InvalidInputError
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.masks import find_masks, read_mask

SIZE = (90, 60)


def disc(scale=1):
    y, x = (np.mgrid[: 60 * scale, : 90 * scale] + 0.5) / scale
    return np.hypot(x - 25, y - 20) < 12


REGION = disc()
SOFT = Image.fromarray(disc(8)).convert("L").resize(SIZE, Image.Resampling.LANCZOS)


def painted(region, background):
    return Image.fromarray(np.where(REGION[..., None], region, background).astype(np.uint8))


def palette(colours):
    image = Image.fromarray(REGION.astype(np.uint8))
    image.putpalette(colours)
    return image


def labels(left, right):
    return Image.fromarray((REGION * np.where(np.arange(90) < 25, left, right)).astype(np.uint8))


def with_clear_margin():
    image = painted([255] * 4, [0, 0, 0, 255])
    image.paste((255, 255, 255, 0), (80, 0, 90, 60))
    return image


EXACT = {
    "bits.png": Image.fromarray(REGION),
    "ones.png": labels(1, 1),
    "white.bmp": labels(255, 255),
    "labels.png": labels(1, 5),
    "one and white.png": labels(1, 255),
    "palette.png": palette([0, 0, 0, 128, 0, 0]),
    "palette.gif": palette([0, 0, 0, 0, 128, 0]),
    "black palette.png": palette([0] * 6),
    "blue.png": painted([0, 0, 128], [0, 0, 0]),
    "opaque.png": painted([255, 0, 0, 255], [0, 0, 0, 255]),
    "black paint.png": painted([0, 0, 0, 255], [255, 255, 255, 0]),
    "faint paint.png": painted([255, 0, 0, 80], [0, 0, 0, 0]),
    "grey and alpha.png": painted([0, 255], [0, 0]),
    "margin.png": with_clear_margin(),
    "wide ones.png": Image.fromarray(REGION.astype(np.uint16)),
    "wide.tif": Image.fromarray(REGION.astype(np.uint16) * 65535),
    "floats.tif": Image.fromarray(REGION.astype(np.float32)),
}
NEAR = {
    "soft.png": SOFT,
    "soft floats.tif": Image.fromarray(np.asarray(SOFT, np.float32) / 255),
    "white.jpg": labels(255, 255),
    "red.jpg": painted([255, 0, 0], [0, 0, 0]),
    "lossy.webp": labels(255, 255),
    "larger.png": Image.fromarray(disc(3)),
    "smaller.png": SOFT.resize((45, 30)),
}


@pytest.mark.parametrize("file", [*EXACT, *NEAR])
def test_every_way_to_save_a_mask_gives_the_same_region(file, tmp_path):
    (EXACT | NEAR)[file].save(tmp_path / file)
    found = read_mask(tmp_path / file, SIZE)
    assert found.dtype == bool
    assert (found != REGION).sum() <= (0 if file in EXACT else 0.08 * REGION.sum())


def test_a_mask_is_turned_upright_and_must_have_its_pictures_proportions(tmp_path):
    exif, turned = Image.Exif(), labels(255, 255).transpose(Image.Transpose.ROTATE_90)
    exif[ExifTags.Base.Orientation] = 6
    turned.save(file := tmp_path / "a.png", exif=exif)
    assert (read_mask(file, SIZE) == REGION).all()
    with pytest.raises(InvalidInputError, match=r"is 90 × 60; expected .* 90 × 90. Draw it"):
        read_mask(file, (90, 90))
    turned.save(file)
    with pytest.raises(InvalidInputError, match="EXIF rotation"):
        read_mask(file, SIZE)


@pytest.mark.parametrize(("mode", "colour"), [("L", 0), ("RGB", 0), ("RGBA", (255, 255, 255, 0))])
def test_an_empty_mask_has_no_region(mode, colour, tmp_path):
    Image.new(mode, SIZE, colour).save(tmp_path / "a.png")
    assert not read_mask(tmp_path / "a.png", SIZE).any()


def test_a_thin_line_survives_a_smaller_picture(tmp_path):
    Image.fromarray(np.eye(240, 360, dtype=bool)).save(tmp_path / "a.png")
    assert (read_mask(tmp_path / "a.png", SIZE) == np.eye(60, 90)).all()


def test_a_damaged_mask_is_named(tmp_path):
    (tmp_path / "a.png").write_text("{}")
    with pytest.raises(InvalidInputError, match=r"a.png \(it isn't an image\)"):
        read_mask(tmp_path / "a.png", SIZE)


@pytest.fixture
def find(tmp_path):
    def run(pictures, masks, folder="masks"):
        for file in [*(tmp_path / p for p in pictures), *(tmp_path / folder / m for m in masks)]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        examples = [Example(tmp_path / p, Path(p).parent.name, None, p) for p in pictures]
        found = find_masks(tmp_path / folder, examples)
        return [mask and mask.relative_to(tmp_path / folder).as_posix() for mask in found]

    return run


def test_masks_are_found_by_stem_in_any_subfolder(find):
    masks = ["1.png", "1.json", "._1.png", "a/2.PNG", "9.png"]
    assert find(["a/1.jpg", "b/2.jpg", "b/3.jpg"], masks) == ["1.png", "a/2.PNG", None]


def test_subfolders_tell_repeated_stems_apart(find):
    pictures = [
        "test/a/1.jpg",
        "test/b/1.jpg",
        "test/good/1.jpg",
        "test/a/2.jpg",
        "test/good/3.jpg",
    ]
    masks = ["test/a/1.png", "train/a/1.png", "B/1.png", "train/a/2.png", "a/3.png"]
    assert find(pictures, masks) == ["test/a/1.png", "B/1.png", None, None, None]


def test_a_picture_is_not_its_own_mask(find):
    assert find(["all/a/1.jpg", "all/a/2.jpg"], ["a/1.png"], "all") == ["a/1.png", None]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (["1.png"], r"could belong to .*a/1.jpg or .*b/1.jpg.*masks/a/1.png"),
        (["a/1.png", "a/1.bmp"], "both fit .*a/1.jpg"),
        (["1_mask.png"], "has '1_mask.png'; expected .* such as 1.png"),
        (["notes.txt"], "has no mask images"),
        ([], "is not a folder"),
    ],
)
def test_masks_that_cant_be_matched_are_refused(find, masks, message):
    with pytest.raises(InvalidInputError, match=message):
        find(["a/1.jpg", "b/1.jpg"], masks)
