"""Finding text that is in one place but differs between pictures, such as a camera's date."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from conceptserve_training.inputs.images.marks import SMALL_SIDE, Mark, box_mask, strokes

_FEWEST = 8  # pictures
_DENSE = 0.15  # the share of strokes among the pixels of a line of text
_AREA = (0.003, 0.1)  # of the picture
_MARGIN = 0.2  # of the side; further in, the subject is often in the same place too


def find_caption(
    pictures: Sequence[np.ndarray], others: np.ndarray, inside: np.ndarray
) -> tuple[Mark, list[int]] | None:
    """A line that touches `inside` and is dense with strokes in most pictures, unlike in `others`.

    Returns the text of the picture with the calmest background, and which pictures have any.
    """
    height, width = inside.shape
    if min(height, width) < SMALL_SIDE or len(pictures) < _FEWEST:
        return None
    own, usual = (np.stack(list(map(strokes, some))) for some in (pictures, others))
    window = (1, height // 24, width // 8)
    most, rest = (
        np.quantile(ndimage.uniform_filter(found.astype(np.float32), window), share, axis=0)
        for found, share in ((own, 0.25), (usual, 0.5))
    )
    top, left = round(_MARGIN * height), round(_MARGIN * width)
    dense = (most >= _DENSE) & (most >= 4 * rest)
    pieces = ndimage.label(dense)[0]
    sizes = np.bincount(pieces[dense & inside], minlength=1)
    if not sizes.any():
        return None
    line = pieces == sizes.argmax()
    if line[top:-top, left:-left].any() or not _AREA[0] < line.mean() < _AREA[1]:
        return None
    mark = Mark(pictures[0], ndimage.maximum_filter(line, (height // 48, width // 16)), False)
    box = box_mask(mark.box, inside.shape)
    around = ndimage.maximum_filter(box, height // 8) & ~box
    shares = own[:, box].mean(1)
    calmest = int(np.where(shares >= np.median(shares), own[:, around].mean(1), np.inf).argmin())
    if not shares[calmest]:
        return None
    mark = Mark(pictures[calmest], own[calmest] & box, moves=False, varies=True)
    having = [index for index, one in enumerate(pictures) if mark.locate(one) is not None]
    return (mark, having) if 2 * len(having) >= len(pictures) else None
