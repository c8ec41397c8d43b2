"""Prototypical network (Snell, Swersky and Zemel, 2017): p = softmax(−‖e(x) − centroid‖²).

A class's centroid is the mean embedding of its examples, so a new class needs no training.
revise/enrolment.py adds one, and must rebuild this head in ONNX to do so.

Departures from the paper:
- In an episode, every example in turn is a query, with the rest of its class as the support.
- The small network ends in a linear layer.
- On a pretrained backbone, only one gain per feature is learned. A full projection would discard
  features that the training classes don't need, but later classes might.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from conceptserve.bundle.manifest import CENTROIDS_FILE, ConceptSpec
from conceptserve.errors import InvalidInputError
from conceptserve_training.data.dataset import Grounding
from conceptserve_training.family import Evidence, Stage, Task, TrunkFamily
from conceptserve_training.fitting.centroids import SHOWN_SUPPORT, Centroids, pick_support
from conceptserve_training.inputs.feed import Batch, Feed
from conceptserve_training.networks.distances import squared_distances
from conceptserve_training.networks.trunks import TrunkRecipe
from conceptserve_training.targets import classification


class ProtoNetRecipe(TrunkRecipe):
    ways: int = Field(default=60, ge=2)
    shots: int = Field(default=5, ge=1)
    episodes: int | None = Field(default=None, ge=0)
    turned_classes: bool = False
    depth: int = Field(default=128, ge=2)
    learning_rate: float = Field(default=3e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)


class ProtoNet(TrunkFamily):
    name = "protonet"
    input_kinds = ("image", "text")
    tasks = ("classification",)  # each centroid is a class
    takes_weights = False
    sums_tokens = True
    recipe_type = ProtoNetRecipe
    recipe: ProtoNetRecipe

    centre: Tensor  # depth: the training mean, which is subtracted from embeddings
    spread: Tensor  # the training mean of an embedding's squared length
    centroids: Tensor  # classes × depth
    shown: Tensor  # classes × SHOWN_SUPPORT: training examples; a small class repeats its first
    support: Tensor  # classes × SHOWN_SUPPORT × depth: their embeddings

    def __init__(self, task: Task, recipe: ProtoNetRecipe) -> None:
        super().__init__(task, recipe)
        if recipe.turned_classes and (self.trunk.pretrained or len(set(task.spec.shape[:2])) > 1):
            raise InvalidInputError(
                "turned_classes: expected square images and the small-cnn backbone"
            )
        classes, width = len(task.classes), self.trunk.width
        depth = width if self.trunk.pretrained else recipe.depth
        self.projection = Gain(width) if self.trunk.pretrained else nn.Linear(width, depth)
        self._ways = min(recipe.ways, classes)
        self._members: list[Tensor] = []
        self.register_buffer("centre", torch.zeros(depth))
        self.register_buffer("spread", torch.zeros(()))
        self.register_buffer("centroids", torch.zeros(classes, depth))
        self.register_buffer("shown", torch.zeros(classes, SHOWN_SUPPORT, dtype=torch.long))
        self.register_buffer("support", torch.zeros(classes, SHOWN_SUPPORT, depth))

    def probe_features(self, x: Tensor) -> Tensor:
        embedding: Tensor = self.projection(self.trunk(x)) - self.centre
        return embedding

    def evidence(self, x: Tensor) -> Evidence:
        embedding, lengths = self.probe_features(x), self.centroids.square().sum(1)
        # The training mean of d² is spread + length, so the logit comes to spread − d².
        distances = squared_distances(embedding, self.centroids)
        to_support = squared_distances(embedding, self.support.flatten(0, 1))
        return Evidence(
            activations=self.spread + lengths - distances,
            relevances=torch.eye(len(lengths), device=lengths.device)[None],
            bias=-lengths,
            embedding=embedding,
            exemplar_distances=to_support.unflatten(1, self.shown.shape),
            novelty=distances.amin(1),  # stays valid when a class is enrolled
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        x = batch.x  # (shots + 1) × ways, flattened
        if self.recipe.turned_classes:  # the classes' order is random, and so are their rotations
            groups = torch.arange(self._ways, device=x.device).tensor_split(8)
            by_way = torch.cat([torch.full_like(group, i) for i, group in enumerate(groups)])
            x, turns = x.clone(), batch.share.own(by_way.repeat(self.recipe.shots + 1))
            for turn in range(1, 8):
                group = x[turns == turn]
                x[turns == turn] = (group.flip(-1) if turn >= 4 else group).rot90(turn, (-2, -1))
        embeddings = batch.share.whole(self.probe_features(x)).unflatten(0, (-1, self._ways))
        others = (embeddings.sum(0) - embeddings) / self.recipe.shots
        logits = -squared_distances(embeddings, others).flatten(0, 1)
        ways = torch.arange(self._ways, device=x.device).repeat(len(embeddings))
        return {"classification": classification.loss(logits, ways)}

    def stages(self) -> Sequence[Stage]:
        recipe, rate = self.recipe, self.recipe.learning_rate
        size = self._ways * (recipe.shots + 1)
        usual = 200 if self.trunk.pretrained else min(self.task.examples, 240_000 // size)
        episodes = usual if recipe.episodes is None else recipe.episodes
        rates = {f"trunk.{part}": r for part, r in self.trunk.rates(rate).items()}
        episodic = Stage(
            name="episodes",
            hook=self.find_members,
            epochs=math.ceil(episodes / math.ceil(self.task.examples / size)),
            learning_rates=rates | {"projection": rate},
            batch_size=size,
            weight_decay=recipe.weight_decay,
            tunes_encoder=self.trunk.tunes_encoder,
            draw=self.draw_episode,
            validate=self._validate_few_shot,
        )
        return [episodic, Stage(name="centroids", hook=self.place_centroids)]

    def find_members(self, feed: Feed) -> None:
        labels = feed.labels("train").cpu()
        self._members = list(labels.argsort(stable=True).split(labels.bincount().tolist()))

    def training_state(self) -> dict[str, Tensor]:
        return {str(label): members for label, members in enumerate(self._members)}

    def restore_training_state(self, state: dict[str, Tensor]) -> None:
        self._members = [state[str(label)].cpu() for label in range(len(state))]

    def draw_episode(self) -> Tensor:
        """Draws one example of each class, then a second of each, and so on, repeating if needed.

        Neighbours in a batch get the same augmentation, so they must not be of the same class.
        """
        turns = torch.arange(self.recipe.shots + 1)
        ways = [self._members[i] for i in torch.randperm(len(self._members))[: self._ways].tolist()]
        drawn = [members[torch.randperm(len(members))[turns % len(members)]] for members in ways]
        return torch.stack(drawn, dim=1).flatten()

    def place_centroids(self, feed: Feed) -> None:
        embeddings = feed.collect("train", self.probe_features)
        self.centre += embeddings.mean(0)
        embeddings -= embeddings.mean(0)
        self.spread = embeddings.square().sum(1).mean()
        for label, members in enumerate(self._members):
            self.centroids[label] = embeddings[members].mean(0)
            chosen = members[pick_support(embeddings[members].cpu().numpy())]
            self.shown[label] = chosen.to(self.device)
        self.support = embeddings[self.shown]

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        centroids = self._centroids()
        return [centroids.describe(label, name) for label, name in enumerate(self.task.classes)]

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        activations = self._centroids().support_activations().tolist()
        return [
            [
                Grounding(example=i, activation=a)
                for i, a in dict(zip(*pair, strict=True)).items()  # without the repeats
            ]
            for pair in zip(self.shown.tolist(), activations, strict=True)
        ]

    def attachments(self) -> dict[str, dict[str, np.ndarray]]:
        return {CENTROIDS_FILE: self._centroids()._asdict()}

    def _centroids(self) -> Centroids:
        arrays = (self.centroids, self.support, self.spread, self.temperature)
        return Centroids(*(array.cpu().numpy() for array in arrays))

    @torch.no_grad()
    def _validate_few_shot(self, feed: Feed) -> tuple[float, float]:
        """Uses centroids of `shots` examples, which is far cheaper than embedding the split."""
        turns = torch.arange(self.recipe.shots)
        few = torch.cat([members[turns % len(members)] for members in self._members])
        support = torch.cat([self.probe_features(feed.take("train", i)) for i in few.split(64)])
        centroids = support.unflatten(0, (-1, len(turns))).mean(1)
        logits = -squared_distances(feed.collect("val", self.probe_features), centroids)
        return self.target.validate(logits, feed.labels("val"))


class Gain(nn.Module):
    """A learned scale for each standardised feature. The initial squared length is about 10."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(width))
        self._start = math.sqrt(10 / width)

    def forward(self, features: Tensor) -> Tensor:
        return features * (self._start * self.log_gain.exp())
