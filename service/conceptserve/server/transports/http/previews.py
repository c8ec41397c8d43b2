"""A picture as the server decodes it, in a format that every browser shows."""

import base64

from conceptserve.inputs.images import encode_image, open_upright
from conceptserve.protocol.json_form import to_bytes

_SIDE = 1600
_LOSSLESS_PIXELS = 512 * 512  # a small picture is enlarged, which would show JPEG's artefacts


def preview(file: bytes) -> bytes:
    """The width and height are those of the whole upright picture, which boxes refer to."""
    image, (width, height) = open_upright(file, _SIDE // 2)
    image.thumbnail((_SIDE, _SIDE))
    encoded = encode_image(image, "PNG" if width * height <= _LOSSLESS_PIXELS else "JPEG")
    return to_bytes({"image": base64.b64encode(encoded).decode(), "width": width, "height": height})
