"""Decoding image files to the pixels that a viewer shows, at a model's input size."""

import io
import threading
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from conceptserve.bundle.manifest import ImageSpec
from conceptserve.errors import InvalidInputError
from conceptserve.files import is_dicom_data
from conceptserve.inputs.bit_depth import WideFile, read_wide
from conceptserve.inputs.colours import as_shown
from conceptserve.inputs.image_size import MAX_PIXELS, require_short_sides

# Pillow knows dozens more, some of which run other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_EXPECTED = "expected a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, PNM or DICOM file"
# A small file can unpack to a gigabyte, so only a few large images are unpacked at once.
_LARGE_PIXELS = 16_000_000
_large_decodes = threading.BoundedSemaphore(2)


class Opened(NamedTuple):
    image: Image.Image  # upright, in grey or sRGB
    size: tuple[int, int]  # its full width and height
    wide: WideFile | None = None  # if the file has more than 8 bits a channel


def decode_image(data: bytes, spec: ImageSpec) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns uint8 pixels (height × width × channels) and the upright image's width and height."""
    return decode_with_warning(data, spec)[:2]


def decode_with_warning(data: bytes, spec: ImageSpec) -> tuple[np.ndarray, tuple[int, int], str]:
    """The warning is empty unless the file's depth doesn't suit the model."""
    image, size, wide = open_file(data, max(spec.height, spec.width), spec.white_level)
    return fit_image(image, spec), size, wide.mismatch(spec.white_level) if wide else ""


def decode_pixels(data: bytes, shape: tuple[int, int, int], spec: ImageSpec) -> np.ndarray:
    """The same pixels that a lossless file of them would give."""
    height, width, channels = shape
    if channels not in (1, 3, 4) or not 0 < height * width <= MAX_PIXELS:
        raise InvalidInputError(
            f"got {height} × {width} pixels of {channels} channels; expected 1, 3 or 4 channels, "
            f"and from one pixel to {MAX_PIXELS // 10**6} megapixels"
        )
    require_short_sides(width, height)
    if len(data) != height * width * channels:
        raise InvalidInputError(
            f"got {len(data)} bytes; expected {height * width * channels}, one for each of "
            f"{height} × {width} × {channels} values"
        )
    pixels = np.frombuffer(data, np.uint8).reshape(shape)
    return pixels if shape == spec.shape else fit_image(as_shown(image_from_pixels(pixels)), spec)


def fit_image(image: Image.Image, spec: ImageSpec) -> np.ndarray:
    resized = image.resize((spec.width, spec.height), Image.Resampling.BICUBIC)
    mode = "L" if spec.channels == 1 else "RGB"
    converted = resized if resized.mode == mode else resized.convert(mode)
    return np.asarray(converted).reshape(spec.shape)


def image_from_pixels(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def encode_image(image: Image.Image, image_format: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88)
    return buffer.getvalue()


def open_upright(
    data: bytes, at_least: int, white_level: int | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    """Returns an upright grey or sRGB image, and its full width and height."""
    return open_file(data, at_least, white_level)[:2]


def open_file(data: bytes, at_least: int, white_level: int | None = None) -> Opened:
    """A large JPEG is decoded at reduced scale, with both sides still `at_least` pixels long.

    Without a model's `white_level`, a 16-bit file is scaled by the bits that it uses, for display.
    """
    try:
        if is_dicom_data(data):
            return _open_dicom(data)
        return _open_with_pillow(data, at_least, white_level)
    except InvalidInputError:
        raise
    except UnidentifiedImageError:
        given = f"{len(data)} bytes that start with {data[:8]!r}" if data else "an empty file"
        raise InvalidInputError(f"got {given}; {_EXPECTED}") from None
    except Image.DecompressionBombError:
        raise InvalidInputError(
            f"got an image of more than {MAX_PIXELS // 10**6} megapixels; scale it down"
        ) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise InvalidInputError(
            f"got a damaged image ({str(error)[:100]}); {_EXPECTED} that is complete"
        ) from error


def _open_with_pillow(data: bytes, at_least: int, white_level: int | None) -> Opened:
    with Image.open(io.BytesIO(data), formats=_formats(data)) as image:
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        require_short_sides(width, height)
        # For HEIC, draft() would pick the thumbnail, which may be out of date after an edit.
        reduced = image.format != "HEIF" and image.draft(None, (at_least, at_least))
        with _turn_to_decode(image.width * image.height):
            wide = read_wide(image, data)
            png_depth = data[24] if image.format == "PNG" else 8
            rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            upright = shown_upright(wide.narrowed(image, white_level) if wide else image, png_depth)
    if not reduced:
        return Opened(upright, upright.size, wide)
    return Opened(upright, (height, width) if rotated else (width, height))


def _open_dicom(data: bytes) -> Opened:
    require_dicom_reader()
    from conceptserve.inputs.dicom import DicomFile

    file = DicomFile(data, MAX_PIXELS)
    with _turn_to_decode(file.pixel_count):
        image = as_shown(file.shown())
    return Opened(image, image.size)


def require_dicom_reader() -> None:
    if not find_spec("pydicom"):
        raise InvalidInputError(
            "got a DICOM file, which can't be read without pydicom; in the checkout, run "
            "`pip install '.[dicom]'`"
        )


def _turn_to_decode(pixel_count: int) -> AbstractContextManager[object]:
    return _large_decodes if pixel_count > _LARGE_PIXELS else nullcontext()


def shown_upright(image: Image.Image, png_depth: int = 8) -> Image.Image:
    """A copy with its EXIF rotation and colours applied, as a viewer shows it."""
    require_short_sides(*image.size)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise InvalidInputError(
            "got floating-point or signed pixels, which have no set white level; "
            "expected 8 or 16 unsigned bits a channel"
        )
    return as_shown(ImageOps.exif_transpose(image), png_depth)


def _formats(data: bytes) -> tuple[str, ...]:
    """The formats to try. The HEIC decoder is imported only when the first HEIC file arrives."""
    if data[4:8] != b"ftyp" or data[8:12] in (b"avif", b"avis"):
        return FORMATS
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise InvalidInputError(
            "got a HEIC file, which can't be read without pillow-heif; convert it to JPEG, or run "
            "`pip install pillow-heif`, whose wheels are under GPL 2.0"
        ) from None
    Image.register_open("HEIF", pillow_heif.HeifImageFile)
    return (*FORMATS, "HEIF")
