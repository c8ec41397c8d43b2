"""A request's options and interventions, checked against one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.explain.interventions import InterventionReader, Overrides
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb

DEFAULT_TOP_K = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    top_k: int
    label: int | None = None
    against: int | None = None
    maps: bool
    suggestions: int = 0
    counterfactual: bool = False
    overrides: Overrides = field(default_factory=Overrides)


class QuestionReader:
    """Immutable, so any thread may use it."""

    def __init__(self, manifest: Manifest, rows: RowEncoder | None) -> None:
        self.interventions = InterventionReader(manifest, rows)
        self._has_maps = manifest.patch_grid is not None
        self._class_ids = {name: index for index, name in enumerate(manifest.classes)}

    def read(
        self, options: pb.ExplainOptions, interventions: Sequence[pb.Intervention]
    ) -> Question:
        label = self._class_id(options.label, "options.label")
        against = self._class_id(options.against, "options.against")
        if label is not None and label == against:
            raise InvalidInputError(
                f"options.against: got {quoted(options.against)}, the same as options.label; "
                "expected another class"
            )
        return Question(
            top_k=options.top_k or DEFAULT_TOP_K,
            label=label,
            against=against,
            maps=self._has_maps and not options.omit_similarity_maps,
            suggestions=options.suggestions,
            counterfactual=options.counterfactual,
            overrides=self.interventions.read(interventions),
        )

    def _class_id(self, name: str, where: str) -> int | None:
        if name and name not in self._class_ids:
            raise InvalidInputError(
                f"{where}: got {quoted(name)}; expected one of {listed(self._class_ids, name)}"
            )
        return self._class_ids[name] if name else None
