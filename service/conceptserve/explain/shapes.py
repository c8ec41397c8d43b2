"""The stored tables of a model that looks its terms up, in the user's own units."""

from collections.abc import Mapping, Sequence

import numpy as np

from conceptserve.bundle.manifest import SHAPES_FILE, ColumnSpec, Manifest
from conceptserve.errors import BundleError
from conceptserve.inputs.bins import Bins
from conceptserve.inputs.rows import cell_value
from conceptserve.results import Axis, Shape
from conceptserve.tables.cells import as_text
from conceptserve.targets.registry import target_of


class Shapes:
    """Immutable, so any thread may use it. Raises BundleError if the arrays don't fit."""

    def __init__(
        self, manifest: Manifest, columns: Sequence[ColumnSpec], arrays: Mapping[str, np.ndarray]
    ) -> None:
        self._names, self._mixing = _explained_scores(manifest)
        self._tables = {}
        for term, concept in enumerate(manifest.concepts):
            if concept.gone:
                continue
            axes = [
                Bins(index, columns[index], arrays[f"{term}_cuts_{place}"])
                for place, index in enumerate(concept.columns)
            ]
            scores, shares = arrays[f"{term}_scores"], arrays[f"{term}_shares"]
            size = tuple(map(len, axes))
            if not axes or (scores.shape, shares.shape) != ((*size, len(manifest.classes)), size):
                raise BundleError(f"{SHAPES_FILE} doesn't fit the manifest")
            self._tables[term] = (axes, scores, shares)

    def of(self, concept_id: int) -> Shape:
        """Leaves out a special value that training didn't have and that has no effect."""
        all_bins, scores, shares = self._tables[concept_id]
        scores, axes = scores.astype(np.float64) @ self._mixing, []
        for place, bins in enumerate(all_bins):
            is_used = np.moveaxis((shares > 0) | scores.any(-1), place, 0).reshape(len(bins), -1)
            kept = is_used.any(1) | (np.arange(len(bins)) < bins.ordinary)
            scores, shares = scores.compress(kept, place), shares.compress(kept, place)
            axes.append(_axis(bins, kept[bins.ordinary :].tolist()))
        return Shape(
            axes=tuple(axes),
            scores=self._names,
            contributions=tuple(scores.ravel().tolist()),
            shares=tuple(shares.ravel().tolist()),
        )


def _explained_scores(manifest: Manifest) -> tuple[tuple[str, ...], np.ndarray]:
    """The names of the sums that replies explain, and logits × sums, which gives them."""
    target, classes = target_of(manifest.target, manifest.classes), manifest.classes
    each = np.eye(len(classes))
    label, against = target.explained(None, None)
    if label is not None and against is not None:
        return (f"log-odds of {classes[label]}",), each[:, [label]] - each[:, [against]]
    return classes if manifest.target.interval else tuple(f"logit of {c}" for c in classes), each


def _axis(bins: Bins, kept: Sequence[bool]) -> Axis:
    column = bins.column
    others = [as_text(cell_value(column, code)) for code in bins.special[1:]]
    special = ["missing", *(["any other"] if column.categories else others)]
    levels = tuple(name for name, is_kept in zip(special, kept, strict=True) if is_kept)
    if column.categories:
        return Axis(column=column.name, levels=column.categories + levels)
    known = np.array([*column.seen, *bins.cuts] or [column.mean], np.float32)
    features = np.concatenate([known.min(keepdims=True), bins.cuts, known.max(keepdims=True)])
    values = [cell_value(column, feature) for feature in features]
    if all(isinstance(value, int | float) for value in values):
        return Axis(
            column=column.name, edges=tuple(np.array(values, float).tolist()), levels=levels
        )
    labels = tuple(map(as_text, values))
    return Axis(column=column.name, edges=tuple(features.tolist()), labels=labels, levels=levels)
