"""Prototypical part network (Chen et al., 2019): "this looks like that".

A concept is the best match between any patch of the image and one prototype, and each prototype is
an exact copy of a training patch.

    loss = cross-entropy + 0.8 · cluster − 0.08 · separation

`similarity="paper"` takes log((d² + 1) / (d² + 1e-4)) and a signed head. The default takes the
cosine and a non-negative head.

Departures from the paper, in both modes:
- The add-on is one linear layer, the head has a bias, and no image is the source of two prototypes.
- On a pretrained backbone, discriminant analysis initialises the add-on and k-means the prototypes.
- On a fine grid, a patch is a mean over a window of cells. With `parts` the mean favours the
  object, the middle cell says which part of it this is, and only sharply peaked prototypes stay.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conceptserve.bundle.manifest import TextSpec
from conceptserve_training.families.protopnet.defects import DefectProtoPNet
from conceptserve_training.families.protopnet.network import PrototypeNetwork
from conceptserve_training.families.protopnet.passages import TextProtoPNet
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe
from conceptserve_training.family import Evidence, Stage, Task
from conceptserve_training.fitting.discriminant import discriminant_map
from conceptserve_training.inputs.feed import Batch, Feed
from conceptserve_training.networks.patch_pooling import (
    PartFeatures,
    foreground_mean,
    sharpness,
    window_mean,
)
from conceptserve_training.networks.small_cnn import SmallCnn

_NEIGHBOURS = 6  # a prototype is pruned unless half of its nearest images are of its own class
_INITIAL_IMAGES = 2000  # enough to estimate a covariance
_PART_WINDOW = 0.3  # of the grid's side
_CANDIDATES, _KEPT = 3, 0.5  # with parts, as multiples of `prototypes_per_class`


class ProtoPNet(PrototypeNetwork):
    input_kinds = ("image", "text")

    centre: Tensor  # width

    def __new__(cls, task: Task | None = None, recipe: ProtoPNetRecipe | None = None) -> Any:
        """Text, or a recipe with a normal class, gives the network for that instead."""
        if task and recipe and isinstance(task.spec, TextSpec):
            return TextProtoPNet(task, recipe)
        if task and recipe and recipe.normal is not None:
            return DefectProtoPNet(task, recipe)
        return super().__new__(cls)

    def __init__(self, task: Task, recipe: ProtoPNetRecipe) -> None:
        super().__init__(task, recipe)
        width, side = self.backbone.width, min(self.backbone.grid)
        # One cell of a fine grid is too noisy to copy, and too small to recognise.
        self.pools = self.backbone.pretrained and side >= 12
        # The small CNN's cells each see their neighbours already.
        self.patch_window = 3 if self.pools or not self.backbone.pretrained else 1
        each, depth = recipe.prototypes_per_class, min(recipe.depth, width)
        self.add_on = nn.Linear(width, depth)
        self.register_buffer("centre", torch.zeros(width))
        self.parts: PartFeatures | None = None
        if recipe.parts and self.pools and self.cosine:
            self.parts, self.patch_window = PartFeatures(width), int(_PART_WINDOW * side) | 1
            each, depth = _CANDIDATES * each, depth + self.parts.depth
        self._start(torch.arange(len(self.task.classes)).repeat_interleave(each), depth)

    def embed(self, patches: Tensor, summary: Tensor) -> Tensor:
        return self._squashed(
            self._pooled(self.add_on(patches - self.centre), patches, summary), patches
        )

    def _closeness(self, patches: Tensor, summary: Tensor) -> Tensor:
        z = self.embed(patches, summary)
        prototypes: Tensor = self.prototypes
        if self.cosine:
            return (z @ F.normalize(prototypes, dim=1).T).mT
        if not self.training:  # the log is so steep at 0 that float32's error would show
            z, prototypes = z.double(), prototypes.double()
        squared = (
            z.square().sum(2, keepdim=True) - 2 * z @ prototypes.T + prototypes.square().sum(1)
        )
        return -squared.float().clamp(min=0).mT

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        best = self.closeness(batch.x).max(2).values  # N × prototypes
        evidence = Evidence(
            activations=self._activation(best), relevances=self.head[None], bias=self.bias
        )
        own = self._owned_by(batch.labels)
        return {
            "classification": self.label_loss(self.logits(evidence), batch),
            "cluster": -best.masked_fill(~own, -math.inf).amax(1).mean(),
            "separation": -best.masked_fill(own, -math.inf).amax(1).mean(),
        }

    def stages(self) -> Sequence[Stage]:
        recipe, pretrained = self.recipe, self.backbone.pretrained
        rate = recipe.learning_rate

        def descent(name: str, epochs: int | None, steps: int, rates: dict[str, float]) -> Stage:
            usual = min(math.ceil(steps * recipe.batch_size / self.task.examples), 60)
            return Stage(
                name=name,
                epochs=usual if epochs is None else epochs,
                learning_rates=rates,
                loss_weights={
                    "classification": 1,
                    "cluster": recipe.cluster,
                    "separation": -recipe.separation,
                },
                batch_size=recipe.batch_size,
            )

        # Layers that start from pretrained weights or from a fit need only small steps.
        top = {"add_on": rate / 10 if pretrained else rate, "prototypes": 3 * rate}
        body = {
            f"backbone.{part}": recipe.backbone_rate if pretrained else rate
            for part in self.backbone.trainable
        }
        # Descent would blur the parts, since the losses reward any patch of the right class.
        warm_steps = 130 if pretrained and not self.parts else 0
        joint_steps = 0 if not body else 60 if pretrained else 12_000
        return [
            Stage(name="initialise", hook=self.initialise),
            descent("warm", recipe.warm_epochs, warm_steps, top),
            descent("joint", recipe.joint_epochs, joint_steps, top | body),
            Stage(name="push", hook=self.push),
            Stage(name="prune", hook=self.prune if recipe.prune else None),
            Stage(name="head", hook=self.fit_head),
        ]

    @torch.no_grad()
    def initialise(self, feed: Feed) -> str | None:
        """Fits the add-on to the patches that lie on the object, and clusters them by class."""
        labels, marked = feed.labels("train"), self._marked(feed)
        chosen = self._balanced_sample(feed, _INITIAL_IMAGES)
        if isinstance(self.backbone, SmallCnn):  # it is untrained, so there is nothing to fit to
            found = self.backbone.find_background(feed.take("train", chosen), labels[chosen])
            return "ignoring the plain background" if found else None
        salient = [
            # A mask doesn't fit an augmented view.
            self._salient(feed.take("train", part, view), marked[part] & (view == 0))
            for view in range(feed.views)
            for part in chosen.split(16)
        ]
        patches, cells = map(torch.cat, zip(*salient, strict=True))
        labels = labels[chosen].repeat(feed.views)

        self.centre, projection = discriminant_map(
            patches, labels, self.add_on.out_features, class_gain=3 if self.parts else 2
        )
        z = (patches - self.centre) @ projection.T
        gain = 1 if self.cosine else 0.5 / z.std()  # within the sigmoid's linear range
        self.add_on.weight.copy_(gain * projection)
        self.add_on.bias.zero_()
        if self.parts:
            self.parts.fit(cells)
        z = self._squashed(gain * z, cells)
        for label in range(len(self.task.classes)):
            self._start_at_clusters(label, z[labels == label].flatten(0, 1))
        return None

    @torch.no_grad()
    def prune(self, feed: Feed) -> str:
        """Drops prototypes whose nearest images are of other classes, but never a class's last."""
        best, labels = self._best_matches(feed)[0], feed.labels("train")
        nearest = best.topk(min(_NEIGHBOURS, len(best)), dim=0).indices
        own_class = (labels[nearest] == self.owners).sum(0)
        keep = 2 * own_class >= labels.bincount()[self.owners].clamp(max=_NEIGHBOURS)
        keep[(self._owned_by(self.owners.unique()) * own_class.add(1)).argmax(1)] = True
        self._keep(keep)
        if self.parts:
            self._keep_sharpest(feed)
        return f"{len(keep) - len(self.owners)} prototypes dropped"

    def _keep_sharpest(self, feed: Feed) -> None:
        """A prototype that matches much of an object about equally well shows no one part of it."""
        peaks = feed.collect("train", lambda x: sharpness(self.closeness(x), self.backbone.grid))
        typical = peaks.where(self._owned_by(feed.labels("train")), torch.nan).nanmedian(0).values
        typical += 2 * self._marked(feed)[self.sources.unbind(1)]  # those inside a mask come first
        sharper = (self._owned_by(self.owners) & (typical > typical[:, None])).sum(1)
        self._keep(sharper < _KEPT * self.recipe.prototypes_per_class)

    @torch.no_grad()
    def fit_head(self, feed: Feed) -> str:
        """Fits the head, with as strong an off-class penalty as validation accuracy allows."""
        train, labels = self._training_activations(feed)
        val = feed.collect("val", lambda x: self.evidence(x).activations)
        off_class = ~self._owned_by(labels.new_tensor(range(len(self.task.classes))))
        strengths = (1e-2, 1e-3, 1e-4) if self.recipe.sparsity is None else (self.recipe.sparsity,)
        heads = [
            self._fitted_head(feed, train, labels, s * off_class, not self.cosine)
            for s in strengths
        ]
        scores = [self.target.validate(F.linear(val, *h), feed.labels("val"))[0] for h in heads]
        self.head, self.bias = heads[scores.index(max(scores))]  # a tie goes to the sparsest
        if self.head.any():
            self._keep(self.head.ne(0).any(0))
        return f"{self._terms_per_class():.1f} terms a class"

    def _activation(self, closeness: Tensor) -> Tensor:
        return closeness if self.cosine else ((1 - closeness) / (1e-4 - closeness)).log()

    def _pooled(self, values: Tensor, cells: Tensor, summary: Tensor) -> Tensor:
        grid, window = self.backbone.grid, self.patch_window
        if self.parts:
            return foreground_mean(values, cells, summary, grid, window)
        return window_mean(values, grid, window) if self.pools else values

    def _squashed(self, z: Tensor, cells: Tensor) -> Tensor:
        """The add-on's output, scaled for the similarity and joined to any part features."""
        if not self.cosine:
            return z.sigmoid()
        if self.parts:
            z = torch.cat([F.normalize(z, dim=2), self.parts(cells)], dim=2)
        return F.normalize(z, dim=2)

    def _salient(self, x: Tensor, marked: Tensor) -> tuple[Tensor, Tensor]:
        """The tenth of each image's patches that are most like the image as a whole.

        Any inside a mask come first. Their middle cells are returned too.
        """
        cells, summary = self.backbone.patches_and_summary(x)
        patches = self._pooled(cells, cells, summary)
        likeness = (cells if self.parts else patches) @ summary[:, :, None]
        likeness += (likeness.max() - likeness.min()) * marked[..., None]
        top = likeness.topk(math.ceil(patches.shape[1] / 10), dim=1).indices
        return patches.take_along_dim(top, dim=1), cells.take_along_dim(top, dim=1)
