"""Activations and table cells as a person reads them."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np
from pydantic_core import to_json

from conceptserve.bundle.manifest import ColumnSpec, ConceptSpec, Manifest
from conceptserve.columns import Deferred
from conceptserve.explain.rule_verdicts import failed_columns, stated, verdict
from conceptserve.explain.terms import Decomposition
from conceptserve.inputs.cell_readers import cell_value
from conceptserve.inputs.kind import Batch
from conceptserve.tables.cells import as_text

UNKNOWN = "unknown"

# For each range of sizes, the factor that moves six digits before the decimal point. The factor −1
# marks numbers that are too small or too large for this shortcut.
_POWERS = (10.0 ** np.arange(-4, 7)).astype(np.float32)
_SCALES = np.array([-1, *10.0 ** np.arange(9, -1, -1), -1])


def reading(concept: ConceptSpec, activation: float, more_digits: int = 0) -> str:
    amount = concept.offset + concept.gain * activation
    if concept.measure == "probability":
        # A phrase's score is relative to the training examples, so it says nothing of the odds.
        return f"{amount:z.{more_digits}%} {'match' if concept.model_labelled else 'likely'}"
    if concept.measure == "presence":
        return "yes" if amount > 0.5 else "no"
    return f"{concept.measure} {amount:z.{2 + more_digits}f}"


class Readings:
    """The `value` of each of a batch's terms. Immutable, so any thread may use it."""

    def __init__(self, manifest: Manifest, columns: Sequence[ColumnSpec]) -> None:
        self._concepts = manifest.concepts
        self._column_of = np.array([-1 if c.column is None else c.column for c in self._concepts])
        self._reads_columns = any(concept.columns for concept in self._concepts)
        self._columns = columns
        # Every column's categories in turn, after two names for the indices −2 and −1.
        names = [(UNKNOWN, UNKNOWN, *column.categories) for column in columns]
        self._categories = np.array([*chain(*names)], object)
        self._first_category = 2 + np.cumsum([0, *map(len, names)])
        paired = (-1 if c.paired_column is None else c.paired_column for c in self._concepts)
        self._paired_column = np.fromiter(paired, int)
        self._has_pairs = bool((self._paired_column >= 0).any())
        # These are by column, with one more for the index −1.
        self._is_category = np.array([*(bool(c.categories) for c in columns), False])
        self._is_shifted = np.array([*(bool(c.dates or c.origin) for c in columns), False])
        blanks = (c.mean if c.has_missing_level and not c.categories else np.nan for c in columns)
        self._blanks = np.array([*blanks, np.nan], np.float32)

    def of(self, batch: Batch, parts: Decomposition, given: Collection[int]) -> Deferred:
        """A concept whose activation was `given` shows that activation, and not its column."""
        # Only a table is kept for later, since pictures would hold far more memory.
        table, filled_in = batch.tensor if self._reads_columns else None, batch.warnings
        return Deferred(lambda: self._texts(table, filled_in, parts, given))

    def of_rule_reasons(self, batch: Batch, parts: Decomposition, risks: np.ndarray) -> Deferred:
        """The cells that met each rule, or for the final "else" those that failed a safer one."""

        def text(row: int, index: int) -> str:
            rules = (
                one.rule
                for one, risk in zip(self._concepts, risks, strict=True)
                if risk < risks[index]
            )
            features = batch.tensor[row]
            failed = (
                c for rule in rules if rule for c in failed_columns(rule, self._columns, features)
            )
            columns = list(self._concepts[index].columns or dict.fromkeys(failed))
            cells = self._cells(
                batch.tensor, batch.warnings, np.full(len(columns), row), np.array(columns, int)
            )
            return stated(self._columns, columns, cells)

        return Deferred(lambda: list(map(text, parts.rows.tolist(), parts.concept_ids.tolist())))

    def _texts(
        self,
        table: np.ndarray | None,
        filled_in: Mapping[int, Collection[int]],
        parts: Decomposition,
        given: Collection[int],
    ) -> list[str]:
        ids, columns = parts.concept_ids, self._column_of[parts.concept_ids]
        if given:
            columns = np.where(np.isin(ids, list(given)), -1, columns)
        if table is None:
            concepts = map(self._concepts.__getitem__, ids.tolist())
            return list(map(reading, concepts, parts.activations.tolist()))
        cells = partial(self._cells, table, filled_in)
        texts = cells(parts.rows, columns)
        for place in (columns < 0).nonzero()[0].tolist():
            concept, row = self._concepts[ids[place]], parts.rows.item(place)
            if concept.rule:
                texts[place] = verdict(concept.rule, self._columns, table[row], cells, row)
            else:
                texts[place] = reading(concept, parts.activations.item(place))
        if self._has_pairs:
            pairs = np.flatnonzero((self._paired_column[ids] >= 0) & (columns >= 0))
            others = cells(parts.rows[pairs], self._paired_column[ids[pairs]])
            for place, other in zip(pairs.tolist(), others, strict=True):
                texts[place] += f" & {other}"
        return texts

    def _cells(
        self,
        table: np.ndarray,
        filled_in: Mapping[int, Collection[int]],
        rows: np.ndarray,
        columns: np.ndarray,
    ) -> list[str]:
        """The text of the table's cell at each of these rows and columns."""
        cells = table[rows, columns]
        texts = _shortest_decimals(cells)
        if len(places := self._is_category[columns].nonzero()[0]):
            found = self._categories[
                self._first_category[columns[places]] + cells[places].astype(int)
            ]
            any(map(texts.__setitem__, places.tolist(), found.tolist()))  # faster than a loop
        for place in self._is_shifted[columns].nonzero()[0].tolist():
            texts[place] = as_text(cell_value(self._columns[columns[place]], cells[place]))
        is_blank = cells == self._blanks[columns]
        if filled_in:
            was_filled = np.zeros((len(table), len(self._blanks)), bool)
            for row, own in filled_in.items():
                was_filled[row, list(own)] = True
            is_blank |= was_filled[rows, columns]
        for place in is_blank.nonzero()[0].tolist():
            texts[place] = UNKNOWN
        return texts


def _shortest_decimals(numbers: np.ndarray) -> list[str]:
    """39.1, not 39.099998. Six digits are quick to find, and enough for most measurements."""
    sizes = np.abs(numbers)
    scales = _SCALES[_POWERS.searchsorted(sizes, "right")]
    rounded = np.rint(numbers * scales) / scales
    is_quick = (rounded.astype(np.float32) == numbers) & ((scales > 0) | (sizes == 0))
    # JSON spells such numbers as Python does, and all at once is several times faster.
    joined = to_json(np.where(is_quick, rounded, 0).tolist())[1:-1].decode()
    texts = f"{joined},".replace(".0,", ",").split(",")[: len(numbers)]
    for index in (~is_quick).nonzero()[0].tolist():
        texts[index] = as_text(float(str(numbers[index])))
    return texts
