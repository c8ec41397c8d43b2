"""The answers to a batch of inputs, in columns. Every reply and result is made from this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conceptserve.columns import Builder, Column, Struct, as_dataclasses, select, to_list
from conceptserve.inputs.kind import Batch
from conceptserve.results import Prediction

# Gives each of the rows from a start up to a stop in one encoding.
RecordEncoder = Callable[[Struct, int, int], list[Any]]

_MOST_ENCODED_TOGETHER = 256  # rows
_BLOCK_ROWS = 32


@dataclass(slots=True)
class BatchResult:
    """Calls that ran together share their `columns`, and each has its own `rows` of them.

    Nothing changes the columns, so any thread may read them.
    """

    columns: Struct  # the fields of a Prediction, except for the request's id
    rows: range
    outcomes: Sequence[int | Exception]  # for each input in order, its row or why it failed
    tensors: Mapping[str, np.ndarray]  # the graph's own outputs, if they were asked for
    term_bytes: int = 0  # roughly what one term adds to a reply
    input_sha256s: Sequence[str] = ()  # of `rows`, if they were asked for
    _whole: "BatchResult | None" = None  # the small result that this one was split from
    _converted: dict[RecordEncoder, list[Any]] = field(default_factory=dict)

    @classmethod
    def of_errors(cls, errors: Mapping[int, Exception]) -> "BatchResult":
        return cls(Struct(Prediction, {}), range(0), list(errors.values()), {})

    def split(self, batches: Sequence[Batch]) -> Iterator["BatchResult"]:
        """A result for each of the batches that were joined, with its own failed inputs."""
        whole = self if len(batches) > 1 and len(self.rows) <= _MOST_ENCODED_TOGETHER else None
        stop = 0
        for batch in batches:
            rows = range(stop, stop := stop + len(batch.tensor))
            outcomes = self.outcomes[rows.start : stop]
            if batch.errors:
                outcomes = list(outcomes)
                for position, error in batch.errors.items():
                    outcomes.insert(position, error)
            yield BatchResult(
                self.columns, rows, outcomes, self.tensors, self.term_bytes, batch.sha256s, whole
            )

    def errors(self) -> dict[int, Exception]:
        """By position among the inputs."""
        if type(self.outcomes) is range:
            return {}
        return {i: one for i, one in enumerate(self.outcomes) if isinstance(one, Exception)}

    def answered_runs(self) -> Iterator[range]:
        """`rows`, in stretches that leave out any row whose sum failed its check."""
        start = stop = self.rows.start
        if type(self.outcomes) is range:
            stop = self.rows.stop
        else:
            for row in (one for one in self.outcomes if isinstance(one, int)):
                if row > stop:
                    if stop > start:
                        yield range(start, stop)
                    start = row
                stop = row + 1
        if stop > start:
            yield range(start, stop)

    def column(self, *path: str) -> Column:
        return select(self.columns, *path)

    def approximate_bytes(self) -> int:
        """The size of these answers as protobuf messages, without encoding them."""
        if not self.rows:
            return 0
        offsets = self.columns.fields["explanation"].fields["terms"].offsets
        terms: int = offsets.item(self.rows.stop) - offsets.item(self.rows.start)
        return 120 * len(self.rows) + self.term_bytes * terms

    def values(self, column: Column, build: Builder = as_dataclasses) -> list[Any]:
        """The value of each of `rows` in one of the columns."""
        return to_list(column, self.rows.start, self.rows.stop, build) if self.rows else []

    def records(self, encode: RecordEncoder) -> list[Any]:
        """For each input in order, its whole answer as `encode` makes it, or its error."""
        start, stop = self.rows.start, self.rows.stop
        if (whole := self._whole) is None:
            return self.in_order(encode(self.columns, start, stop) if self.rows else [])
        # Encoding a few rows together takes little longer than encoding one.
        if encode not in whole._converted:
            whole._converted[encode] = encode(self.columns, 0, len(whole.rows))
        return self.in_order(whole._converted[encode][start:stop])

    def predictions(self) -> list[Any]:
        """For each input its error, or a Prediction that reads its fields here on first use."""
        return self.in_order(Prediction._views(_Fields(self), len(self.rows)))

    def in_order(self, by_row: Sequence[Any]) -> list[Any]:
        """Puts the errors in their places among the values of `rows`."""
        if type(self.outcomes) is range:
            return list(by_row)
        start = self.rows.start
        return [by_row[one - start] if isinstance(one, int) else one for one in self.outcomes]


class _Fields:
    """The source of a result's Predictions. Threads may race to convert the same values."""

    def __init__(self, result: BatchResult) -> None:
        self._result = result
        self._blocks: dict[str, tuple[int, list[Any]]] = {}  # the last converted, with its start

    def every_value(self, path: str) -> list[Any]:
        return self._result.values(self._column(path))

    def value(self, name: str, index: int) -> Any:
        """Rows that are read in order are converted a block at a time, which is much faster.

        Only the last block is kept, so one Prediction doesn't hold every row's terms in memory.
        """
        start, block = self._blocks.get(name, (0, []))
        if not start <= index < start + len(block):
            rows, column = self._result.rows[index:], self._column(name)
            if index != start + len(block):
                rows = rows[:1]
            elif type(column) is not np.ndarray:
                rows = rows[:_BLOCK_ROWS]
            start, block = index, to_list(column, rows.start, rows.stop, as_dataclasses)
            self._blocks[name] = start, block
        return block[index - start]

    def _column(self, path: str) -> Column:
        if path == "request_id":  # which only a server's reply has
            return self._result.columns.fields.get(path, "")
        return self._result.column(*path.split("."))
