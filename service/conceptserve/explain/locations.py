"""Where each term's concept was found: in which patch or passage, or near which exemplar."""

from collections.abc import Mapping

import numpy as np

from conceptserve.bundle.manifest import (
    EXEMPLAR_DISTANCES,
    PATCH_SIMILARITIES,
    TOKEN_SPANS,
    TOP_SIMILARITIES,
    Manifest,
)
from conceptserve.columns import Column, Masked, Repeated, Struct
from conceptserve.explain.terms import Decomposition
from conceptserve.inputs.kind import Batch
from conceptserve.results import Box, SimilarityMap, Span

_NOWHERE = {"box": None, "similarity_map": None, "nearest_exemplar": None, "span": None}


class Locations:
    """Immutable, so any thread may use it."""

    def __init__(self, manifest: Manifest) -> None:
        self._grid, self._has_distances = manifest.patch_grid, manifest.has_exemplar_distances
        self._has_spans = manifest.has_spans
        self.map_bytes = 4 * self._grid.rows * self._grid.columns if self._grid else 0
        self._exemplar_counts = np.array([len(concept.exemplars) for concept in manifest.concepts])

    def of(
        self,
        outputs: Mapping[str, np.ndarray],
        batch: Batch,
        parts: Decomposition,
        overridden: np.ndarray | bool,
        maps: bool,
    ) -> Mapping[str, Column]:
        """These fields of each term. A term that an intervention set has none of them."""
        if not (self._grid or self._has_distances or self._has_spans):
            return _NOWHERE
        fields: dict[str, Column] = dict(_NOWHERE)
        rows, ids = parts.rows, parts.concept_ids
        found = np.ones(len(ids), bool) ^ overridden
        if self._has_distances:
            distances, counts = outputs[EXEMPLAR_DISTANCES][rows, ids], self._exemplar_counts[ids]
            stored = np.arange(distances.shape[1]) < counts[:, None]
            nearest = np.where(stored, distances, np.inf).argmin(1)
            fields["nearest_exemplar"] = Masked(nearest, found & (counts > 0))
        if self._has_spans and batch.texts:
            pairs = zip(rows.tolist(), outputs[TOKEN_SPANS][rows, ids].tolist(), strict=True)
            passages = [batch.texts[row].passage(*tokens) or (0, 0) for row, tokens in pairs]
            start, end = np.array(passages, np.int64).reshape(-1, 2).T
            fields["span"] = Masked(Struct(Span, {"start": start, "end": end}), found & (end > 0))
        if grid := self._grid:
            if TOP_SIMILARITIES in outputs:  # then the terms are the graph's own, in its order
                values = outputs[TOP_SIMILARITIES][rows, np.arange(len(ids)) - parts.offsets[rows]]
            else:
                values = outputs[PATCH_SIMILARITIES][rows, ids]
            cells = grid.rows * grid.columns
            peaks = values.reshape(-1, cells).argmax(1).tolist()
            sizes = [batch.sizes.get(row, (0, 0)) for row in rows.tolist()]
            fields["box"] = Masked(_boxes(list(map(grid.box, peaks, sizes))), found)
            if maps:
                similarity_map = {
                    "height": grid.rows,
                    "width": grid.columns,
                    "values": Repeated(values.ravel(), np.arange(0, values.size + 1, cells)),
                    "extent": _boxes([(0, 0, *size) for size in sizes]),
                }
                fields["similarity_map"] = Masked(Struct(SimilarityMap, similarity_map), found)
        return fields


def _boxes(rectangles: list[tuple[float, float, float, float]]) -> Struct:
    x, y, width, height = np.array(rectangles, np.float32).reshape(-1, 4).T  # as on the wire
    return Struct(Box, {"x": x, "y": y, "width": width, "height": height})
