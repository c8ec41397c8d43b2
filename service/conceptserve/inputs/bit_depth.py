"""16-bit files whose values use only the low bits, as sensors of 10, 12 or 14 bits write them."""

import io
import re
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from conceptserve.bundle.manifest import FULL_RANGE
from conceptserve.inputs.image_size import require_short_sides

_DEPTHS = (8, 10, 12, 14, 16)
_HOT_PIXELS = 10_000  # one value in this many may be a sensor's defect, and says nothing of depth
_SBIT = re.compile(rb"\x00\x00\x00[\x01-\x04]sBIT([\x01-\x0f])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


class WideFile(NamedTuple):
    """A file of more than 8 bits a channel."""

    white_level: int  # of the bits that it uses
    values: np.ndarray | None = None  # height × width × channels; None if it uses the full range

    def narrowed(self, image: Image.Image, white_level: int | None) -> Image.Image:
        """The file's `image` in 8 bits, with white at this level, or else at the file's own."""
        white_level = white_level or self.white_level
        if self.values is None or white_level == FULL_RANGE:
            return image
        steps = (np.arange(FULL_RANGE + 1) * 256 // (white_level + 1)).clip(max=255)
        pixels = steps.astype(np.uint8)[self.values]
        if pixels.shape[2] == 4 and self.values[..., 3].max() > white_level:
            pixels[..., 3] = self.values[..., 3] >> 8  # the alpha may have a range of its own
        narrow = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        narrow.info = dict(image.info)
        if (key := narrow.info.pop("transparency", None)) is not None:
            narrow.putalpha(Image.fromarray((self.values != np.array(key)).any(2)))
        return narrow

    def mismatch(self, white_level: int) -> str:
        """A warning if a model with this white level probably sees the file wrongly."""
        own, expected = self.white_level.bit_length(), white_level.bit_length()
        if own < expected == 16:
            return (
                f"the image uses only {own} of its 16 bits, so the model sees it as dark; scale "
                "it to the full range, or train the model again if it learned from such files"
            )
        if own > expected:
            done = "scaled it by its full range" if own == 16 else "took higher values as white"
            return f"the image uses {own} bits, and the training images used {expected}; {done}"
        return ""


def read_wide(image: ImageFile.ImageFile, data: bytes) -> WideFile | None:
    """None for a file of 8 bits. `image` was opened from `data`, and is not loaded yet."""
    if not is_wide(image):
        return None
    layout = _layout(image)
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        return WideFile(FULL_RANGE)  # Pillow scales it by the white level in its header
    values = np.atleast_3d(np.asarray(image))
    if values.dtype == np.uint8:  # Pillow keeps only the high byte of a colour
        values = values.astype(np.uint16) << 8
        if _used_bits(values) < 16:
            values |= _low_bytes(data, layout)
    if (bits := _used_bits(values)) < 16:
        bits = max(bits, _stated_bits(image, data, values))
    return WideFile(2**bits - 1, values if bits < 16 else None)


def is_wide(image: Image.Image) -> bool:
    """Needs only the file's header."""
    if image.format not in ("PNG", "TIFF", "PPM"):
        return False
    return _is_wide_grey(image) or bool(re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _layout(image)))


def low_bits_as_png(image: Image.Image) -> bytes | None:
    """A 16-bit image that uses only the low bits, as a file, since the model must scale it."""
    require_short_sides(*image.size)
    if not _is_wide_grey(image) or _used_bits(np.atleast_3d(np.asarray(image))) == 16:
        return None
    chunks, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if "gamma" in image.info and "srgb" not in image.info:
        chunks.add(b"gAMA", round(image.info["gamma"] * 100_000).to_bytes(4))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    kept = {key: image.info[key] for key in ("icc_profile", "transparency") if key in image.info}
    plain = Image.fromarray(np.asarray(image).astype(np.uint16))
    plain.save(file, "PNG", compress_level=1, pnginfo=chunks, exif=exif, **kept)
    return file.getvalue()


def _is_wide_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _layout(image: Image.Image) -> str:
    """Pillow's name for how the file stores a pixel, such as RGB;16B."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _low_bytes(data: bytes, layout: str) -> np.ndarray:
    """Decodes a colour file as if it had the other byte order, which keeps the other byte."""
    has_grey = layout.startswith("LA")  # Pillow has one order for it, but it fits in four bytes
    other = "RGBA" if has_grey else layout[:-1] + _OTHER_ORDER[layout[-1]]
    with Image.open(io.BytesIO(data), formats=("PNG", "TIFF")) as image:
        image.tile = [
            tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
            for tile in image.tile
        ]
        return np.asarray(image)[..., [1, 1, 1, 3]] if has_grey else np.asarray(image)


def _used_bits(values: np.ndarray) -> int:
    colours = values[..., :3]
    allowed = colours.size // _HOT_PIXELS
    return next(n for n in _DEPTHS if np.count_nonzero(colours > 2**n - 1) <= allowed)


def _stated_bits(image: Image.Image, data: bytes, values: np.ndarray) -> int:
    """The depth that the header gives for values that look dark, or 0 if it gives none."""
    if image.format == "TIFF":
        return 12 if image.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,)) else 0
    if image.format != "PNG" or not (found := _SBIT.search(data, 0, data.find(b"IDAT"))):
        return 0
    # By the standard, sBIT is the depth before the values were scaled to the full range, and then
    # the picture really is dark. Some cameras write it and don't scale, which the low bits show.
    bits = ord(found[1])
    present = np.flatnonzero(np.bincount(values[..., :3].ravel()))
    original = present >> (16 - bits)
    is_shifted = present == original << (16 - bits)
    is_stretched = np.abs(present - original * FULL_RANGE / (2**bits - 1)) < 1.5
    return 16 if is_shifted.all() or is_stretched.all() else bits
