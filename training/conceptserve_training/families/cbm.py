"""Concept bottleneck model (Koh et al., 2020): input → named concepts → linear head.

    independent   the head is fitted to the true concepts
    sequential    the head is fitted to the predicted concepts
    joint         cross-entropy + λ · concept loss, end to end

Departures from the paper:
- In every mode the head reads probabilities, never logits, so a corrected concept is simply 0 or 1.
- The joint head is initialised as the independent one.
- λ weights the mean over concepts, not the sum.

With `phrases`, a pretrained model makes the labels (Oikarinen et al., 2023). The concepts that
don't fit them on validation data are dropped, and a sparse head is fitted to the rest. Unlike that
paper's, the labels are squashed to between 0 and 1, and are fitted by cross-entropy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError
from sklearn.metrics import f1_score
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec, optional
from conceptserve_training.data.concepts import MISSING
from conceptserve_training.data.dataset import Grounding, Split
from conceptserve_training.evaluation.phrase_fit import agreement, correlations, well_fitted
from conceptserve_training.family import Evidence, Stage, Task, TrunkFamily
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.grounding import top_groundings
from conceptserve_training.inputs.feed import Batch, Feed
from conceptserve_training.networks.backbones import TEXT_TUNING
from conceptserve_training.networks.concept_layer import ConceptLayer, ConceptRecipe
from conceptserve_training.networks.passage_concepts import PassageConceptLayer
from conceptserve_training.networks.text_encoder import TextTrunk
from conceptserve_training.recipe import ByKind

_CORRECTED_PERCENTS = (25, 50, 75, 100)
_PENALTY = 1e-4  # on the head's weights
_PHRASE_PENALTIES = (3e-3, 1e-3, 3e-4, _PENALTY)  # the sparsest head first
_SCORE_FOR_SPARSITY = 0.01  # what a sparser head may lose on validation data


class CbmRecipe(ConceptRecipe):
    for_new_runs: ClassVar[Mapping[str, object]] = {"middle_features": True}
    for_kinds: ClassVar[ByKind] = {"text": TEXT_TUNING}

    phrases: tuple[str, ...] = optional(())  # the lines of --concept-names
    labeller: str | None = optional(None, min_length=1)
    min_fit: float = optional(0.5, ge=-1, le=1)
    mode: Literal["independent", "sequential", "joint"] = "independent"
    hard: bool = False

    @model_validator(mode="before")
    @classmethod
    def _phrases_default_to_sequential(cls, settings: Any) -> Any:
        has_phrases = isinstance(settings, Mapping) and settings.get("phrases")
        if not has_phrases:
            return settings
        # The labeller judges the whole picture, so detail at its centre says little of its scores.
        return {"mode": "sequential", **settings, "middle_features": False}

    @field_validator("mode")
    @classmethod
    def _phrases_are_sequential(cls, mode: str, info: ValidationInfo) -> str:
        if info.data.get("phrases") and mode != "sequential":
            raise PydanticCustomError(
                "mode", "expected 'sequential' with phrases, which have no true labels to fit"
            )
        return mode


class Cbm(TrunkFamily):
    name = "cbm"
    input_kinds = ("image", "table", "text")
    needs_concept_labels = True
    recipe_type = CbmRecipe
    recipe: CbmRecipe

    typical: Tensor  # scores: the training mean
    used: Tensor  # scores: 0 for the more common of two values, which is redundant
    fits: Tensor  # phrases, dropped ones too: the validation correlation with the model's labels

    def __init__(self, task: Task, recipe: CbmRecipe) -> None:
        super().__init__(task, recipe)
        assert task.vocabulary is not None
        self.names = [concept.name for concept in task.vocabulary.concepts]
        self.concepts = (
            PassageConceptLayer(self.trunk, task.vocabulary)
            if isinstance(self.trunk, TextTrunk)
            else ConceptLayer(self.trunk.width, task.vocabulary)
        )
        count = len(self.concepts.specs)
        self.head = nn.Linear(count, len(task.classes))
        self.register_buffer("typical", torch.zeros(count))
        self.register_buffer("used", torch.ones(count))
        if recipe.phrases:
            self.register_buffer("fits", torch.zeros(count))

    def concept_logits(self, x: Tensor) -> Tensor:
        return self._found(x)[0]

    def scores(self, logits: Tensor, hard: bool | None = None) -> Tensor:
        """What the head reads. Hard scores use the soft ones' gradient (straight-through)."""
        distributions = logits.softmax(2)
        if self.recipe.hard if hard is None else hard:
            gradient = distributions - distributions.detach() if self.training else 0
            distributions = self.concepts.one_hot(logits.argmax(2)) + gradient
        return self.concepts.scores(distributions)

    def evidence(self, x: Tensor) -> Evidence:
        logits, spans, features = self._found(x)
        return replace(self._from_scores(self.scores(logits)), features=features, token_spans=spans)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.concept_logits(batch.x)
        evidence = self._from_scores(self.scores(logits))
        loss = self.concepts.loss(logits, batch.concepts)
        if isinstance(self.concepts, PassageConceptLayer):
            loss = loss + self.concepts.words_loss(self.trunk, batch.x, batch.concepts)
        return {"classification": self.label_loss(self.logits(evidence), batch), "concepts": loss}

    def stages(self) -> Sequence[Stage]:
        recipe = self.recipe
        if recipe.mode == "joint":
            weights = {"classification": 1, "concepts": recipe.concept_weight}
            first = self.descent("joint", recipe, ["concepts", "head"], **weights)
            first = replace(first, keep_best=False)  # the best epoch may have worse concepts
        else:
            first = self.descent("concepts", recipe, ["concepts"], concepts=1)
            first = replace(first, validate=self._validate_concepts)
        if recipe.phrases:
            return [first, Stage(name="head", hook=self.fit_head_to_phrases)]
        return [replace(first, hook=self.initialise), Stage(name="head", hook=self.fit_head)]

    def initialise(self, feed: Feed) -> None:
        self.concepts.weigh_rare_values(feed.concepts("train"), self.recipe.balance)
        truth = self.concepts.truth(feed.concepts("train"))
        frequency, groups = truth.nanmean(0), [spec.group for spec in self.concepts.specs]
        for group in set(groups) - {""}:
            if groups.count(group) == 2:
                first = groups.index(group)
                self.used[first + int(frequency[first + 1] > frequency[first])] = 0
        if self.recipe.mode == "joint":
            self._fit(truth.where(~truth.isnan(), frequency), feed)

    def fit_head(self, feed: Feed) -> None:
        predicted = self.scores(feed.collect("train", self.concept_logits))
        self.typical = predicted.mean(0)
        if self.recipe.mode == "sequential":
            self._fit(predicted, feed)
        elif self.recipe.mode == "independent":  # a prediction stands in for a missing label
            truth = self.concepts.truth(feed.concepts("train"))
            self._fit(truth.where(~truth.isnan(), predicted), feed)

    def fit_head_to_phrases(self, feed: Feed) -> str:
        val = self.scores(feed.collect("val", self.concept_logits), hard=False)
        self.fits = correlations(val, feed.concepts("val"))
        kept = well_fitted(self.names, self.fits, self.recipe.min_fit)
        self.concepts.slots, self.used = self.concepts.slots[kept], self.used[kept]
        self.head.weight.data = self.head.weight.data[:, kept]
        predicted = self.scores(feed.collect("train", self.concept_logits))
        self.typical = predicted.mean(0)

        val, scores = self.scores(feed.collect("val", self.concept_logits)), {}
        for penalty in _PHRASE_PENALTIES:
            self._fit(predicted, feed, penalty)
            logits = self.logits(self._from_scores(val)).detach()
            scores[penalty] = self.target.validate(logits, feed.labels("val"))[0]
        enough = max(scores.values()) - _SCORE_FOR_SPARSITY
        self._fit(predicted, feed, next((p for p in scores if scores[p] >= enough), _PENALTY))
        return f"{float((self.head.weight == 0).float().mean()):.0%} of the weights are zero"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        measure = "presence" if self.recipe.hard else "probability"
        reading = {"measure": measure, "lowest": 0.0, "highest": 1.0}
        return [
            spec.model_copy(update=reading | {"offset": typical})
            for spec, typical in zip(self.concepts.specs, self.typical.tolist(), strict=True)
        ]

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """For each concept, the most confident of the training examples labelled with it."""
        logits = feed.collect("train", self.concept_logits)
        rank = self.scores(logits, hard=False)
        if not self.recipe.phrases:  # exporting does without the model that labelled them
            rank = rank.where(self.concepts.truth(feed.concepts("train")) == 1, -torch.inf)
        return top_groundings(self.scores(logits) - self.typical, rank)

    def diagnose(self, feed: Feed) -> dict[str, float]:
        figures = {
            f"{split}_{name}": value
            for split in feed.held_out
            for name, value in self._measure(feed, split).items()
        }
        if self.recipe.phrases:
            fits = zip(self.names, self.fits.tolist(), strict=True)
            figures |= {f"val_phrase_fit/{name}": fit for name, fit in fits}
            figures["dropped_phrases"] = len(self.fits) - len(self.typical)
        return figures

    def _measure(self, feed: Feed, split: Split) -> dict[str, float]:
        logits, given = feed.collect(split, self.concept_logits), feed.concepts(split)
        labels, key = feed.labels(split), self.target.score_key

        def score_on(scores: Tensor) -> float:
            return self.target.validate(self.logits(self._from_scores(scores)), labels)[0]

        soft, hard = (score_on(self.scores(logits, hard)) for hard in (False, True))
        figures, f1 = {f"soft_minus_hard_{key}": soft - hard}, []
        if (vocabulary := self.task.vocabulary) and vocabulary.model_labelled:
            data = feed.dataset.splits[split]
            true_labels = torch.from_numpy(vocabulary.encode(data.examples, data.labels))
            names = [spec.name for spec in self.concepts.specs]
            truth = self.concepts.truth(true_labels.to(logits.device))
            return figures | agreement(names, self.scores(logits), truth)
        for name, truth, guess in zip(self.names, given.T, logits.argmax(2).T, strict=True):
            truth, guess = truth[truth != MISSING].cpu(), guess[truth != MISSING].cpu()
            if len(truth):
                figures[f"concept_accuracy/{name}"] = float((truth == guess).double().mean())
                f1.append(f1_score(truth, guess, average="macro"))
        if not f1:  # nothing in this split has a concept label
            return figures
        figures["concept_macro_f1"] = float(sum(f1) / len(f1))

        # Each example's concepts are corrected in a different random order.
        random = torch.Generator().manual_seed(self.recipe.seed)
        turns = torch.rand(given.shape, generator=random).argsort(1).to(given.device)
        for percent in _CORRECTED_PERCENTS:
            corrected = turns < round(percent / 100 * len(self.names))
            truth = self.concepts.truth(given.where(corrected, MISSING))
            scores = truth.where(~truth.isnan(), self.scores(logits))
            figures[f"corrected_{key}/{percent}%"] = score_on(scores)
        figures[f"true_concepts_{key}"] = figures.pop(f"corrected_{key}/100%")
        return figures

    def _found(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The concepts' logits, any token spans of the scores, and the trunk's features."""
        features = self.trunk(x)
        if isinstance(self.concepts, PassageConceptLayer):
            return *self.concepts.find(self.trunk, x), features
        return self.concepts(features), None, features

    def _from_scores(self, scores: Tensor) -> Evidence:
        return Evidence.from_head(
            scores, self.head.weight * self.used, self.head.bias, self.typical, self.target
        )

    @torch.no_grad()
    def _fit(self, scores: Tensor, feed: Feed, penalty: float = _PENALTY) -> None:
        # The ridge spreads weight over correlated concepts, so that one wrong one matters less.
        penalties = torch.full_like(self.head.weight, penalty)
        weight, bias = fit_sparse_head(
            scores * self.used,
            feed.labels("train"),
            penalties,
            signed=True,
            ridge=1,
            target=self.target,
            weights=feed.weights("train"),
        )
        self.head.weight.copy_(weight)
        self.head.bias.copy_(bias)

    def _validate_concepts(self, feed: Feed) -> tuple[float, float]:
        # Where labels are scarce, the validation split may have none.
        split: Split = "val" if (feed.concepts("val") != MISSING).any() else "train"
        logits, given = feed.collect(split, self.concept_logits), feed.concepts(split)
        right = (logits.argmax(2) == given.round())[given != MISSING]
        return float(right.double().mean()), float(self.concepts.loss(logits, given))
