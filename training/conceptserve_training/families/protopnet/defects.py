"""A protopnet for images that are normal except for a small defect.

The normal class has no prototypes. Its evidence is that no defect's prototype matches.

    similarity = unusual(patch) × cosine(patch, prototype)

A patch is described by how it differs from normal ones, and only unusual patches can match.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve.bundle.manifest import ConceptSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import canonical_label
from conceptserve_training.families.protopnet.network import PrototypeNetwork
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe
from conceptserve_training.family import Stage, Task
from conceptserve_training.fitting.detectors import fit_detectors
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.networks.anomalies import NormalPatches

_CANDIDATES = 64  # an image's most unusual patches, from which the detectors learn
_DETECTOR_GAIN = 3.0  # of the directions that tell defects apart, over all the others
_MAX_IMAGES = 4000  # to learn the detectors from; their candidates must fit in memory


class DefectProtoPNet(PrototypeNetwork):
    detectors: Tensor  # kinds of defect × width
    thresholds: Tensor  # prototypes: the similarity at which each one's terms are zero

    def __init__(self, task: Task, recipe: ProtoPNetRecipe) -> None:
        self.normal_class = _normal_class(task, recipe.normal or "")
        super().__init__(task, recipe)
        self.patch_window = 3 if min(self.backbone.grid) >= 12 else 1
        width, each = self.backbone.width, self.recipe.prototypes_per_class
        self.normal = NormalPatches(width)
        self.register_buffer("detectors", torch.zeros(len(self._kinds), width))
        self._start(torch.tensor(self._kinds).repeat_interleave(each), len(self._kinds) + width)
        self.register_buffer("thresholds", torch.zeros(len(self.owners)))

    @property
    def _kinds(self) -> list[int]:
        return [label for label in range(len(self.task.classes)) if label != self.normal_class]

    def embed(self, patches: Tensor, summary: Tensor) -> Tensor:
        return self._described(self.normal(patches))

    def _described(self, differences: Tensor) -> Tensor:
        directions = F.normalize(differences, dim=-1)
        return F.normalize(torch.cat([directions @ self.detectors.T, directions], -1), dim=-1)

    def _closeness(self, patches: Tensor, summary: Tensor) -> Tensor:
        differences = self.normal(patches)
        cosines = self._described(differences) @ F.normalize(self.prototypes, dim=1).T
        return (cosines * self.normal.unusual(differences.norm(dim=2))[..., None]).mT

    def _activation(self, closeness: Tensor) -> Tensor:
        return closeness - self.thresholds[:, None]

    def stages(self) -> Sequence[Stage]:
        return [Stage(name="defects", hook=self.fit_all)]

    def fit_all(self, feed: Feed) -> str:
        """It is one stage, since the model predicts nothing sensible until the last step."""
        self.fit_normal_patches(feed)
        self.initialise(feed)
        self.push(feed)
        return self.fit_head(feed)

    @torch.no_grad()
    def fit_normal_patches(self, feed: Feed) -> None:
        self._marked(feed)  # so that a bad mask is reported before the features are computed
        rows = self._sample(feed)
        rows = rows[feed.labels("train").cpu()[rows] == self.normal_class]
        if not len(rows):
            raise InvalidInputError(
                f"normal: a fold has no training image of {quoted(self.recipe.normal)}; expected "
                "dozens. Add normal images"
            )
        self.normal.fit(self.backbone.patches(feed.take("train", part)) for part in rows.split(8))

    @torch.no_grad()
    def initialise(self, feed: Feed) -> None:
        """Finds the defect in each image, and starts the prototypes at each kind's clusters."""
        rows, marked = self._sample(feed), self._marked(feed)
        labels = feed.labels("train")[rows]
        differences = torch.cat(
            [self._candidates(feed.take("train", part), marked[part]) for part in rows.split(8)]
        )
        directions = F.normalize(differences, dim=2)
        self.normal.calibrate(differences[labels != self.normal_class, 0].norm(dim=1))
        order = labels.new_tensor([*self._kinds, self.normal_class]).argsort()
        weights = self._class_weights(feed)[labels]
        detectors = fit_detectors(directions, order[labels], weights, len(self._kinds))
        self.detectors = _DETECTOR_GAIN * F.normalize(detectors, dim=1)

        for label, detector in zip(self._kinds, self.detectors, strict=True):
            own = differences[labels == label]
            scores = (directions[labels == label] @ detector) * self.normal.size(own.norm(dim=2))
            best = own.take_along_dim(scores.argmax(1)[:, None, None], dim=1)[:, 0]
            self._start_at_clusters(label, self._described(best))

    @torch.no_grad()
    def fit_head(self, feed: Feed) -> str:
        """A prototype can only count for its own class, and against the normal one."""
        self.thresholds = self.head.new_zeros(len(self.owners))
        train, labels = self._training_activations(feed)
        own = self._owned_by(labels.new_tensor(range(len(self.task.classes))))
        signs = own.float()
        signs[self.normal_class] = -1
        penalties = torch.where(signs == 0, torch.inf, self.recipe.sparsity or 0)
        self.head, self.bias = self._fitted_head(feed, train, labels, penalties, signs)

        # Halfway between a normal image and the prototype's own class. No prediction changes.
        is_own = own[labels]
        present = (train * is_own).sum(0) / is_own.sum(0)
        self.thresholds = (present + train[labels == self.normal_class].mean(0)) / 2
        self.bias = self.target.centred(self.bias + self.head @ self.thresholds)
        if self.head.any():
            self._keep(self.head.ne(0).any(0))
        return f"{len(self.owners)} prototypes"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        return [
            concept.model_copy(update={"offset": threshold})
            for concept, threshold in zip(
                super().describe_concepts(count), self.thresholds.tolist(), strict=True
            )
        ]

    def _candidates(self, x: Tensor, marked: Tensor) -> Tensor:
        """The most unusual patches' differences, from inside the mask where there is one."""
        differences: Tensor = self.normal(self.backbone.patches(x))
        allowed = marked | ~marked.any(1, keepdim=True)
        distances = differences.norm(dim=2).masked_fill(~allowed, -1)
        top = distances.topk(min(_CANDIDATES, distances.shape[1]), dim=1)
        cells = top.indices.where(
            top.values >= 0, top.indices[:, :1]
        )  # a small mask's are repeated
        return differences.take_along_dim(cells[..., None], dim=1)

    def _keep(self, kept: Tensor) -> None:
        super()._keep(kept)
        self.thresholds = self.thresholds[kept]

    def _sample(self, feed: Feed) -> Tensor:
        return self._balanced_sample(feed, _MAX_IMAGES)


def _normal_class(task: Task, name: str) -> int:
    """With --positive, the class that stands for all the others may be the normal one."""
    wanted = canonical_label(name)
    for label, own in enumerate(task.classes):
        if canonical_label(own) == wanted:
            return label
    if wanted in map(canonical_label, task.target.rest):
        return 1 - task.classes.index(task.target.positive or "")
    classes = [task.target.positive or "", *task.target.rest] if task.target.rest else task.classes
    raise InvalidInputError(f"normal: got {quoted(name)}; expected one of {listed(classes, name)}")
