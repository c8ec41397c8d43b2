"""Translating a request's interventions into the activations and table cells that they set."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ColumnSpec, ConceptSpec, Manifest, NamedConceptSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.cell_readers import NO_CATEGORY, cell_value, reader_for
from conceptserve.inputs.kind import Batch
from conceptserve.results import Intervention
from conceptserve.tables.cells import NO_OR_YES, as_text, canonical, parse_number

_MAX_ACTIVATION = 1e12  # the same limit as for a column, where it is in standard deviations


@dataclass(frozen=True, slots=True)
class Overrides:
    activations: dict[int, float] = field(default_factory=dict)  # by concept
    cells: dict[int, float] = field(default_factory=dict)  # features, by column
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.activations or self.cells)

    def edited(self, batch: Batch) -> Batch:
        tensor = batch.tensor.copy()
        tensor[:, list(self.cells)] = list(self.cells.values())
        still_filled_in = {
            row: {column: text for column, text in texts.items() if column not in self.cells}
            for row, texts in batch.warnings.items()
        }
        return batch._replace(tensor=tensor, warnings=still_filled_in)


class _Target(NamedTuple):
    """What a name refers to: one term, a named concept or column, or a term and its owner."""

    name: str
    concept: int | None = None
    named: NamedConceptSpec | None = None
    column: int | None = None


class InterventionReader:
    """Immutable, so any thread may use it."""

    def __init__(self, manifest: Manifest, columns: Sequence[ColumnSpec]) -> None:
        self._manifest, self._columns = manifest, columns
        self._readers = list(map(reader_for, columns))
        owners = {index: named for named in manifest.named_concepts for index in named.concepts}
        self._by_id = [
            _Target(concept.name, index, owners.get(index), _only(concept))
            for index, concept in enumerate(manifest.concepts)
        ]
        groups = [_Target(named.name, named=named) for named in manifest.named_concepts]
        if any(concept.columns for concept in manifest.concepts):
            groups += [_Target(column.name, column=i) for i, column in enumerate(self._columns)]
        self._by_name = {target.name: target for target in (*groups, *self._by_id)}
        self._by_loose_name = {canonical(name): target for name, target in self._by_name.items()}

    def read(self, interventions: Sequence[Intervention]) -> Overrides:
        overrides = Overrides()
        for index, intervention in enumerate(interventions):
            try:
                self._add(intervention, overrides)
            except InvalidInputError as error:
                raise InvalidInputError(f"interventions[{index}]: {error}") from None
        for index in overrides.activations:
            if (target := self._by_id[index]).column in overrides.cells:
                raise InvalidInputError(
                    f"interventions: got both a value and an activation for {target.name!r}; "
                    "expected one of them"
                )
        return overrides

    def _add(self, intervention: Intervention, overrides: Overrides) -> None:
        target, value = self._find(intervention.concept), intervention.value
        concept = None if target.concept is None else self._manifest.concepts[target.concept]
        category = concept.category if concept else ""
        if intervention.activation is not None:
            self._set_activation(target, intervention.activation, overrides)
        elif target.column is not None:
            self._set_cell(target.column, value, category, overrides)
        elif (named := target.named) and not _is_a_probability(value, concept):
            chosen = _choose(named.name, named.values, value, category)
            for index, activation in zip(named.concepts, named.activations[chosen], strict=True):
                _set_once(overrides.activations, index, activation, named.name)
        else:
            assert concept is not None
            self._set_activation(target, _activation_for(concept, value), overrides)

    def _find(self, name: str | int) -> _Target:
        if isinstance(name, int):
            if name >= len(self._by_id):
                last = len(self._by_id) - 1
                raise InvalidInputError(f"got the concept_id {name}; expected 0 to {last}")
            return self._by_id[name]
        if target := self._by_name.get(name) or self._by_loose_name.get(canonical(name[:1000])):
            return target
        given = f"the concept {quoted(name)}" if name else "no concept"
        raise InvalidInputError(f"got {given}; expected one of {listed(self._by_name, name)}")

    def _set_activation(self, target: _Target, activation: float, overrides: Overrides) -> None:
        if not self._manifest.takes_activations:
            raise InvalidInputError(
                f"got an activation for {target.name!r}; this model expects a value for a column, "
                f"one of {listed(column.name for column in self._columns)}"
            )
        if target.concept is None:
            terms = [t.name for t in self._by_id if (t.named, t.column) == target[2:]]
            raise InvalidInputError(
                f"got an activation for {target.name!r}, which is not one term; expected a value"
                + (f", or an activation for one of {listed(terms)}" if terms else "")
            )
        if not abs(activation) <= _MAX_ACTIVATION:
            raise InvalidInputError(
                f"got the activation {activation:g} for {target.name!r}; expected a finite number "
                "on the scale of those in its explanations"
            )
        _set_once(overrides.activations, target.concept, activation, target.name)
        seen = self._manifest.concepts[target.concept].seen
        _warn_if_out_of_range(seen, activation, f"the activation of {target.name!r}", overrides)

    def _set_cell(self, index: int, value: object, category: str, overrides: Overrides) -> None:
        column, reader = self._columns[index], self._readers[index]

        def shown(feature: float) -> str:
            is_plain = not (column.dates or column.origin)
            return f"{feature:g}" if is_plain else as_text(cell_value(column, np.float32(feature)))

        if column.categories:
            # For a term that represents a category, true means that category.
            feature = NO_CATEGORY if category or value is None else reader.feature(as_text(value))
            if feature == NO_CATEGORY:
                feature = _choose(column.name, column.categories, value, category)
        elif column.missing and value is not None and reader.is_missing(value):
            feature = reader.blank
        else:
            if column.seen == (0, 1):
                value = NO_OR_YES.get(canonical(as_text(value)), value)
            feature = reader.feature(str(value) if isinstance(value, bool) else value)
            if feature not in column.codes:
                _warn_if_out_of_range(column.seen, feature, repr(column.name), overrides, shown)
        _set_once(overrides.cells, index, feature, column.name)


def _only(concept: ConceptSpec) -> int | None:
    """The column that a value for this concept edits. A pair or a rule has no single one."""
    return concept.column if concept.paired_column is None else None


def _choose(name: str, values: Sequence[str], value: object, category: str) -> int:
    """The index in `values` of `value`.

    A term that represents a `category` also takes yes or no.
    """
    spellings, text = [canonical(known) for known in values], canonical(as_text(value))
    if value is not None and text in spellings:
        return spellings.index(text)
    if (truth := NO_OR_YES.get(text)) is not None:
        if category in values and (truth or len(values) == 2):
            return values.index(category) if truth else 1 - values.index(category)
        if (truths := [NO_OR_YES.get(known) for known in spellings]) in ([0, 1], [1, 0]):
            return truths.index(truth)
    raise InvalidInputError(
        f"got {quoted(value)} for {name!r}; expected one of {listed(values, as_text(value))}"
    )


def _is_a_probability(value: object, concept: ConceptSpec | None) -> bool:
    """Whether a yes-or-no concept is given a probability, such as 0.7."""
    is_soft = concept is not None and concept.measure == "probability" and not concept.category
    return is_soft and 0 < (parse_number(value) or 0) < 1


def _activation_for(concept: ConceptSpec, value: object) -> float:
    """The activation at which the concept's measure equals `value`."""
    lowest = -math.inf if concept.lowest is None else concept.lowest
    highest = math.inf if concept.highest is None else concept.highest
    amount = None if isinstance(value, bool) else parse_number(value)
    if concept.measure == "presence":
        amount = NO_OR_YES.get(canonical(str(value)), amount)
    if amount is None or not (math.isfinite(amount) and lowest <= amount <= highest):
        limits = f" from {lowest:g} to {highest:g}" if lowest > -math.inf else ""
        raise InvalidInputError(
            f"got {quoted(value)} for {concept.name!r}; expected its {concept.measure}, "
            f"a number{limits.replace('to inf', 'up')}"
        )
    return (amount - concept.offset) / concept.gain


def _set_once(settings: dict[int, float], index: int, setting: float, name: str) -> None:
    if index in settings:
        raise InvalidInputError(f"got {name!r} a second time; expected each concept once")
    settings[index] = setting


def _warn_if_out_of_range(
    seen: Sequence[float] | None,
    number: float,
    what: str,
    overrides: Overrides,
    shown: Callable[[float], str] = "{:g}".format,
) -> None:
    if seen and not seen[0] <= number <= seen[-1]:
        overrides.warnings.append(
            f"{what} is set to {shown(number)}; in training it ran from {shown(seen[0])} to "
            f"{shown(seen[-1])}"
        )
