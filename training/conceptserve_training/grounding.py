"""Choosing the examples that show what each concept means."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from conceptserve_training.data.dataset import Grounding
from conceptserve_training.inputs.feed import Feed

if TYPE_CHECKING:
    from conceptserve_training.family import Family

EXEMPLARS_PER_CONCEPT = 3


def top_groundings(activations: Tensor, rank: Tensor) -> list[list[Grounding]]:
    """Picks each concept's examples of highest `rank`, except −∞. Both are examples × concepts."""
    top = rank.topk(min(EXEMPLARS_PER_CONCEPT, len(rank)), dim=0).indices.T.tolist()
    return [
        [
            Grounding(example=i, activation=float(activations[i, concept]))
            for i in examples
            if rank[i, concept] > -torch.inf
        ]
        for concept, examples in enumerate(top)
    ]


def first_groundings(model: "Family", feed: Feed) -> list[list[Grounding]]:
    """For concepts that are 0 or 1: the first training examples that have each."""
    has = feed.collect("train", lambda x: model.evidence(x).activations.bool())
    position = torch.arange(len(has), device=has.device)[:, None]
    return top_groundings(has, rank=torch.where(has, -position, -torch.inf))


@torch.no_grad()
def with_synthetic(
    model: "Family", groundings: list[list[Grounding]], decoded: Tensor
) -> list[list[Grounding]]:
    """Appends one of a decoder's images, with pixels in [0, 1], to each concept's groundings."""
    images = (255 * decoded).round().byte().permute(0, 2, 3, 1)
    activations = model.evidence(model.encode(images)).activations.diagonal().tolist()
    return [
        [*real, Grounding(synthetic=image.cpu().numpy(), activation=activation)]
        for real, image, activation in zip(groundings, images, activations, strict=True)
    ]


def with_spans(
    model: "Family", feed: Feed, groundings: list[list[Grounding]]
) -> list[list[Grounding]]:
    """Adds the tokens of each text at which the model finds the concept."""
    concepts: dict[int | None, list[int]] = {}  # by example
    for concept, own in enumerate(groundings):
        for grounding in own:
            concepts.setdefault(grounding.example, []).append(concept)
    found: dict[tuple[int | None, int], Any] = {}
    for example, own_concepts in concepts.items():
        spans = model.evidence(feed.take("train", torch.tensor([example]))).token_spans
        assert spans is not None
        found |= {(example, concept): tuple(spans[0, concept].tolist()) for concept in own_concepts}
    return [
        [replace(one, tokens=found[one.example, concept]) for one in own]
        for concept, own in enumerate(groundings)
    ]
