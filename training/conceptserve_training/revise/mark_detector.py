"""Telling from the backbone's features whether a picture has a mark, and in which cells."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from conceptserve.bundle.manifest import PatchGrid
from conceptserve_training.inputs.images.marks import covered_cells
from conceptserve_training.revise.picture_features import Pasted, Pictures

Read = Callable[[np.ndarray], np.ndarray]  # one picture's features, through any earlier filters

_COVERED = 0.1  # of a cell; with less of the mark on it, a cell is neither marked nor clear
_CLEAR_CELLS = 30_000  # that it learns from
_SHRINKAGE = 0.05
_DEVIATIONS = 5  # above the usual score, from where a picture is taken to have the mark
_INVERSE_RIDGE = 0.02


@dataclass(frozen=True)
class Detector:
    """One cell can look like the mark by chance, so a picture is judged by its `size` highest."""

    weights: np.ndarray  # width
    bias: np.ndarray  # cells
    size: int
    gain: float = 1
    shift: float = 0

    @property
    def cells(self) -> int:
        return len(self.bias)

    def scores(self, features: np.ndarray) -> tuple[float, np.ndarray]:
        """Of one picture, and of its cells."""
        cells = features[-self.cells :] @ self.weights + self.bias
        return float(np.sort(cells)[-self.size :].mean()), cells

    def marked(self, features: np.ndarray) -> tuple[float, np.ndarray]:
        """The same from 0 to 1. They are ramps, since rounding could decide a sharp threshold."""
        score, cells = self.scores(features)
        present = float(np.clip(self.gain * score + self.shift, 0, 1))
        return present, present * cells.clip(0, 1)


def fit_detector(read: Read, plain: Pictures, pasted: Pasted, grid: PatchGrid) -> Detector:
    """Some `plain` pictures have the mark too, and its pixels tell only some of them.

    So a first, rough detector finds the others, and the second learns from them as well. It then
    knows the mark as it really varies, and not only the one copy that was pasted.
    """
    count = grid.rows * grid.columns
    located = [pasted.mark.locate(plain.data.inputs[row]) for row in plain.rows]
    masks = (*located, *pasted.masks)
    covers = [np.zeros(count) if m is None else covered_cells(m, grid).ravel() for m in masks]
    lacking = [index for index, mask in enumerate(located) if mask is None]
    # Features also tell where a cell is, which a mark that keeps its place would be mistaken for.
    centres = sum(read(plain.features[index])[-count:] for index in lacking) / len(lacking)

    def pictures() -> Iterator[np.ndarray]:
        features = (one.features[i] for one in (plain, pasted) for i in range(len(one)))
        return (read(own)[-count:] - centres for own in features)

    rough, scale = _rough(pictures(), covers)
    scores, cells = zip(*map(rough.scores, pictures()), strict=True)
    # Most of those that seemed to lack the mark do, so its lower half shows how their scores vary.
    low, middle = np.quantile(np.take(scores, lacking), (0.16, 0.5))
    halfway = (middle + np.median(scores[len(plain) :])) / 2
    for index in lacking:
        if scores[index] > max(middle + _DEVIATIONS * (middle - low), halfway):
            covers[index] = cells[index] >= max(np.sort(cells[index])[-rough.size], 0.5)

    x, is_marked = _examples(pictures(), covers, cells, grid)
    fit = LogisticRegression(C=_INVERSE_RIDGE, max_iter=300).fit(x / scale, is_marked)
    weights = (fit.coef_[0] / scale).astype(np.float32)
    detector = Detector(weights, np.full(count, fit.intercept_[0] + 0.5), rough.size)
    final = np.array([detector.scores(own)[0] for own in pictures()])
    has_mark = np.array([cover.any() for cover in covers])
    gain, shift = _ramp(final[~has_mark], final[has_mark])
    return replace(detector, bias=detector.bias - centres @ weights, gain=gain, shift=shift)


def shrunk(spread: np.ndarray, share: float) -> np.ndarray:
    """A covariance, with a share of its mean variance added in every direction."""
    added = max(share * float(spread.diagonal().mean()), 1e-12)
    return np.asarray(spread + added * np.eye(len(spread)))


def _rough(pictures: Iterator[np.ndarray], covers: Sequence[np.ndarray]) -> tuple[Detector, float]:
    """A linear discriminant, which a few wrong labels don't turn. Also the features' deviation."""
    random, marked, usual = np.random.default_rng(0), [], []
    for cells, cover in zip(pictures, covers, strict=True):
        if cover.any():
            marked.append(cells[_covered(cover)])
        else:
            usual.append(cells[random.permutation(len(cells))[: _CLEAR_CELLS // len(covers) + 8]])
    spread, gap = np.cov(np.concatenate(usual).T), np.concatenate(marked).mean(0)
    direction = np.linalg.solve(shrunk(spread, _SHRINKAGE), gap)
    direction /= max(gap @ direction, 1e-12)  # an ordinary cell now scores 0, and the mark's 1
    size = int(np.quantile([len(cells) for cells in marked], 0.1))
    deviation = max(float(np.sqrt(np.trace(spread) / len(spread))), 1e-12)
    return Detector(direction, np.zeros(len(covers[0])), size), deviation


def _examples(
    pictures: Iterator[np.ndarray],
    covers: Sequence[np.ndarray],
    scores: Sequence[np.ndarray],
    grid: PatchGrid,
) -> tuple[np.ndarray, np.ndarray]:
    """Cells and whether each is marked. The clear ones include those most like the mark."""
    random, each = np.random.default_rng(0), _CLEAR_CELLS // len(covers) + 8
    marked, clear = [], []
    for cells, cover, own in zip(pictures, covers, scores, strict=True):
        if cover.any():
            marked.append(random.permutation(cells[_covered(cover)])[:each])
        near = ndimage.maximum_filter(cover.reshape(grid.rows, grid.columns) > 0, 3)
        far = np.flatnonzero(~near)
        hardest = far[np.argsort(-own[far])[: each // 4]]
        clear.append(cells[np.union1d(hardest, random.permutation(far)[:each])])
    x = np.concatenate(marked + clear)
    return x, np.arange(len(x)) < sum(map(len, marked))


def _ramp(without: np.ndarray, having: np.ndarray) -> tuple[float, float]:
    """A gain and a shift that take the scores of pictures with the mark to 1, and others to 0."""
    low, high = np.median(without), np.median(having)
    gap = max(high - low, 1e-6)
    # Below halfway, since a miss leaves the shortcut open and a false alarm hides only a few cells.
    return float(10 / gap), float(0.5 - 10 * (low / gap + 0.45))


def _covered(cover: np.ndarray) -> np.ndarray:
    """A mark that is much smaller than a cell still covers one."""
    covered: np.ndarray = cover >= min(_COVERED, cover.max() / 2)
    return covered
