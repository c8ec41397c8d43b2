"""A request's options and interventions, and checking them against one model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypedDict

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.explain.interventions import InterventionReader, Overrides
from conceptserve.results import Intervention
from conceptserve.targets.target import Target

DEFAULT_TOP_K = 5


class Options(TypedDict, total=False):
    """The fields of ExplainOptions, and the interventions, as keyword arguments."""

    top_k: int
    label: str
    against: str
    omit_similarity_maps: bool
    suggestions: int
    counterfactual: bool
    interventions: Mapping[str, object] | Iterable[Intervention]  # a dict holds values by name


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CheckedOptions:
    """Options in one model's terms. Inputs that share an instance are explained together."""

    top_k: int
    label: int | None = None
    against: int | None = None
    maps: bool
    suggestions: int = 0
    counterfactual: bool = False
    tensors: bool = False  # whether the graph's own outputs are wanted too
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def searches(self) -> bool:
        """Whether each input needs a search of its own, which takes far longer than a run."""
        return self.counterfactual or self.suggestions > 0

    def needs_only_top_terms(self, count: int) -> bool:
        """Whether the predicted class's `count` largest terms are enough."""
        other_class = self.label is not None or self.against is not None
        more = other_class or self.searches or self.tensors or self.overrides
        return self.top_k <= count and not more


_shared_options = lru_cache(256)(CheckedOptions)


class OptionChecker:
    """Immutable, so any thread may use it."""

    def __init__(
        self, manifest: Manifest, target: Target, interventions: InterventionReader
    ) -> None:
        self._target, self._interventions = target, interventions
        self._has_maps = manifest.patch_grid is not None
        self.defaults = self.check({"top_k": DEFAULT_TOP_K})

    def check(self, options: Options, tensors: bool = False) -> CheckedOptions:
        if not (options or tensors):
            return self.defaults
        label, against = options.get("label"), options.get("against")
        own, other = self._target.explained(
            self._target.index_of(label, "options.label") if label else None,
            self._target.index_of(against, "options.against") if against else None,
        )
        checked = _shared_options(
            top_k=options.get("top_k") or DEFAULT_TOP_K,
            label=own,
            against=other,
            maps=self._has_maps and not options.get("omit_similarity_maps"),
            suggestions=options.get("suggestions", 0),
            counterfactual=options.get("counterfactual", False),
            tensors=tensors,
        )
        if label and label == against:
            raise InvalidInputError(
                f"options.against: got {quoted(against)}, the same as options.label; "
                "expected another class"
            )
        if interventions := options.get("interventions"):
            overrides = self._interventions.read(as_interventions(interventions))
            return replace(checked, overrides=overrides)
        return checked


def as_interventions(given: Mapping[str, Any] | Iterable[Intervention]) -> list[Intervention]:
    if hasattr(given, "items"):  # a pandas Series too
        return [Intervention(name, value=value) for name, value in given.items()]
    return list(given)
