"""The model under audit, the examples drawn for it, and its outputs on them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BIAS,
    LOGITS,
    PATCH_SIMILARITIES,
    RELEVANCES,
    TOKEN_SPANS,
    TableSpec,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.explain.terms import Sums
from conceptserve.inputs.rows import UNSEEN_CATEGORY
from conceptserve.predictor import Predictor
from conceptserve.runtime.sessions import Outputs
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example
from conceptserve_training.evaluation.outputs import Inputs, all_outputs, max_examples_in_memory
from conceptserve_training.inputs.encoding import encode
from conceptserve_training.inputs.regions import Regions
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Array

_USUAL_PIXELS = 224**2
_TOP_MAPS = "top_maps"


class Subject:
    """The examples are in a seeded random order, so the first few are a fair sample.

    The number that a check uses depends on the input's size and never on elapsed time, so that a
    gate in CI gives the same answer on every machine.
    """

    def __init__(
        self, bundle: Bundle, examples: Sequence[Example], effort: float, thorough: bool = False
    ) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        # A bundle without exemplars was trained on private data, so its card must show none.
        self.shows_data = any(concept.exemplars for concept in self.manifest.concepts)
        spec = self.manifest.input
        self.kind = input_kind(spec)
        self.columns = spec.columns if isinstance(spec, TableSpec) else ()
        self.target = target_for(self.manifest.target, self.manifest.classes)
        wanted = int(self.kind.audited_examples * max(effort, 1))
        order = np.random.default_rng(0).permutation(len(examples))
        order = order[: min(wanted, max_examples_in_memory(self.manifest))]
        self.data = encode([examples[i] for i in order], spec, self.target)
        self._effort, self.thorough = effort, thorough
        with progress.bar("audit: load", quiet_under=2):
            self._predictor = Predictor(bundle, "cpu", max_batch=1 if self.kind.is_large else 128)

        self.outputs = self._predict()
        # Examples × rows × columns: the map of each reply's first term, if the model has maps.
        self.top_maps = self.outputs.pop(_TOP_MAPS, np.empty((0, 0, 0)))
        self.labels, self.activations = self.data.labels, self.outputs[ACTIVATIONS]
        self.explained, self._against = self.target.explained(self.outputs[LOGITS])
        self.contributions = self.terms(self.outputs, self.explained)  # examples × concepts
        self.directions = self._directions()
        self.in_use = (self.outputs[RELEVANCES] != 0).any((0, 1))  # concepts
        self.found = self._found()
        self.shapes = self._predictor.shapes
        # A table of scores gives each class its own, but only from the concept's own columns.
        self.has_learned_relevances = not (self.manifest.fixed_relevances or self.shapes)
        # Each then only says whether a text has some word, as a column says what a row has.
        self.concepts_are_words = self.manifest.has_spans and not self.manifest.named_concepts
        self.concepts_are_words &= all(one.measure == "presence" for one in self.manifest.concepts)

    def count(self, large: int, small: int, quick: float = math.inf, fewest: int = 1) -> int:
        """How many examples a slow check uses, given its defaults for large and small inputs.

        A quick audit takes `quick` pictures of 224 × 224, or as many pixels, down to `fewest`.
        """
        usual = small
        if self.kind.is_large:
            affordable = quick * _USUAL_PIXELS / math.prod(self.manifest.input.shape[:2])
            usual = large if self.thorough else int(np.clip(affordable, fewest, large))
        return min(math.ceil(self._effort * usual), len(self.data))

    def run(self, inputs: Inputs, title: str = "") -> Outputs:
        return all_outputs(self._predictor, inputs, title)

    def _predict(self) -> Outputs:
        """The one pass over all the examples. Keeping every map would take too much memory."""
        total, done = len(self.data), 0

        def compute(batch: np.ndarray) -> Outputs:
            nonlocal done
            outputs = self._predictor.compute(batch, maps=True)
            if (maps := outputs.pop(PATCH_SIMILARITIES, None)) is not None:
                explained, self._against = self.target.explained(outputs[LOGITS])
                top = np.abs(self.terms(outputs, explained)).argmax(1)
                outputs[_TOP_MAPS] = maps[np.arange(len(top)), top]
            bar.advance(len(batch))
            bar.note(f"{(done := done + len(batch))} of {total}")
            return outputs

        with progress.bar("audit: predict", total) as bar:
            return all_outputs(self._predictor, self.data.inputs, compute=compute)

    def _directions(self) -> np.ndarray:
        """For each example: 1 if positive terms favour its answer, and −1 if negative ones do."""
        if not self.target.has_probabilities:
            return np.where(self.contributions.sum(1) < 0, -1, 1)
        # A positive class is explained even where it isn't predicted, and then a low term decides.
        return np.where(self.target.reply(self.outputs[LOGITS])[0] == self.explained, 1, -1)

    def _found(self) -> np.ndarray:
        """Examples × concepts. A prototype at or below zero matched nowhere, so its box is noise.

        That doesn't hold for one that was never above zero in training, such as minus a distance.
        """
        if not (self.manifest.patch_grid or self.manifest.has_spans):
            return np.ones(self.activations.shape, bool)
        is_negative = [bool(c.seen and c.seen[1] <= 0) for c in self.manifest.concepts]
        found: np.ndarray = np.where(is_negative, self.activations != 0, self.activations > 0)
        return found

    def regions(self, side: int) -> Regions | None:
        """Where a missing value is evidence, a removed one becomes a value that isn't."""
        if not (regions := self.kind.regions(self.data.inputs, side)):
            return None
        blank = regions.blank.copy()
        for index, column in enumerate(self.columns):
            if column.has_missing_level:  # the mean itself marks a missing number
                typical = blank[index] + max(1e-3 * column.scale, 2 * abs(np.spacing(blank[index])))
                blank[index] = UNSEEN_CATEGORY if column.categories else typical
        return replace(regions, blank=blank)

    def margins(self, by_class: Array) -> Array:
        """Logits or relevances as replies explain them: as log-odds, for a positive class."""
        if self._against is None:
            return by_class
        margins: Array = by_class - by_class[:, self._against, None]
        return margins

    def terms(self, outputs: Outputs, labels: np.ndarray) -> np.ndarray:
        """Examples × concepts: the terms that explain each example's class in `labels`."""
        relevances = self.margins(outputs[RELEVANCES])
        rows = np.arange(len(labels)) if len(relevances) > 1 else 0
        terms: np.ndarray = relevances[rows, labels] * outputs[ACTIVATIONS]
        return terms

    def sums(self, example: int) -> Sums:
        return Sums.of_batch(self.outputs).row(example)

    def logits_with(self, activations: np.ndarray) -> np.ndarray:
        """The logits that other activations give with the same relevances."""
        terms = (self.outputs[RELEVANCES] @ activations[..., None])[..., 0]
        logits: np.ndarray = terms + self.outputs[BIAS]
        return logits

    def accuracy(self, logits: np.ndarray) -> float:
        """Or whatever else the target's `credit_name` says."""
        return float(self.target.credits(logits, self.labels).mean())

    def nearest(self, concept: int, count: int) -> np.ndarray:
        """The examples that activate a concept most. A prototype may have no match to show."""
        top = (-self.activations[:, concept]).argsort(kind="stable")[:count]
        matches: np.ndarray = top[self.found[top, concept]]
        return matches

    def passage(self, example: int, concept: int) -> tuple[int, int] | None:
        """The span that a reply gives this term, in code points."""
        if not self.manifest.has_spans:
            return None
        text = self.kind.tokenized(self.data.examples[example])
        return text.passage(*self.outputs[TOKEN_SPANS][example, concept].tolist()) if text else None

    def decisive_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples in which something found favours the answer, and the largest such term.

        A normal class has none: its evidence is that nothing was found.
        """
        support = self.contributions * self.directions[:, None].astype(np.float32)
        support = np.where(self.found & (support * self.activations > 0), support, -np.inf)
        examples = np.flatnonzero(np.isfinite(support).any(1))
        return examples, support[examples].argmax(1)
