"""The interface of a model family: its evidence for each class, and the stages that train it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from conceptserve.bundle.manifest import ConceptSpec, InputSpec, TargetSpec, TaskName, TermOrder
from conceptserve_training.data.concepts import Vocabulary
from conceptserve_training.data.dataset import Grounding
from conceptserve_training.grounding import top_groundings
from conceptserve_training.inputs.feed import Batch, Feed, Step
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.networks.trunks import Trunk
from conceptserve_training.recipe import DescentRecipe, Recipe
from conceptserve_training.targets import classification
from conceptserve_training.targets.registry import target_for
from conceptserve_training.targets.target import Target

Weights = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The terms of logit = bias + Σ relevance × activation."""

    activations: Tensor  # N × concepts
    relevances: Tensor  # (N or 1) × classes × concepts; 1 when they are fixed
    bias: Tensor  # classes
    patch_similarities: Tensor | None = None  # N × concepts × h × w; activations are their maxima
    # N × concepts × 2: the first and last token of the passage behind each. None is behind a
    # concept whose last is before its first.
    token_spans: Tensor | None = None
    embedding: Tensor | None = None  # N × depth, where the concepts are centroids in that space
    exemplar_distances: Tensor | None = None  # N × concepts × exemplars, in `ground`'s order
    # The unfamiliar-input flag on images uses `novelty`, else `features`, else the activations.
    features: Tensor | None = None  # N × any: what the concepts are computed from
    novelty: Tensor | None = None  # N: the family's own distance from the training data

    @classmethod
    def from_head(
        cls,
        scores: Tensor,
        weights: Tensor,
        bias: Tensor,
        typical: Tensor,
        target: Target | None = None,
    ) -> "Evidence":
        """Rewrites a linear head so that a `typical` score adds nothing. No prediction changes.

        Without a `target`, the head is taken to be a softmax over classes.
        """
        centred = target.centred if target else classification.centred
        bias = bias + weights @ typical
        return cls(
            activations=scores - typical,
            relevances=centred(weights)[None],
            bias=centred(bias),
        )


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of training: a hook, then epochs of gradient descent. Provisional."""

    name: str
    hook: Callable[[Feed], str | None] | None = None  # may return a note for the user
    epochs: int = 0
    # Keyed by the name of a parameter, or of a module that contains it. All others are frozen.
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"classification": 1.0})
    batch_size: int = 64
    weight_decay: float = 0.0
    keep_best: bool = False  # end with the epoch that did best on the validation set
    tunes_encoder: bool = False  # whether it trains a part of `encode`, which is then not cached
    draw: Callable[[], Tensor] | None = None  # picks each batch's indices, instead of a shuffle
    # The validation score and loss, for a stage that trains only a part of the model.
    validate: Callable[[Feed], tuple[float, float]] | None = None


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a model is built for."""

    spec: InputSpec
    classes: tuple[str, ...]  # a name for each logit
    examples: int  # in the training split
    target: TargetSpec = field(default_factory=TargetSpec)
    vocabulary: Vocabulary | None = None  # for a family that needs concept labels
    concept_model: "Family | None" = None  # a trained model whose concepts to use


def descent_stage(
    name: str, recipe: DescentRecipe, epochs: int, rates: Weights, losses: Weights
) -> Stage:
    """A stage with the recipe's batch size and weight decay, which keeps its best epoch."""
    return Stage(
        name=name,
        epochs=epochs,
        learning_rates=rates,
        loss_weights=losses,
        batch_size=recipe.batch_size,
        weight_decay=recipe.weight_decay,
        keep_best=True,
    )


