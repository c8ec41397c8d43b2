"""From the graph's outputs for a batch to its BatchResult. Every field of a reply is made here."""

from collections.abc import Mapping

import numpy as np

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import NOVELTY, TOP_CONCEPTS
from conceptserve.bundle.reading import Bundle
from conceptserve.columns import Coded, Column, Repeated, Struct
from conceptserve.explain.beliefs import Beliefs
from conceptserve.explain.counterfactuals import Counterfactuals, Rerun
from conceptserve.explain.interventions import InterventionReader, Overrides
from conceptserve.explain.locations import Locations
from conceptserve.explain.options import CheckedOptions, OptionChecker
from conceptserve.explain.readings import Readings
from conceptserve.explain.reasons import Reasons
from conceptserve.explain.terms import Decomposition, Sums, decompose
from conceptserve.inputs.kind import Batch, InputKind
from conceptserve.results import Explanation, Prediction, Term
from conceptserve.targets.registry import target_of

_NO_REASON = (
    "no column raised the odds above an average input's, so there are no reasons; the threshold is "
    "low enough to be reached without any",
)


class Explainer:
    """Explains one model's outputs. Immutable, so any thread may use it."""

    def __init__(self, bundle: Bundle, kind: InputKind) -> None:
        self._bundle = bundle
        self._manifest = manifest = bundle.manifest
        self._target = target_of(manifest.target, manifest.classes)
        interventions = InterventionReader(manifest, kind.columns)
        self.options = OptionChecker(manifest, self._target, interventions)
        self._readings = Readings(manifest, kind.columns)
        self._locations = Locations(manifest)
        self._beliefs = Beliefs(manifest, self._target)
        self._counterfactuals = Counterfactuals(manifest, kind.columns, interventions, self._target)
        self._reasons = None if self._target.positive is None else Reasons(manifest, kind)
        self._names = np.array([concept.name for concept in manifest.concepts], object)
        self._groups = np.array([concept.group for concept in manifest.concepts], object)
        marks = np.array([concept.model_labelled for concept in manifest.concepts])
        self._model_labelled = marks if marks.any() else None  # a constant is faster to encode
        always = np.isin(self._groups, manifest.always_shown)
        self._term_bytes = 36 + sum(map(len, self._names + self._groups)) // len(self._names)
        self._always = always if always.any() else None

    @np.errstate(invalid="ignore")  # a NaN or an infinity fails the check of its own row
    def explain(
        self, outputs: Mapping[str, np.ndarray], batch: Batch, options: CheckedOptions, rerun: Rerun
    ) -> BatchResult:
        """A row whose terms don't add up gets an error. `rerun` runs the model on edited rows."""
        manifest, overrides, count = self._manifest, options.overrides, len(batch.tensor)
        computed = sums = Sums.of_batch(outputs)
        original, mismatches = None, {}
        if overrides:
            uncorrected, original = self._target.best(computed.logits)
            mismatches = decompose(computed, uncorrected, top_k=0).mismatches
            if overrides.cells:
                batch = overrides.edited(batch)
                outputs = next(rerun(batch.tensor))
                computed = Sums.of_batch(outputs)
            sums = computed.overridden(overrides.activations)

        probabilities = self._target.probabilities(sums.logits)
        predicted, decision = self._target.decide(sums.logits, probabilities)
        explained = predicted if options.label is None else np.full(count, options.label)
        parts = self._decompose(computed, sums, explained, options, outputs.get(TOP_CONCEPTS))
        mismatches |= parts.mismatches
        lacks_reasons = None
        if self._reasons and (positive := self._target.positive) is not None:
            found = self._reasons.of(sums, positive, predicted == positive, options.top_k)
            decision["reasons"] = self._reason_terms(found, sums, outputs, batch, options)
            lacks_reasons = (predicted == positive) & (np.diff(found.offsets) == 0)
        explanation = {
            "label": Coded(self._target.names, explained),
            "against": "" if options.against is None else manifest.classes[options.against],
            "logit": parts.logits,
            "bias": parts.biases,
            "terms": self._terms(parts, self._names, outputs, batch, options),
            "remainder": parts.remainders,
            "tolerance": parts.tolerances,
            "is_rule": manifest.term_order != "contribution",
            "is_rule_list": manifest.term_order == "rules",
            "probability": probabilities[np.arange(count), explained],
            "is_value": decision["value"] is not None,
        }
        threshold = manifest.novelty_threshold
        novelty = outputs[NOVELTY].astype(np.float64) / threshold if threshold else 0.0
        fields = {
            "model": self._bundle.name,
            "version": self._bundle.version,
            **decision,
            "explanation": Struct(Explanation, explanation),
            "warnings": self._warnings(batch, options, predicted, lacks_reasons),
            "unfamiliar": novelty > 1,
            "novelty": novelty,
            "original": original,
            "suggestions": (),
            "counterfactual": None,
        }
        if options.suggestions:
            fields["suggestions"] = [
                self._beliefs.suggestions(sums.row(row), overrides.activations, options.suggestions)
                for row in range(count)
            ]
        if options.counterfactual:
            find, novelties = self._counterfactuals.find, np.broadcast_to(novelty, count)
            fields["counterfactual"] = [
                None
                if row in mismatches
                else find(sums.row(row), batch, row, novelties[row], options, rerun)
                for row in range(count)
            ]
        rows = range(count)
        outcomes = [mismatches.get(row, row) for row in rows] if mismatches else rows
        tensors = outputs if options.tensors else {}
        term_bytes = self._term_bytes + options.maps * self._locations.map_bytes
        return BatchResult(Struct(Prediction, fields), rows, outcomes, tensors, term_bytes)

    def _terms(
        self,
        parts: Decomposition,
        names: np.ndarray,
        outputs: Mapping[str, np.ndarray],
        batch: Batch,
        options: CheckedOptions,
    ) -> Repeated:
        overrides = options.overrides
        overridden = self._overridden(parts.concept_ids, overrides) if overrides else False
        marks = self._model_labelled
        terms = {
            "concept_id": parts.concept_ids,
            "concept_name": Coded(names, parts.concept_ids),
            "group": Coded(self._groups, parts.concept_ids),
            "value": self._readings.of(batch, parts, overrides.activations),
            "activation": parts.activations,
            "relevance": parts.relevances,
            "contribution": parts.contributions,
            **self._locations.of(outputs, batch, parts, overridden, options.maps),
            "overridden": overridden,
            "model_labelled": False if marks is None else marks[parts.concept_ids],
        }
        return Repeated(Struct(Term, terms), parts.offsets)

    def _reason_terms(
        self,
        found: Decomposition,
        sums: Sums,
        outputs: Mapping[str, np.ndarray],
        batch: Batch,
        options: CheckedOptions,
    ) -> Repeated:
        assert self._reasons is not None
        terms = self._terms(found, self._reasons.names, outputs, batch, options)
        if self._manifest.term_order == "rules":
            risks = sums.relevances[0, self._target.positive]
            terms.items.fields["value"] = self._readings.of_rule_reasons(batch, found, risks)
        return terms

    def _decompose(
        self,
        computed: Sums,
        sums: Sums,
        labels: np.ndarray,
        options: CheckedOptions,
        largest: np.ndarray | None,
    ) -> Decomposition:
        against, own = options.against, None
        if sums is not computed:  # a large override must not hide an error in the graph's own sum
            own = decompose(computed, labels, against=against, top_k=0)
        parts = decompose(
            sums,
            labels,
            top_k=options.top_k,
            against=against,
            always=self._always_listed(sums, options.overrides),
            order=self._manifest.term_order,
            largest=largest,
            inherited=own.tolerances if own else None,
        )
        return parts._replace(mismatches=parts.mismatches | own.mismatches) if own else parts

    def _always_listed(self, sums: Sums, overrides: Overrides) -> np.ndarray | None:
        if not overrides:
            return self._always
        always = np.zeros(sums.activations.shape, bool)
        always |= False if self._always is None else self._always
        always[:, list(overrides.activations)] = True
        for index, concept in enumerate(self._manifest.concepts) if overrides.cells else ():
            if concept.column in overrides.cells:  # of its categories, only the one that it now has
                always[:, index] |= sums.activations[:, index] != 0 if concept.category else True
        return always

    def _overridden(self, concept_ids: np.ndarray, overrides: Overrides) -> np.ndarray:
        concepts = enumerate(self._manifest.concepts) if overrides.cells else ()
        edited = [index for index, one in concepts if overrides.cells.keys() & one.columns]
        return np.isin(concept_ids, [*edited, *overrides.activations])

    def _warnings(
        self,
        batch: Batch,
        options: CheckedOptions,
        predicted: np.ndarray,
        lacks_reasons: np.ndarray | None,
    ) -> Column:
        """What was assumed about each input, and which options made no sense for it."""
        before = tuple(options.overrides.warnings)
        after: tuple[str, ...] = ()
        if options.suggestions and not self._beliefs:
            after = ("this model has no named concepts to suggest checking",)
        if options.counterfactual and not self._counterfactuals:
            after += ("this model predicts a number, so there is no label to flip",)
        against = options.against if options.label is None else None
        unexplained = set() if lacks_reasons is None else set(lacks_reasons.nonzero()[0].tolist())
        if not batch.warnings and against is None and not unexplained:
            return before + after
        name = "" if against is None else self._manifest.classes[against]
        no_margin = (f"{name!r} is the predicted class, so its margin over itself is zero",)
        return [
            (
                *batch.warnings.get(row, {}).values(),
                *before,
                *no_margin * (own == against),
                *_NO_REASON * (row in unexplained),
                *after,
            )
            for row, own in enumerate(predicted.tolist())
        ]
