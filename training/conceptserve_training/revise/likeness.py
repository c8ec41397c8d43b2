"""How alike two models' learned concepts are, by their responses to the same examples."""

from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ACTIVATIONS, PEAK_PATCHES, RELEVANCES, Manifest
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve.predictor import Predictor
from conceptserve.tables.cells import canonical
from conceptserve_training import progress
from conceptserve_training.data.dataset import Encoded
from conceptserve_training.evaluation.outputs import Inputs, all_outputs, max_examples_in_memory
from conceptserve_training.inputs.encoding import encode
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.targets.target import Target

# With four species of CUB-200-2011, another seed and half of the photos replaced, 16 of 20
# prototypes survived these thresholds.
MIN_CORRELATION = 0.8  # of the activations
MIN_SAME_PLACE = 0.6  # the share of their strongest pictures in which two prototypes peak together
_MIN_FOR_CONDITIONS = 0.99  # a tree's or a list's must hold for nearly the same rows
_NEAR = 0.1  # of a picture's side, or one cell if that is more
_PICTURES, _PICTURES_A_CLASS, _ROWS = 500, 10, 10_000


class _Responses(NamedTuple):
    activations: np.ndarray  # examples × concepts
    peaks: np.ndarray | None  # examples × concepts × 2, as shares of the height and the width
    subjects: list[object]  # concepts that differ in this are never the same; None suits any


def likeness(old: Bundle, new: Bundle, train: Encoded, target: Target) -> np.ndarray:
    """Old concepts × new ones, up to 1. It is 0 for a pair that isn't the same concept."""
    before, after = old.manifest, new.manifest
    most = max(_PICTURES, _PICTURES_A_CLASS * len(after.classes))
    most = _ROWS if input_kind(after.input).has_columns else most
    rows = train.sample(min(most, *map(max_examples_in_memory, (before, after))))
    try:
        as_before = encode([train.examples[row] for row in rows], before.input, target).inputs
    except InvalidInputError as error:
        progress.warn(
            f"Version {old.version} can't read the new data, so its learned concepts can't be "
            f"recognised: {' '.join(str(error).splitlines()[:2])}"
        )
        return np.zeros((len(before.concepts), len(after.concepts)))
    was = _responses(old, as_before, "earlier concepts")
    now = _responses(new, train.subset(rows).inputs, "new concepts")
    scores: np.ndarray = _units(was.activations).T @ _units(now.activations)
    is_same = scores >= (
        MIN_CORRELATION if after.term_order == "contribution" else _MIN_FOR_CONDITIONS
    )
    for i, j in np.argwhere(is_same).tolist():
        is_same[i, j] = None in (was.subjects[i], now.subjects[j]) or (
            was.subjects[i] == now.subjects[j]
        )
    if before.patch_grid and after.patch_grid:
        # All prototypes of a class rise and fall with it, so only their places tell them apart.
        grids = np.array(
            [(grid.rows, grid.columns) for grid in (before.patch_grid, after.patch_grid)]
        )
        near = np.maximum(_NEAR, 1.01 / grids.min(0))
        count = int(np.clip(len(rows) // len(after.classes) // 2, 3, 20))
        for i, j in np.argwhere(is_same).tolist():
            share = _same_place(was, now, i, j, near, count)
            is_same[i, j], scores[i, j] = share >= MIN_SAME_PLACE, scores[i, j] * share
    return np.where(is_same, scores, 0)


def _same_place(
    was: _Responses, now: _Responses, i: int, j: int, near: np.ndarray, count: int
) -> float:
    assert was.peaks is not None
    assert now.peaks is not None
    strongest = []
    for own in (was.activations[:, i], now.activations[:, j]):
        rows = np.argsort(-own, kind="stable")[:count]
        strongest.append(rows[own[rows] > own.min()])  # a silent prototype has no place
    rows = np.union1d(*strongest)
    return float((np.abs(was.peaks[rows, i] - now.peaks[rows, j]) <= near).all(1).mean())


def _responses(bundle: Bundle, inputs: Inputs, title: str) -> _Responses:
    manifest = bundle.manifest
    outputs = all_outputs(Predictor(bundle, "cpu"), inputs, title)
    peaks = None
    if grid := manifest.patch_grid:
        cells = np.stack(np.divmod(outputs[PEAK_PATCHES], grid.columns), -1)
        peaks = (cells + 0.5) / (grid.rows, grid.columns)
    return _Responses(outputs[ACTIVATIONS], peaks, _subjects(manifest, outputs[RELEVANCES]))


def _subjects(manifest: Manifest, relevances: np.ndarray) -> list[object]:
    """A condition's columns, or the class that a concept belongs to or speaks for."""
    columns, found = input_kind(manifest.input).column_names, list[object]()
    for index, concept in enumerate(manifest.concepts):
        weights = relevances[0, :, index]
        if manifest.term_order != "contribution":
            found.append({canonical(columns[i]) for i in concept.columns})
        elif manifest.patch_grid:
            found.append(canonical(concept.group))
        elif manifest.fixed_relevances and weights.any():  # a disabled one speaks for none
            found.append(canonical(manifest.classes[weights.argmax()]))
        else:
            found.append(None)
    return found


def _units(activations: np.ndarray) -> np.ndarray:
    """Columns whose dot products are correlations. A constant one correlates with nothing."""
    centred = activations - activations.mean(0, np.float64)
    centred *= np.ptp(activations, axis=0) > 0
    units: np.ndarray = centred / np.linalg.norm(centred, axis=0).clip(min=1e-30)
    return units
