"""L1-regularised logistic or linear regression, whose unneeded weights are exactly zero."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve.bundle.manifest import ConceptSpec, TextSpec
from conceptserve_training.families.linear.recipe import LinearRecipe
from conceptserve_training.families.linear.words import WordLinear
from conceptserve_training.family import Evidence, Family, Stage, Task
from conceptserve_training.fitting.selection import simplest_near_best
from conceptserve_training.fitting.sparse_head import fit_sparse_head, refine_sparse_head
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.networks.scaling import TableScaling

_PENALTIES = [0.5**power for power in range(15)]  # at 1, a standardised feature gets no weight
_BISECTIONS = 4
_SAMPLE = 50_000  # rows on which the penalty is chosen
_VALUES = 2**19  # in a block of rows, so that it stays in the cache


class Linear(Family):
    name = "linear"
    input_kinds = ("table", "text")
    recipe_type = LinearRecipe
    recipe: LinearRecipe
    scaling: TableScaling

    weights: Tensor  # classes × features
    bias: Tensor

    def __new__(cls, task: Task | None = None, recipe: LinearRecipe | None = None) -> Any:
        """Text gives the model of words instead."""
        if task and recipe and isinstance(task.spec, TextSpec):
            return WordLinear(task, recipe)
        return super().__new__(cls)

    def __init__(self, task: Task, recipe: LinearRecipe) -> None:
        super().__init__(task, recipe)
        self.register_buffer("weights", torch.zeros(len(task.classes), len(self.scaling.features)))
        self.register_buffer("bias", torch.zeros(len(task.classes)))

    def evidence(self, x: Tensor) -> Evidence:
        return Evidence(activations=x, relevances=self.weights[None], bias=self.bias)

    def stages(self) -> Sequence[Stage]:
        return [Stage(name="fit", hook=self.fit)]

    def fit(self, feed: Feed) -> str:
        """Takes the sparsest fit whose validation loss is within a standard error of the best."""
        rows, held_out = feed.sample("train", _SAMPLE), feed.sample("val", _SAMPLE)
        sample = feed.collect("train", self.probe_features, indices=rows)
        fits = self._fits(sample, feed.labels("train")[rows], feed.weights("train", rows))
        x = feed.collect("val", self.probe_features, indices=held_out)
        labels = feed.labels("val")[held_out]
        losses = torch.stack([self.target.losses(F.linear(x, *fit[:2]), labels) for fit in fits])
        chosen = simplest_near_best(losses, feed.weights("val", held_out))
        self.weights, self.bias, penalty = fits[chosen]
        if len(rows) < self.task.examples:
            self._refine(feed, sample.mean(0), penalty)
        return f"{self._count(self.weights)} non-zero weights"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        return self.scaling.features

    def diagnose(self, feed: Feed) -> dict[str, float]:
        return {"nonzero_weights": self._count(self.weights)}

    def _refine(self, feed: Feed, mean: Tensor, penalty: float) -> None:
        """Continues the fit on all rows. With `max_weights`, weights that are zero stay zero."""
        penalties, labels = torch.full_like(self.weights, penalty), feed.labels("train")
        if self.recipe.max_weights:
            penalties[self.weights == 0] = math.inf
        blocks = torch.arange(len(labels)).split(max(_VALUES // len(mean), 1))
        weights, self.bias = refine_sparse_head(
            lambda: (
                (feed.take("train", rows), labels[rows], feed.weights("train", rows))
                for rows in blocks
            ),
            len(labels),
            mean,
            (self.weights, self.bias),
            penalties,
            self.target,
        )
        self.weights = self._balanced(weights)

    def _fits(
        self, x: Tensor, labels: Tensor, shares: Tensor | None
    ) -> list[tuple[Tensor, Tensor, float]]:
        """Returns (weights, bias, penalty) of each fit within `max_weights`, sparsest first."""
        fits, limit = [], self.recipe.max_weights or math.inf

        def fits_within_limit(penalty: float) -> bool:
            penalties = torch.full_like(self.weights, penalty)
            weights, bias = fit_sparse_head(
                x, labels, penalties, signed=True, target=self.target, weights=shares
            )
            if within := self._count(weights := self._balanced(weights)) <= limit:
                fits.append((weights, bias, penalty))
            return within

        strong, fixed = _PENALTIES[0], self.recipe.sparsity
        for weak in _PENALTIES if fixed is None else [fixed]:
            if not fits_within_limit(weak):
                for _ in range(_BISECTIONS if fits else 2 * _BISECTIONS):
                    middle = math.sqrt(strong * max(weak, _PENALTIES[-1]))
                    strong, weak = (middle, weak) if fits_within_limit(middle) else (strong, middle)
                break
            strong = weak
        return fits if fixed is None else fits[-1:]

    def _balanced(self, weights: Tensor) -> Tensor:
        return self.target.centred(weights) if len(weights) == 2 else weights  # ±w/2

    def _count(self, weights: Tensor) -> int:
        """With two classes, ±w/2 is one weight."""
        is_one = len(weights) == 2 and weights[0].equal(-weights[1])
        return int((weights[1] if is_one else weights).count_nonzero())
