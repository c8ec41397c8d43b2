"""Activations and table cells as a person reads them."""

from collections.abc import Sequence

import numpy as np

from conceptserve.bundle.manifest import ConceptSpec, Manifest, TableSpec
from conceptserve.inputs.decoding import Decoded
from conceptserve.inputs.rows import RowEncoder, as_text

_UNKNOWN = "unknown"


def reading(concept: ConceptSpec, activation: float) -> str:
    amount = concept.offset + concept.gain * activation
    if concept.measure == "probability":
        return f"{amount:z.0%} likely"
    if concept.measure == "presence":
        return "yes" if amount > 0.5 else "no"
    return f"{concept.measure} {amount:z.2f}"


def cell_reading(rows: RowEncoder, decoded: Decoded, column: int) -> str:
    value = rows.read_back(decoded.tensor, column)
    return _UNKNOWN if value is None or column in decoded.warnings else as_text(value)


class CellReadings:
    """`cell_reading` for a batch's terms at once. Immutable, so any thread may use it."""

    def __init__(self, manifest: Manifest) -> None:
        assert isinstance(manifest.input, TableSpec)
        self._columns = np.array([concept.column or 0 for concept in manifest.concepts])
        # The index −1 is no category.
        self._categories = [(*column.categories, _UNKNOWN) for column in manifest.input.columns]
        self._is_categorical = np.array([len(names) > 1 for names in self._categories])

    def of(self, inputs: Sequence[Decoded], concept_ids: np.ndarray) -> list[list[str]]:
        """N × terms. What stands for a concept that reads no column means nothing."""
        columns = self._columns[concept_ids]
        table = np.array([decoded.tensor for decoded in inputs])
        cells = table[np.arange(len(inputs))[:, None], columns]
        # NumPy finds a float32's shortest decimal: 39.1, not 39.099998.
        texts = [
            [as_text(float(text)) if "e" in text else text.removesuffix(".0") for text in row]
            for row in cells.astype(str).tolist()
        ]
        rows, ranks = self._is_categorical[columns].nonzero()
        found = (rows, ranks, columns[rows, ranks], cells[rows, ranks].astype(int))
        for row, rank, column, index in zip(*(part.tolist() for part in found), strict=True):
            texts[row][rank] = self._categories[column][index]
        for row, decoded in enumerate(inputs):
            if decoded.warnings:
                for rank, column in enumerate(columns[row].tolist()):
                    if column in decoded.warnings:
                        texts[row][rank] = _UNKNOWN
        return texts
