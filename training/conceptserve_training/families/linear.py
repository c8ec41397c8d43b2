"""L1-regularised logistic regression, whose unneeded weights are exactly zero."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve_training.data.feed import Feed
from conceptserve_training.family import Evidence, Family, Stage, Task
from conceptserve_training.fitting.sparse_head import fit_sparse_head
from conceptserve_training.networks.scaling import TableScaling
from conceptserve_training.recipe import Recipe

_PENALTIES = [0.5**power for power in range(15)]  # at 1, a standardised feature gets no weight
_BISECTIONS = 4


class LinearRecipe(Recipe):
    sparsity: float | None = Field(default=None, ge=0)
    max_weights: int | None = Field(default=None, ge=1)


class Linear(Family):
    name = "linear"
    input_kinds = ("table",)
    recipe_type = LinearRecipe
    recipe: LinearRecipe
    scaling: TableScaling

    weights: Tensor  # classes × features
    bias: Tensor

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
        fits = self._fits(feed.collect("train", self.probe_features), feed.labels("train"))
        x, labels = feed.collect("val", self.probe_features), feed.labels("val")
        losses = torch.stack(
            [F.cross_entropy(F.linear(x, *f), labels, reduction="none") for f in fits]
        )
        excess = losses - losses[losses.mean(1).argmin()]  # fits × examples
        close = excess.mean(1) <= excess.std(1, correction=0) / math.sqrt(len(labels))
        self.weights, self.bias = fits[int(close.int().argmax())]
        return f"{_count(self.weights)} non-zero weights"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        return self.scaling.features

    def diagnose(self, feed: Feed) -> dict[str, float]:
        return {"nonzero_weights": _count(self.weights)}

    def _fits(self, x: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Weights and biases within `max_weights`, from the strongest penalty to the weakest."""
        fits, limit = [], self.recipe.max_weights or math.inf

        def fits_within_limit(penalty: float) -> bool:
            penalties = torch.full_like(self.weights, penalty)
            weights, bias = fit_sparse_head(x, labels, penalties, signed=True)
            if len(weights) == 2:
                weights = weights - weights.mean(0)  # ±w/2
            if within := _count(weights) <= limit:
                fits.append((weights, bias))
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


def _count(weights: Tensor) -> int:
    """With two classes, ±w/2 is one weight."""
    return int(weights[-1].count_nonzero() if len(weights) == 2 else weights.count_nonzero())
