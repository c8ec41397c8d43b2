"""What every model family is: evidence for each class, and stages that train it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec, ImageSpec, InputSpec, TableSpec
from conceptserve_training.data.feed import Feed
from conceptserve_training.networks.scaling import PixelScaling, TableScaling
from conceptserve_training.recipe import Recipe

SMALL_IMAGE = 64  # the longest side that a network from scratch is given by default
EXEMPLARS_PER_CONCEPT = 3


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The terms of logit = bias + Σ relevance × activation."""

    activations: Tensor  # N × concepts
    relevances: Tensor  # (N or 1) × classes × concepts; 1 when they are fixed
    bias: Tensor  # classes
    patch_similarities: Tensor | None = None  # N × concepts × h × w; activations are their maxima


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of training: a hook, then epochs of gradient descent. Provisional."""

    name: str
    hook: Callable[[Feed], str | None] | None = None  # may return a note for the user
    epochs: int = 0
    # By the name of a parameter, or of a module above it. All other parameters are frozen.
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"classification": 1.0})
    batch_size: int = 64
    weight_decay: float = 0.0
    keep_best: bool = False  # end with the epoch that did best on the validation set


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a model is built for."""

    spec: InputSpec
    classes: tuple[str, ...]
    examples: int  # in the training split


@dataclass(frozen=True, kw_only=True)
class Grounding:
    """An input that shows a concept: a training example's index, or a synthetic raw input."""

    example: int | None = None
    synthetic: Tensor | None = None
    activation: float
    patch: int | None = None  # an index into h × w


class Family(nn.Module, ABC):
    """A kind of concept-based model. A subclass implements `evidence` and `stages`.

    Only this class turns evidence into logits, so no family can predict by anything but its
    explanation.
    """

    name: ClassVar[str]
    input_kinds: ClassVar[tuple[str, ...]] = ("image", "table")
    recipe_type: ClassVar[type[Recipe]] = Recipe

    temperature: Tensor
    caches_features = False  # whether `encode` is costly enough to keep its results
    patch_window = 1  # the side of a patch, in cells of the similarity map

    def __init__(self, task: Task, recipe: Recipe) -> None:
        super().__init__()
        self.task = task
        self.recipe = recipe
        self.scaling = (
            TableScaling(task.spec) if isinstance(task.spec, TableSpec) else PixelScaling()
        )
        self.register_buffer("temperature", torch.ones(()))

    @classmethod
    def image_spec(cls, recipe: Recipe, typical: ImageSpec) -> ImageSpec:
        """The size at which to see images whose own size is about `typical`."""
        if recipe.image_size is None and max(typical.height, typical.width) <= SMALL_IMAGE:
            return typical
        side = recipe.image_size or SMALL_IMAGE
        return ImageSpec(height=side, width=side, channels=typical.channels)

    def load_pretrained(self) -> None:
        """Fetches any weights that training starts from. Not called on a checkpoint."""

    def encode(self, raw: Tensor) -> Tensor:
        """The part of the model that never trains, from the graph's input to `evidence`'s."""
        x: Tensor = self.scaling(raw)
        return x

    @abstractmethod
    def evidence(self, x: Tensor) -> Evidence:
        """In evaluation mode, each example's evidence must not depend on the others'."""

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """The steps of training, in order. Provisional."""

    def losses(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Scalars by name, which each stage weights. Provisional."""
        return {"classification": F.cross_entropy(self.logits(self.evidence(x)), labels)}

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        return [ConceptSpec(name=f"concept {index}") for index in range(count)]

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """For each concept, the training examples that activate it most."""
        activations = feed.collect("train", lambda x: self.evidence(x).activations)
        top = activations.topk(min(EXEMPLARS_PER_CONCEPT, len(activations)), dim=0)
        return [
            [Grounding(example=i, activation=a) for a, i in zip(values, indices, strict=True)]
            for values, indices in zip(top.values.T.tolist(), top.indices.T.tolist(), strict=True)
        ]

    def probe_features(self, x: Tensor) -> Tensor:
        """What the concepts are computed from, N × features, for the linear probe."""
        return x.flatten(1)

    def diagnose(self, feed: Feed) -> dict[str, float]:
        """Figures of the family's own, for the manifest's metrics."""
        return {}

    def calibrated(self, evidence: Evidence) -> Evidence:
        """Folds the temperature into the terms, so that they add up to the calibrated logit."""
        return replace(
            evidence,
            relevances=evidence.relevances / self.temperature,
            bias=evidence.bias / self.temperature,
        )

    @staticmethod
    def logits(evidence: Evidence) -> Tensor:
        activations, relevances = evidence.activations, evidence.relevances
        # A symbolic batch size isn't an int, and comparing it would fix it in the exported graph.
        if isinstance(relevances.shape[0], int) and relevances.shape[0] == 1:
            return activations @ relevances[0].T + evidence.bias
        return (relevances * activations[:, None]).sum(-1) + evidence.bias

    def forward(self, x: Tensor) -> Tensor:
        """Logits before calibration."""
        return self.logits(self.evidence(x))
