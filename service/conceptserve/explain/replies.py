"""One row of a graph's outputs to a PredictResponse."""

from dataclasses import dataclass

import numpy as np

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BIAS,
    EXEMPLAR_DISTANCES,
    LOGITS,
    PATCH_SIMILARITIES,
    PEAK_PATCHES,
    RELEVANCES,
    ConceptSpec,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.explain.terms import decompose, softmax
from conceptserve.inputs.decoding import Decoded
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb

DEFAULT_TOP_K = 5
TOP_CLASSES = 5


@dataclass(frozen=True, slots=True)
class Question:
    """A request's options, checked against one model."""

    top_k: int
    label: int | None
    against: int | None
    maps: bool


def reading(concept: ConceptSpec, activation: float) -> str:
    """The activation of a concept that isn't a column, as a person reads it."""
    amount = concept.offset + concept.gain * activation
    if concept.measure == "probability":
        return f"{amount:z.0%} likely"
    if concept.measure == "presence":
        return "yes" if amount > 0.5 else "no"
    return f"{concept.measure} {amount:z.2f}"


class Explainer:
    """Explains one model's outputs. Immutable, so any thread may use it."""

    def __init__(self, bundle: Bundle, rows: RowEncoder | None) -> None:
        self._bundle = bundle
        self._manifest = bundle.manifest
        self._rows = rows
        self._class_ids = {name: index for index, name in enumerate(bundle.manifest.classes)}
        self._always = [
            index
            for index, concept in enumerate(bundle.manifest.concepts)
            if concept.group in bundle.manifest.always_shown
        ]

    def question(self, options: pb.ExplainOptions) -> Question:
        label = self._class_id(options.label, "options.label")
        against = self._class_id(options.against, "options.against")
        if label is not None and label == against:
            raise InvalidInputError(
                f"options.against: got {quoted(options.against)}, the same as options.label; "
                "expected another class"
            )
        maps = self._manifest.patch_grid is not None and not options.omit_similarity_maps
        return Question(options.top_k or DEFAULT_TOP_K, label, against, maps)

    def reply(
        self, outputs: dict[str, np.ndarray], row: int, decoded: Decoded, question: Question
    ) -> pb.PredictResponse:
        manifest, classes = self._manifest, self._manifest.classes
        logits = outputs[LOGITS][row]
        ranking = (-logits).argsort(kind="stable")[:TOP_CLASSES].tolist()
        label = ranking[0] if question.label is None else question.label
        against = question.against
        parts = decompose(
            logits,
            outputs[ACTIVATIONS][row],
            outputs[RELEVANCES][0 if manifest.fixed_relevances else row],
            outputs[BIAS],
            label=label,
            against=against,
            top_k=question.top_k,
            always=self._always,
            path=manifest.term_order == "path",
        )

        # Lists, since protobuf takes NumPy scalars by a slow path.
        probabilities, scores = softmax(logits).tolist(), logits.tolist()
        reply = pb.PredictResponse(
            model=self._bundle.name,
            version=self._bundle.version,
            label=classes[ranking[0]],
            probability=probabilities[ranking[0]],
            warnings=decoded.warnings.values(),
        )
        if against == label:
            reply.warnings.append(
                f"{classes[label]!r} is the predicted class, so its margin over itself is zero"
            )
        for index in ranking:
            reply.classes.add(
                label=classes[index], probability=probabilities[index], logit=scores[index]
            )
        explanation = reply.explanation
        explanation.label = classes[label]
        explanation.against = "" if against is None else classes[against]
        explanation.logit, explanation.bias = parts.logit, parts.bias
        explanation.remainder, explanation.tolerance = parts.remainder, parts.tolerance
        explanation.is_rule = manifest.term_order == "path"
        for rank, concept_id in enumerate(parts.concept_ids):
            concept = manifest.concepts[concept_id]
            term = explanation.terms.add(
                concept_id=concept_id,
                concept_name=concept.name,
                group=concept.group,
                value=self._reading(concept, parts.activations[rank], decoded),
                activation=parts.activations[rank],
                relevance=parts.relevances[rank],
                contribution=parts.contributions[rank],
            )
            if manifest.has_exemplar_distances and concept.exemplars:
                distances = outputs[EXEMPLAR_DISTANCES][row, concept_id, : len(concept.exemplars)]
                term.nearest_exemplar = int(distances.argmin())
            if grid := manifest.patch_grid:
                peak = int(outputs[PEAK_PATCHES][row, concept_id])
                box = term.box
                box.x, box.y, box.width, box.height = grid.box(peak, decoded.image_size)
                if question.maps:
                    heat = term.similarity_map
                    heat.height, heat.width = grid.rows, grid.columns
                    heat.values.extend(
                        outputs[PATCH_SIMILARITIES][row, concept_id].ravel().tolist()
                    )
                    heat.extent.width, heat.extent.height = decoded.image_size
        return reply

    def _class_id(self, name: str, field: str) -> int | None:
        if name and name not in self._class_ids:
            raise InvalidInputError(
                f"{field}: got {quoted(name)}; expected one of {listed(self._class_ids, name)}"
            )
        return self._class_ids[name] if name else None

    def _reading(self, concept: ConceptSpec, activation: float, decoded: Decoded) -> str:
        if concept.column is None or self._rows is None:
            return reading(concept, activation)
        value = self._rows.read_back(decoded.tensor, concept.column)
        if value is None or concept.column in decoded.warnings:
            return "unknown"
        return value if isinstance(value, str) else str(value).removesuffix(".0")
