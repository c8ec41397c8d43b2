"""One row of a graph's outputs to a PredictResponse."""

from functools import partial

import numpy as np

from conceptserve.bundle.manifest import (
    EXEMPLAR_DISTANCES,
    NOVELTY,
    PATCH_SIMILARITIES,
    PEAK_PATCHES,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.explain.beliefs import Beliefs
from conceptserve.explain.counterfactuals import Counterfactuals, Rerun
from conceptserve.explain.questions import Question, QuestionReader
from conceptserve.explain.readings import cell_reading, reading
from conceptserve.explain.terms import Decomposition, Sums, decompose, softmax
from conceptserve.inputs.decoding import Decoded
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb

TOP_CLASSES = 5


class Explainer:
    """Explains one model's outputs. Immutable, so any thread may use it."""

    def __init__(self, bundle: Bundle, rows: RowEncoder | None, questions: QuestionReader) -> None:
        self._bundle = bundle
        self._manifest = manifest = bundle.manifest
        self._rows = rows
        self._beliefs = Beliefs(manifest)
        self._counterfactuals = Counterfactuals(manifest, rows, questions.interventions)
        self._always = [
            index
            for index, concept in enumerate(manifest.concepts)
            if concept.group in manifest.always_shown
        ]

    def reply(
        self,
        outputs: dict[str, np.ndarray],
        row: int,
        decoded: Decoded,
        question: Question,
        rerun: Rerun,
    ) -> pb.PredictResponse:
        manifest, classes, overrides = self._manifest, self._manifest.classes, question.overrides
        reply = pb.PredictResponse(model=self._bundle.name, version=self._bundle.version)
        computed = Sums.of(outputs, row)
        if overrides:
            original = int(computed.logits.argmax())
            decompose(*computed, label=original, against=None, top_k=0)  # checks the sum
            reply.original.label = classes[original]
            reply.original.probability = float(softmax(computed.logits)[original])
            reply.original.logit = float(computed.logits[original])
        if overrides.cells:
            decoded = overrides.edited(decoded)
            outputs, row = next(rerun(decoded.tensor[None])), 0
            computed = Sums.of(outputs, row)
        sums = computed.overridden(overrides.activations)

        ranking = (-sums.logits).argsort(kind="stable")[:TOP_CLASSES].tolist()
        # Lists, since protobuf takes NumPy scalars by a slow path.
        probabilities, scores = softmax(sums.logits).tolist(), sums.logits.tolist()
        reply.label, reply.probability = classes[ranking[0]], probabilities[ranking[0]]
        for index in ranking:
            reply.classes.add(
                label=classes[index], probability=probabilities[index], logit=scores[index]
            )
        reply.warnings.extend([*decoded.warnings.values(), *overrides.warnings])
        if manifest.novelty_threshold:
            reply.novelty = float(outputs[NOVELTY][row]) / manifest.novelty_threshold
            reply.unfamiliar = reply.novelty > 1

        label = ranking[0] if question.label is None else question.label
        if question.against == label:
            reply.warnings.append(
                f"{classes[label]!r} is the predicted class, so its margin over itself is zero"
            )
        explanation = reply.explanation
        explanation.label = classes[label]
        explanation.against = "" if question.against is None else classes[question.against]
        self._fill(explanation, self._decompose(computed, sums, label, question), decoded, question)
        if manifest.patch_grid or manifest.has_exemplar_distances:
            for term in explanation.terms:
                if not term.overridden:
                    self._locate(term, outputs, row, decoded, question.maps)

        if question.suggestions:
            self._suggest(reply, sums, question)
        if question.counterfactual:
            wanted = (label, question.against)
            target = next((index for index in wanted if index not in (None, ranking[0])), None)
            found = self._counterfactuals.find(sums, decoded, target, overrides, rerun)
            reply.counterfactual.CopyFrom(found)
        return reply

    def _decompose(
        self, computed: Sums, sums: Sums, label: int, question: Question
    ) -> Decomposition:
        overrides, path = question.overrides, self._manifest.term_order == "path"
        split = partial(decompose, label=label, against=question.against, path=path)
        always = [*self._always, *overrides.activations]
        if overrides.cells:  # of a categorical column, only the category that it now has
            always += [
                index
                for index, concept in enumerate(self._manifest.concepts)
                if concept.column in overrides.cells
                and (not concept.category or sums.activations[index])
            ]
        # The graph's own sum is checked first: a large override must not hide an error in it.
        inherited = split(*computed, top_k=0).tolerance if overrides.activations else 0.0
        return split(*sums, top_k=question.top_k, always=always, inherited=inherited)

    def _fill(
        self,
        explanation: pb.Explanation,
        parts: Decomposition,
        decoded: Decoded,
        question: Question,
    ) -> None:
        explanation.logit, explanation.bias = parts.logit, parts.bias
        explanation.remainder, explanation.tolerance = parts.remainder, parts.tolerance
        explanation.is_rule = self._manifest.term_order == "path"
        for rank, concept_id in enumerate(parts.concept_ids):
            concept = self._manifest.concepts[concept_id]
            is_set = concept_id in question.overrides.activations
            if concept.column is None or self._rows is None or is_set:
                value = reading(concept, parts.activations[rank])
            else:
                value = cell_reading(self._rows, decoded, concept.column)
            explanation.terms.add(
                concept_id=concept_id,
                concept_name=concept.name,
                group=concept.group,
                value=value,
                activation=parts.activations[rank],
                relevance=parts.relevances[rank],
                contribution=parts.contributions[rank],
                overridden=is_set or concept.column in question.overrides.cells,
            )

    def _locate(
        self, term: pb.Term, outputs: dict[str, np.ndarray], row: int, decoded: Decoded, maps: bool
    ) -> None:
        """Adds where in the image, or beside which exemplar, the concept was found."""
        manifest, concept_id = self._manifest, term.concept_id
        if manifest.has_exemplar_distances and (shown := manifest.concepts[concept_id].exemplars):
            distances = outputs[EXEMPLAR_DISTANCES][row, concept_id, : len(shown)]
            term.nearest_exemplar = int(distances.argmin())
        if grid := manifest.patch_grid:
            peak, box = int(outputs[PEAK_PATCHES][row, concept_id]), term.box
            box.x, box.y, box.width, box.height = grid.box(peak, decoded.image_size)
            if maps:
                heat = term.similarity_map
                heat.height, heat.width = grid.rows, grid.columns
                heat.values.extend(outputs[PATCH_SIMILARITIES][row, concept_id].ravel().tolist())
                heat.extent.width, heat.extent.height = decoded.image_size

    def _suggest(self, reply: pb.PredictResponse, sums: Sums, question: Question) -> None:
        if not self._beliefs:
            reply.warnings.append("this model has no named concepts to suggest checking")
        doubts = self._beliefs.doubts(sums, settled=question.overrides.activations)
        for named, likeliest, change in doubts[: question.suggestions]:
            reply.suggestions.add(
                concept_name=named.name,
                value=likeliest,
                expected_change=change,
                accuracy=named.accuracy,
            )
