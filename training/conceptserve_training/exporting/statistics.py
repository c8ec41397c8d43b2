"""Statistics of a model on its own data: activation ranges, the drift profile, and novelty."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from conceptserve.bundle.manifest import ConceptSpec, NamedConceptSpec
from conceptserve.explain.drift import Profile
from conceptserve_training.data.dataset import Split
from conceptserve_training.evaluation.named_concepts import Labelled, describe_named_concepts
from conceptserve_training.exporting.novelty import Novelty
from conceptserve_training.family import Evidence, Family
from conceptserve_training.inputs.feed import Feed

_MAX_EXAMPLES = 4096  # of each split
_FALSE_ALARM_RATE = 0.05  # the share of ordinary inputs that are flagged as unfamiliar


class DataStatistics:
    @torch.no_grad()
    def __init__(self, model: Family, feed: Feed) -> None:
        self._model, self._feed = model, feed
        random = np.random.default_rng(model.recipe.seed)
        self._rows = {k: s.sample(_MAX_EXAMPLES, random) for k, s in feed.dataset.splits.items()}
        self.novelty = Novelty(model).to(model.device)
        kept, effects = [], []
        for raw, evidence in self._batches("train"):
            kept.append(
                (
                    evidence.activations,
                    self.novelty.features(raw, evidence),
                    self.novelty.blanks(raw),
                )
            )
            relevances = model.calibrated(evidence).relevances.cpu().numpy()
            effects.append(
                model.target.effects(relevances) * evidence.activations.abs().cpu().numpy()
            )
        activations, features, blanks = map(torch.cat, zip(*kept, strict=True))
        self._importances = np.concatenate(effects).mean(0)
        classes = model.target.classes_of(feed.dataset.splits["train"].labels[self._rows["train"]])
        if evidence.novelty is None:  # otherwise the family has its own
            self.novelty.fit(features, torch.from_numpy(classes).to(model.device))
            inputs = feed.dataset.splits["train"].inputs
            self.novelty.fit_surprise(inputs, self._rows["train"], features)
        self._activations: dict[Split, np.ndarray] = {"train": activations.cpu().numpy()}
        self._scores: dict[Split, np.ndarray] = {}
        for name in feed.held_out:
            pairs = [(e.activations, self.novelty(raw, e)) for raw, e in self._batches(name)]
            arrays = (torch.cat(parts).cpu().numpy() for parts in zip(*pairs, strict=True))
            self._activations[name], self._scores[name] = arrays

        # A new ordinary input exceeds this conformal quantile at most 5% of the time. The margin
        # keeps rounding on another device from flagging an input that ties with it.
        scores = np.sort(self._scores["val"])
        rank = min(math.ceil((len(scores) + 1) * (1 - _FALSE_ALARM_RATE)), len(scores))
        self.novelty_threshold = 1.001 * float(scores[rank - 1]) + 1e-6
        self.novelty.limit_blanks(blanks, self.novelty_threshold)

    def unfamiliar_shares(self) -> dict[str, float]:
        return {
            f"{name}_unfamiliar_share": float((scores > self.novelty_threshold).mean())
            for name, scores in self._scores.items()
        }

    def profile(self) -> Profile:
        return Profile.of(self._activations["train"])

    def with_ranges(self, concepts: Sequence[ConceptSpec]) -> list[ConceptSpec]:
        activations = self._activations["train"].astype(np.float32)
        ranges = zip(activations.min(0).tolist(), activations.max(0).tolist(), strict=True)
        return [
            concept.model_copy(update={"seen": seen, "importance": float(f"{importance:.4g}")})
            for concept, seen, importance in zip(concepts, ranges, self._importances, strict=True)
        ]

    def named_concepts(self, concepts: Sequence[ConceptSpec]) -> tuple[NamedConceptSpec, ...]:
        task = self._model.task
        owner = task.concept_model.task if task.concept_model else task
        if (vocabulary := owner.vocabulary) is None:
            return ()
        if owner.classes != task.classes:  # then its labels by class don't apply
            vocabulary = vocabulary.model_copy(update={"by_class": ()})

        def labelled(name: Split) -> Labelled:
            split, rows = self._feed.dataset.splits[name], self._rows[name]
            labels = split.concepts
            # The split lacks true labels if its concepts come from another model or from phrases.
            if task.vocabulary is None or vocabulary.model_labelled:
                labels = vocabulary.encode(split.examples, split.labels)
            return Labelled(self._activations[name], labels[rows])

        return describe_named_concepts(vocabulary, concepts, labelled("train"), labelled("val"))

    def _batches(self, name: Split) -> Iterator[tuple[Tensor, Evidence]]:
        inputs, device = self._feed.dataset.splits[name].inputs, self._model.device
        batches = torch.from_numpy(self._rows[name]).split(32)
        for rows in (piece for batch in batches for piece in self._feed.pieces(name, batch)):
            raw = torch.from_numpy(inputs[rows.numpy()]).to(device)
            yield raw, self._model.evidence(self._feed.take(name, rows))
