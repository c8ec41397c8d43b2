"""The largest image that is decoded."""

from conceptserve.errors import InvalidInputError

MAX_PIXELS = 80_000_000
# Resizing takes dozens of bytes for each pixel along a side, however short the other side is.
MAX_SIDE = 1_000_000


def require_short_sides(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InvalidInputError(
            f"got an image of {width} × {height} pixels; expected at most {MAX_SIDE:,} a side. "
            "Scale it down"
        )
