"""Batches of what a family's `evidence` takes, with costly frozen features computed only once."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from conceptserve.bundle.manifest import ImageSpec
from conceptserve_training import progress
from conceptserve_training.data.augmentation import Augmenter
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.data.examples import Split
from conceptserve_training.data.feature_cache import FeatureCache
from conceptserve_training.data.splits import Dataset
from conceptserve_training.ranks import ALONE, Ranks, Share
from conceptserve_training.recipe import SMALL_IMAGE, Recipe

if TYPE_CHECKING:
    from conceptserve_training.family import Family

_VALUES_PER_BATCH = 2**21  # about 14 photos; keeps a backbone's activations small
_MAX_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Batch:
    x: Tensor  # as `evidence` takes it
    labels: Tensor
    concepts: Tensor  # N × named concepts: the index of each one's value, or MISSING
    share: Share  # of the whole batch, when several processes train


class Feed:
    """View 0 of an example is the example itself. The others are augmented."""

    def __init__(
        self,
        model: "Family",
        dataset: Dataset,
        recipe: Recipe,
        ranks: Ranks = ALONE,
        private: bool = False,
    ) -> None:
        """A `private` one's features neither come from other runs nor stay for them."""
        self._private = private
        self.dataset, self.ranks = dataset, ranks
        self._model, self._seed = model, recipe.seed
        self._device = model.device
        spec = dataset.spec
        self._augment = None
        if isinstance(spec, ImageSpec) and recipe.augmentation != "none":
            images = dataset.splits["train"].inputs
            sample = images[:: max(1, len(images) // 64)]
            self._augment = Augmenter(spec, recipe.augmentation, sample)
        self.views = 1 + recipe.cached_views if self._augment and model.caches_features else 1
        self._cache: dict[tuple[Split, int], DiskArray] = {}
        self._batch_size = int(np.clip(_VALUES_PER_BATCH // np.prod(spec.shape), 1, _MAX_BATCH))

    def labels(self, split: Split) -> Tensor:
        return torch.from_numpy(self.dataset.splits[split].labels).to(self._device)

    def concepts(self, split: Split) -> Tensor:
        return torch.from_numpy(self.dataset.splits[split].concepts).to(self._device)

    @property
    def held_out(self) -> list[Split]:
        """For reporting. No choice may depend on the test split."""
        return [split for split in self.dataset.splits if split != "train"]

    def take(self, split: Split, indices: Tensor, view: int = 0) -> Tensor:
        rows = indices.cpu().numpy()
        if self._model.caches_features:
            return torch.from_numpy(self._cached(split, view)[rows]).to(self._device)
        return self._encode(split, rows, augment=view > 0)

    @torch.no_grad()
    def collect(
        self,
        split: Split,
        function: Callable[[Tensor], Tensor],
        view: int = 0,
        indices: Tensor | None = None,
    ) -> Tensor:
        """`function` of the features of these examples, or of all, in order. Ranks share it."""
        if indices is None:
            indices = torch.arange(len(self.dataset.splits[split]))
        if self._model.caches_features:
            self._cached(split, view)  # now, since every rank takes part
        parts = indices.split(self._batch_size)
        results = self.ranks.each(lambda part: function(self.take(split, part, view)), parts)
        return torch.cat(list(results)).to(self._device)

    def sample(self, split: Split, most: int = 100_000) -> Tensor:
        """The indices of all examples, or of a seeded few, for what must fit in memory."""
        order = np.random.default_rng(self._seed).permutation(len(self.dataset.splits[split]))
        return torch.from_numpy(np.sort(order[:most]))

    def batch(self, indices: Tensor, share: Share | None = None) -> Batch:
        """These training examples, augmented."""
        if self._model.caches_features:
            parts = indices.tensor_split(self.views)
            x = torch.cat([self.take("train", part, view) for view, part in enumerate(parts)])
        else:
            x = self.take("train", indices, view=1)
        train, rows = self.dataset.splits["train"], indices.cpu().numpy()
        return Batch(
            x=x,
            labels=torch.from_numpy(train.labels[rows]).to(self._device),
            concepts=torch.from_numpy(train.concepts[rows]).to(self._device),
            share=share or ALONE.share(indices),
        )

    def steps(self, batch_size: int) -> int:
        return -(-len(self.dataset.splits["train"]) // batch_size)

    @torch.no_grad()
    def _encode(self, split: Split, rows: np.ndarray, augment: bool) -> Tensor:
        raw = torch.from_numpy(self.dataset.splits[split].inputs[rows]).to(self._device)
        return self._model.encode(self._augment(raw) if augment and self._augment else raw)

    def _cached(self, split: Split, view: int) -> DiskArray:
        if (split, view) not in self._cache:
            count = len(self.dataset.splits[split])
            parts = np.split(np.arange(count), range(self._batch_size, count, self._batch_size))
            batches = self.ranks.each(lambda rows: self._features(split, rows, view), parts)
            title = f"features: {split}" + (f", view {view}" if view else "")
            with progress.bar(title, count) as bar:
                for rows, batch in zip(parts, batches, strict=True):
                    if not rows[0]:
                        features = DiskArray((count, *batch.shape[1:]), "float32")
                    features[rows] = batch.cpu().numpy()
                    bar.advance(len(rows))
            self._cache[split, view] = features
        return self._cache[split, view]

    @torch.no_grad()
    def _features(self, split: Split, rows: np.ndarray, view: int) -> Tensor:
        images = torch.from_numpy(self.dataset.splits[split].inputs[rows])
        if view and self._augment:
            with torch.random.fork_rng(devices=[]):
                for image in images:  # seeded by its own pixels, so that every run gets this view
                    start = zlib.crc32(f"{self._seed} {view}".encode())
                    torch.default_generator.manual_seed(zlib.crc32(image.numpy().data, start))
                    image.copy_(self._augment(image[None])[0])
        if self._stored is None:
            return self._model.encode(images.to(self._device))
        return torch.from_numpy(self._stored.encode(images.to(self._device)))

    @cached_property
    def _stored(self) -> FeatureCache | None:
        """A small picture is computed sooner than it is read."""
        is_small = max(self.dataset.spec.shape) <= SMALL_IMAGE
        return None if is_small or self._private else FeatureCache(self._model)
