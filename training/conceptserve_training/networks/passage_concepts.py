"""Predicting named concepts from the phrases of a text, so that each has a passage behind it."""

import math

import torch
from torch import Tensor

from conceptserve.tables.cells import canonical
from conceptserve_training.data.concepts import Vocabulary
from conceptserve_training.networks.concept_layer import ConceptLayer
from conceptserve_training.networks.phrases import best_phrases
from conceptserve_training.networks.text_encoder import TextTrunk
from conceptserve_training.networks.trunks import Trunk

# These values say that a text has nothing on the concept, so no passage can show them.
_ABSENT = frozenset({"absent", "none", "not mentioned", "not stated", "unmentioned"})


class PassageConceptLayer(ConceptLayer):
    """A value's logit is that of the phrase which shows it best. An absent value's is a constant.

    All the values of a concept get one passage: that of its likeliest value.
    """

    is_shown: Tensor  # concepts × values: 0 for an absent value

    def __init__(self, trunk: TextTrunk, vocabulary: Vocabulary) -> None:
        super().__init__(trunk.phrase_width, vocabulary)
        is_shown = torch.ones_like(self.padding)
        for row, concept in zip(is_shown, vocabulary.concepts, strict=True):
            for index, value in enumerate(concept.values or ["absent"]):
                row[index] = canonical(value.replace("_", " ")) not in _ABSENT
        self.register_buffer("is_shown", is_shown, persistent=False)
        self._context_width = trunk.width
        self._scale = math.sqrt(trunk.phrase_width)  # so that the features have about unit variance

    def find(self, trunk: Trunk, x: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(trunk, TextTrunk)
        logits, spans = self._best(trunk.phrases(x) @ self.linear.weight.T, x)
        # A sum picks the likeliest value's span, which is (1, 0) if that value has none.
        is_likeliest = self.one_hot(logits.argmax(2)) * self.is_shown
        spans = (spans.unflatten(1, self.padding.shape).float() * is_likeliest[..., None]).sum(2)
        spans = spans + (1 - is_likeliest.sum(2, keepdim=True)) * spans.new_tensor([1, 0])
        return logits, spans.index_select(1, self.slots // self.values).long()

    def words_loss(self, trunk: Trunk, x: Tensor, labels: Tensor) -> Tensor:
        """Of the phrases' words without their context, so that the right words are shown."""
        assert isinstance(trunk, TextTrunk)
        words = slice(self._context_width, None)
        scores = trunk.phrases(x)[..., words] @ self.linear.weight[:, words].T
        return self.loss(self._best(scores, x)[0], labels)

    def _best(self, scores: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        best, spans = best_phrases(scores := scores * self._scale, x)
        if self.training:  # every phrase gets some gradient, or a wrong best one could stay best
            soft = scores.masked_fill(x[..., -1:] == 0, -1e4).logsumexp(1)
            best = best.detach() + soft - soft.detach()
        logits = best * self.is_shown.flatten() + self.linear.bias
        return logits.unflatten(1, self.padding.shape) + self.padding, spans