def predicted_terms(model: "Family", x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the predicted labels, and the terms of their logits, N × concepts."""
    evidence = model.evidence(x)
    labels = model.logits(evidence).argmax(1)
    relevances = evidence.relevances.expand(len(x), -1, -1)[torch.arange(len(x)), labels]
    return labels, relevances * evidence.activations


def unique_names(names: Iterable[str]) -> list[str]:
    """Puts a count after each name that has already occurred."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return unique


class Family(nn.Module, ABC):
    """A kind of concept-based model. A subclass implements `evidence` and `stages`.

    Only this class turns evidence into logits, so no family can predict by anything but its
    explanation.
    """

    name: ClassVar[str]
    input_kinds: ClassVar[tuple[str, ...]] = ("image", "table")
    tasks: ClassVar[tuple[TaskName, ...]] = get_args(TaskName)
    takes_weights: ClassVar[bool] = True  # for the training examples
    needs_concept_labels: ClassVar[bool] = False  # its recipe then has the field `concepts`
    takes_concept_model: ClassVar[bool] = False
    recipe_type: ClassVar[type[Recipe]] = Recipe
    term_order: ClassVar[TermOrder] = "contribution"
    always_shown: ClassVar[tuple[str, ...]] = ()  # groups of concepts
    takes_activations: ClassVar[bool] = True  # whether an intervention may set one
    has_probe: ClassVar[bool] = True  # whether a linear probe on `probe_features` says anything

    temperature: Tensor
    caches_features = False  # whether `encode` is costly enough to keep its results
    sums_tokens = False  # whether it only reads the sum of a text's token vectors
    patch_window = 1  # the side of a patch, in cells of the similarity map
    default_folds = 0  # of the cross-validation, unless the recipe sets them

    def __init__(self, task: Task, recipe: Recipe) -> None:
        super().__init__()
        self.task = task
        self.recipe = recipe
        self.target = target_for(task.target, task.classes)
        self.scaling = input_kind(task.spec).scaling()
        self.register_buffer("temperature", torch.ones(()))

    @property
    def device(self) -> torch.device:
        return self.temperature.device

    def load_pretrained(self) -> None:
        """Loads any weights that training starts from. Not called when a checkpoint is loaded."""

    def encode(self, raw: Tensor) -> Tensor:
        """From raw inputs to `evidence`'s `x`. Only a stage that `tunes_encoder` trains it."""
        x: Tensor = self.scaling(raw)
        return x

    def encode_steps(self) -> tuple[Step, Step]:
        """`encode` as a step whose results are kept on disk, and the rest. Provisional."""
        return self.encode, nn.Identity()

    @abstractmethod
    def evidence(self, x: Tensor) -> Evidence:
        """In evaluation mode, each example's evidence must not depend on the others'."""

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """The steps of training, in order. Provisional."""

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Scalar losses by name, which each stage's `loss_weights` combine. Provisional."""
        return {"classification": self.label_loss(self(batch.x), batch)}

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.target.loss(logits, batch.labels, batch.weights)

    def validation(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[float, float]:
        """The target's score, and the weighted loss."""
        return self.target.validate(logits, labels)[0], float(
            self.target.loss(logits, labels, weights)
        )

    def out_of_fold(self) -> Tensor | None:
        """If it learned from the validation split too: held-out logits for that and training's.

        The training split's come first. Provisional.
        """
        return None

    def training_state(self) -> dict[str, Tensor]:
        """Whatever resuming an interrupted run needs besides `state_dict`. Provisional."""
        return {}

    def restore_training_state(self, state: dict[str, Tensor]) -> None:
        """Restores a `training_state`. Not called if that was empty. Provisional."""

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        return [ConceptSpec(name=f"concept {index}") for index in range(count)]

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """For each concept, the training examples that activate it most."""
        rows = feed.sample("train")
        activations = feed.collect("train", lambda x: self.evidence(x).activations, indices=rows)
        return [
            [replace(one, example=int(rows[one.example])) for one in found]
            for found in top_groundings(activations, rank=activations)
        ]

    def reanchor(self, feed: Feed) -> None:
        """Recomputes any weights that copy training features, after the precision has changed."""

    def probe_features(self, x: Tensor) -> Tensor:
        """What the concepts are computed from, N × features, for the linear probe."""
        return x.flatten(1)

    def diagnose(self, feed: Feed) -> dict[str, float]:
        """The family's own metrics, for the manifest."""
        return {}

    def new_trunk(self) -> Trunk:
        """An untrained network like the one beneath the concepts, to build a black box on."""
        return input_kind(self.task.spec).trunk(self.recipe)

    def attachments(self) -> dict[str, dict[str, np.ndarray]]:
        """Arrays for the bundle, by file name, that commands other than the server need."""
        return {}

    def calibrated(self, evidence: Evidence) -> Evidence:
        """Folds the temperature and a numeric label's scale into the terms, which still add up."""
        spec = self.target.spec
        divisor = self.temperature / spec.scale
        bias = evidence.bias / divisor
        return replace(
            evidence,
            relevances=evidence.relevances / divisor,
            bias=bias + spec.mean if spec.mean else bias,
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


class TableFamily(Family):
    """A family that compares a row's own values with thresholds. It needs no gradients."""

    input_kinds = ("table",)
    takes_activations = False

    def encode(self, raw: Tensor) -> Tensor:
        return raw

    def probe_features(self, x: Tensor) -> Tensor:
        features: Tensor = self.scaling(x)
        return features

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.float32, device=self.device)


class TrunkFamily(Family):
    """A family whose concepts are computed from one vector of features."""

    def __init__(self, task: Task, recipe: Recipe, trunk: Trunk | None = None) -> None:
        super().__init__(task, recipe)
        self.trunk = self.new_trunk() if trunk is None else trunk
        self.caches_features = self.trunk.frozen_is_costly

    def load_pretrained(self) -> None:
        self.trunk.load_pretrained()

    def encode(self, raw: Tensor) -> Tensor:
        return self.trunk.frozen(raw)

    def probe_features(self, x: Tensor) -> Tensor:
        features: Tensor = self.trunk(x)
        return features

    def descent(
        self, name: str, recipe: DescentRecipe, parts: Sequence[str], **losses: float
    ) -> Stage:
        """A stage that trains the trunk and these `parts`, and keeps the best epoch."""
        rates = {f"trunk.{part}": r for part, r in self.trunk.rates(recipe.learning_rate).items()}
        rates |= dict.fromkeys(parts, recipe.learning_rate)
        epochs = recipe.epochs_for(self.task.examples, self.trunk.default_steps)
        if tunes := self.trunk.tunes_encoder:
            epochs = recipe.epochs or self.trunk.tuning_epochs(
                self.task.examples, recipe.batch_size
            )
        return replace(descent_stage(name, recipe, epochs, rates, losses), tunes_encoder=tunes)
