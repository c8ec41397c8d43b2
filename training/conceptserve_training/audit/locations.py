"""Whether patches lie on the object, and whether each prototype always matches the same part."""

from dataclasses import dataclass

import numpy as np

from conceptserve.bundle.manifest import PatchGrid
from conceptserve_training.audit.annotations import Annotations
from conceptserve_training.audit.gallery import TOP_PATCHES

_PUBLISHED_SIDE = 32 / 224  # the patch that Nauta et al. (2023) measure purity in
_DRAWS = 20


@dataclass(frozen=True)
class ScoreAndBaselines:
    patches: float
    random: float  # with a random cell of the same images
    centre: float  # with the middle of each


def on_object(
    grid: PatchGrid, cells: np.ndarray, annotations: Annotations
) -> ScoreAndBaselines | None:
    """The share of examples whose cell has its middle inside the object's box."""
    known = np.isfinite(annotations.boxes[:, 0])
    if not known.any():
        return None
    boxes, middles = annotations.boxes[known, None], _middles(grid)

    def share(points: np.ndarray) -> float:
        return float(((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(-1).mean())

    return ScoreAndBaselines(
        share(middles[cells[known], None]), share(middles), share(np.full(2, 0.5))
    )


def part_purity(
    grid: PatchGrid,
    activations: np.ndarray,  # examples × prototypes; −inf where nothing was found
    peaks: np.ndarray,
    annotations: Annotations,
    published_size: bool,
) -> ScoreAndBaselines | None:
    """The mean share of a prototype's ten best patches that contain its most common part.

    A patch is the served box or, with `published_size`, a square of 32 in 224 pixels.
    """
    if not annotations.parts:
        return None
    annotated = np.any([np.isfinite(p).any((1, 2)) for p in annotations.parts.values()], axis=0)
    ranks = np.where(annotated[:, None], -activations, np.inf).argsort(0, kind="stable")
    top = ranks[: min(TOP_PATCHES, annotated.sum())]  # patches × prototypes
    found = np.isfinite(np.take_along_axis(activations, top, 0)) & annotated[top]
    if not found.any():
        return None
    if published_size:
        half = np.full(2, _PUBLISHED_SIDE / 2)
        middles = _middles(grid).clip(half, 1 - half)
        boxes = np.hstack([middles - half, middles + half])
    else:
        half = grid.window / np.array([grid.columns, grid.rows]) / 2
        boxes = np.array([grid.box(cell, (1, 1)) for cell in range(grid.rows * grid.columns)])
        boxes[:, 2:] += boxes[:, :2]

    def purity(patches: np.ndarray) -> float:
        low, high = patches[..., None, :2], patches[..., None, 2:]
        holds = [
            (((points[top] >= low) & (points[top] <= high)).all(-1).any(-1) & found).sum(0)
            for points in annotations.parts.values()
        ]
        return float((np.max(holds, axis=0) / found.sum(0).clip(min=1))[found.any(0)].mean())

    random = np.random.default_rng(0)
    chance = [purity(boxes[random.integers(len(boxes), size=top.shape)]) for _ in range(_DRAWS)]
    return ScoreAndBaselines(
        patches=purity(boxes[np.take_along_axis(peaks, top, 0)]),
        random=float(np.mean(chance)),
        centre=purity(np.append(0.5 - half, 0.5 + half)),
    )


def _middles(grid: PatchGrid) -> np.ndarray:
    """Cells × (x, y), as shares of the image's width and height."""
    rows, columns = np.divmod(np.arange(grid.rows * grid.columns), grid.columns)
    return np.stack([(columns + 0.5) / grid.columns, (rows + 0.5) / grid.rows], axis=1)
