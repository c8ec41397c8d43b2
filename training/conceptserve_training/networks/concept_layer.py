"""Predicting named concepts from features."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve_training.data.concepts import MISSING, Vocabulary
from conceptserve_training.networks.trunks import TrunkRecipe
from conceptserve_training.recipe import DescentRecipe

_PADDING_LOGIT = -1e4  # for a value that a concept doesn't have


class ConceptRecipe(TrunkRecipe, DescentRecipe):
    concepts: tuple[str, ...] = ()
    concept_weight: float = Field(default=5.0, ge=0)
    balance: float = Field(default=0.5, ge=0, le=1)
    batch_size: int = Field(default=32, ge=1)


class ConceptLayer(nn.Module):
    """A softmax over each concept's values, padded to N × concepts × the most values of any.

    A *score* is the probability of one value. A yes-or-no concept has one score, for yes.
    """

    padding: Tensor  # concepts × values
    weights: Tensor  # concepts × values: in the loss
    slots: Tensor  # scores: each one's place in concepts × values

    def __init__(self, width: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        counts = torch.tensor([len(concept.values) or 2 for concept in vocabulary.concepts])
        self.values = int(counts.max())
        self.linear = nn.Linear(width, len(counts) * self.values)
        nn.init.zeros_(self.linear.weight)
        specs: list[ConceptSpec] = []
        slots = []
        for index, concept in enumerate(vocabulary.concepts):
            name = concept.name
            named = [
                ConceptSpec(name=f"{name}={value}", group=name, category=value)
                for value in concept.values
            ]
            specs += named or [ConceptSpec(name=name, model_labelled=vocabulary.model_labelled)]
            slots += [index * self.values + value for value in range(len(named)) or [1]]
        self._specs = dict(zip(slots, specs, strict=True))
        is_padding = torch.arange(self.values) >= counts[:, None]
        self.register_buffer("padding", _PADDING_LOGIT * is_padding)
        self.register_buffer("weights", torch.ones_like(self.padding))
        self.register_buffer("slots", torch.tensor(slots))

    @property
    def specs(self) -> list[ConceptSpec]:
        """One for each score. Training may drop some of the `slots`."""
        return [self._specs[slot] for slot in self.slots.tolist()]

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(features).unflatten(1, self.padding.shape)
        return logits + self.padding

    def scores(self, distributions: Tensor) -> Tensor:
        return distributions.flatten(1).index_select(1, self.slots)

    def one_hot(self, labels: Tensor) -> Tensor:
        """N × concepts × values. A missing label matches none, and a soft one is shared out."""
        if labels.is_floating_point():
            return torch.stack([1 - labels, labels], 2)
        return (labels[:, :, None] == torch.arange(self.values, device=labels.device)).float()

    def truth(self, labels: Tensor) -> Tensor:
        """N × scores: 1, 0, or NaN where the label is missing."""
        return self.scores(self.one_hot(labels).where(labels[:, :, None] != MISSING, torch.nan))

    def weigh_rare_values(self, labels: Tensor, balance: float) -> None:
        """Weights each value by frequency ** −balance. Each concept's mean weight stays 1."""
        counts = self.one_hot(labels).sum(0)
        weights = counts.clamp(min=1) ** -balance
        self.weights = weights * (counts.sum(1) / (weights * counts).sum(1))[:, None]

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of the labels that aren't missing."""
        targets = self.one_hot(labels)
        total = (F.log_softmax(logits, 2) * targets * self.weights).sum()
        return -total / targets.sum().clamp(min=1)
