"""Nested records stored by column, and the one routine that turns them back into rows.

A column is any of these:
- an array or a list, with a value for each row;
- a `Struct`, `Repeated`, `Coded`, `Masked` or `Deferred`;
- anything else, which is then the value of every row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

Column = Any
# Makes records of one kind from the list of each field's values. Each encoding has its own.
Builder = Callable[[type, dict[str, list[Any]]], list[Any]]


class Struct(NamedTuple):
    """A record in each row."""

    kind: type  # its dataclass in `results`
    fields: Mapping[str, Column]


class Repeated(NamedTuple):
    """Any number of items in each row."""

    items: Column  # of all the rows, one row after another
    offsets: np.ndarray  # rows + 1: where each row's items start, and where the last row's end


class Coded(NamedTuple):
    """Texts that recur, such as the names of classes."""

    names: np.ndarray  # of str objects
    indices: np.ndarray  # into the names, for each row


class Masked(NamedTuple):
    """A column whose value is None in some rows."""

    column: Column
    present: np.ndarray


class Deferred:
    """A column of text, formatted when it is first read. Threads may race to format it."""

    def __init__(self, compute: Callable[[], Sequence[str]]) -> None:
        self._compute = compute

    @cached_property
    def column(self) -> Sequence[str]:
        return self._compute()


def select(column: Column, *path: str) -> Column:
    """A nested field. Below a `Repeated`, it is repeated too."""
    if path and type(column) is Repeated:
        return Repeated(select(column.items, *path), column.offsets)
    return select(column.fields[path[0]], *path[1:]) if path else column


def to_list(column: Column, start: int, stop: int, build: Builder) -> list[Any]:
    """The Python value of each row from `start` up to `stop`."""
    kind = type(column)
    if kind is np.ndarray:
        values: list[Any] = column[start:stop].tolist()
        return values
    if kind is Coded:
        names: list[str] = column.names.take(column.indices[start:stop]).tolist()
        return names
    if kind is Struct:
        fields = column.fields.items()
        return build(column.kind, {name: to_list(c, start, stop, build) for name, c in fields})
    if kind is Repeated:
        ends = column.offsets[start : stop + 1].tolist()
        first = ends[0]
        items = tuple(to_list(column.items, first, ends[-1], build))
        return [items[begin - first : end - first] for begin, end in pairwise(ends)]
    if kind is Deferred:
        return list(column.column[start:stop])
    if kind is Masked:
        values = to_list(column.column, start, stop, build)
        present = column.present[start:stop].tolist()
        return [value if kept else None for value, kept in zip(values, present, strict=True)]
    if kind is list:
        return [rebuilt(value, build) for value in column[start:stop]]
    return [column] * (stop - start)


def rebuilt(value: Any, build: Builder) -> Any:
    """A value whose dataclasses, at any depth, have been made again by `build`."""
    if type(value) is tuple:
        return tuple(rebuilt(item, build) for item in value)
    if not is_dataclass(value):
        return value
    return build(type(value), {k: [rebuilt(v, build)] for k, v in vars(value).items()})[0]


def as_dataclasses(kind: type, fields: dict[str, list[Any]]) -> list[Any]:
    """Skips `__init__`, which is slow for a frozen dataclass."""
    records: list[Any] = list(map(object.__new__, repeat(kind, len(next(iter(fields.values()))))))
    for name, values in fields.items():
        any(map(object.__setattr__, records, repeat(name), values))  # faster than a loop
    return records


def as_dicts(kind: type, fields: dict[str, list[Any]]) -> list[Any]:
    """Leaves out the fields that are None."""
    count = len(next(iter(fields.values())))
    nones = {name: values.count(None) for name, values in fields.items()}
    kept = {name: values for name, values in fields.items() if nones[name] < count}
    if not kept:
        return [{} for _ in range(count)]
    records = list(map(dict, map(zip, repeat(kept), zip(*kept.values(), strict=True))))
    for name in filter(nones.get, kept):
        for record in records:
            if record[name] is None:
                del record[name]
    return records
