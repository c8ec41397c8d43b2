"""Batches of what a family's `evidence` takes. Costly frozen features are computed only once."""

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from conceptserve.runtime.lengths import length_groups
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Split
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.data.ragged_array import RaggedArray
from conceptserve_training.distributed import SINGLE_PROCESS, Ranks, Share
from conceptserve_training.inputs.feature_cache import FeatureCache
from conceptserve_training.inputs.read_ahead import ReadAhead
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.recipe import Recipe

Step = Callable[[Tensor], Tensor]

_VALUES_PER_BATCH = 2**21  # about 14 photos; keeps a backbone's activations small
_VALUES_PER_GPU_BATCH = 2**24  # about 110 photos, since a GPU is mostly idle with fewer
_MAX_BATCH = 256
_TOKENS_ON_CPU, _TOKENS_ON_GPU = (128, 2048), (4096, 32_768)  # a batch's padding, and its total
_LONG = 256  # tokens; a batch with a longer text is taken in pieces
_PIECE_ON_CPU, _PIECE_ON_GPU = 8192, 32_768  # tokens, with their padding
_LENGTH_NOISE = 0.15  # so that a text has other neighbours in each epoch


@dataclass(frozen=True, kw_only=True)
class Batch:
    x: Tensor  # as `evidence` takes it
    labels: Tensor
    concepts: Tensor  # N × named concepts: the index of each one's value, or MISSING
    share: Share  # of the whole batch, when several processes train
    weights: Tensor | None = None  # of the examples


class Encoder(Protocol):
    """What a feed needs from a Family."""

    caches_features: bool
    sums_tokens: bool

    @property
    def device(self) -> torch.device: ...
    def encode(self, raw: Tensor) -> Tensor: ...
    def encode_steps(self) -> tuple[Step, Step]: ...
    def parameters(self) -> Iterable[Tensor]: ...
    def buffers(self) -> Iterable[Tensor]: ...


class Feed:
    """A data set, as one model sees it.

    A *view* is a version of an example: view 0 is the original, and the others are augmented.
    """

    def __init__(
        self,
        model: Encoder,
        dataset: Dataset,
        recipe: Recipe,
        ranks: Ranks = SINGLE_PROCESS,
        disk_cache: bool = True,
    ) -> None:
        """With `disk_cache`, the features of large inputs are shared with other runs."""
        self.dataset, self.ranks = dataset, ranks
        self._model, self._seed, self._device = model, recipe.seed, model.device
        spec, kind = dataset.spec, input_kind(dataset.spec)
        self._uses_disk_cache = disk_cache and kind.is_large  # small ones are faster to recompute
        self._augment = kind.augmenter(recipe, dataset.splits["train"].inputs)
        self.views = 1 + recipe.cached_views if self._augment and model.caches_features else 1
        self._cache: dict[tuple[Split, int], DiskArray] = {}
        values = _VALUES_PER_BATCH if self._device.type == "cpu" else _VALUES_PER_GPU_BATCH
        self._batch_size = int(np.clip(values // np.prod(spec.shape), 1, _MAX_BATCH))
        self._reader = ReadAhead(self._device)
        self._caches = model.caches_features
        self._is_tuning = False

    @contextmanager
    def uncached(self) -> Iterator[None]:
        """While the encoder itself trains, its features are computed afresh and have gradients."""
        self._cache.clear()
        self._caches, self._is_tuning = False, True
        try:
            yield
        finally:
            self._caches, self._is_tuning = self._model.caches_features, False

    def labels(self, split: Split) -> Tensor:
        return torch.from_numpy(self.dataset.splits[split].labels).to(self._device)

    def weights(
        self, split: Split, rows: np.ndarray | Tensor | slice = slice(None)
    ) -> Tensor | None:
        if (weights := self.dataset.splits[split].weights) is None:
            return None
        return torch.from_numpy(weights)[rows].float().to(self._device)

    def concepts(self, split: Split) -> Tensor:
        return torch.from_numpy(self.dataset.splits[split].concepts).to(self._device)

    @property
    def held_out(self) -> list[Split]:
        """The splits to report on. Training must not base any choice on the test split."""
        return [split for split in self.dataset.splits if split != "train"]

    def take(self, split: Split, indices: Tensor, view: int = 0) -> Tensor:
        if self._model.sums_tokens and len(pieces := self.pieces(split, indices)) > 1:
            return torch.cat([self.take(split, one, view).sum(1, keepdim=True) for one in pieces])
        stored = self._reader.take(*self._reading(split, indices, view))
        stored = stored.to(self._device, non_blocking=True)
        if self._caches:
            return stored
        with nullcontext() if self._is_tuning else torch.no_grad():
            return self._model.encode(self._augment(stored) if view and self._augment else stored)

    def pieces(self, split: Split, indices: Tensor) -> Sequence[Tensor]:
        """These examples in order, divided where a long text's padding would fill the memory."""
        if not isinstance(inputs := self.dataset.splits[split].inputs, RaggedArray):
            return [indices]
        most = _PIECE_ON_CPU if self._device.type == "cpu" else _PIECE_ON_GPU
        starts, longest = [0], 0
        for place, size in enumerate(inputs.sizes[indices.cpu().numpy()].tolist()):
            longest, count = max(longest, size), place + 1 - starts[-1]
            if count > 1 and longest > _LONG and count * longest > most:
                starts.append(place)
                longest = size
        return indices.tensor_split(starts[1:])

    def expect_batch(self, indices: Tensor) -> None:
        """Starts reading the examples that a later call of `batch` will take."""
        if len(self.pieces("train", indices)) > 1:
            return
        for view, part in self._views_of(indices):
            self._reader.start(*self._reading("train", part, view))

    @torch.no_grad()
    def collect(
        self,
        split: Split,
        function: Callable[[Tensor], Tensor],
        view: int = 0,
        indices: Tensor | None = None,
    ) -> Tensor:
        """Applies `function` to these examples, or to all, in order. The ranks share the work."""
        if indices is None:
            indices = torch.arange(len(self.dataset.splits[split]))
        if self._caches:
            self._cached(split, view)  # every rank must help to fill the cache, so do it first
        groups = self._groups(split, indices.cpu().numpy())
        parts = [indices[group] for group in groups]

        def result(index: int) -> Tensor:
            for ahead in parts[index :: self.ranks.count][:2]:
                self._reader.start(*self._reading(split, ahead, view))
            return function(self.take(split, parts[index], view))

        results = torch.cat(list(self.ranks.map(result, range(len(parts))))).to(self._device)
        if self.dataset.spec.varies_in_length:
            return results[np.concatenate(groups).argsort()]
        return results

    def parts(self, split: Split, indices: Tensor) -> list[Tensor]:
        """These examples in batches that `take` can give at once, in any order."""
        return [indices[group] for group in self._groups(split, indices.cpu().numpy())]

    def shuffled(self, batches: int) -> Tensor:
        """The training examples in a random order, which `tensor_split` makes into batches.

        Inputs that vary in length share a batch with similar ones.
        """
        inputs = self.dataset.splits["train"].inputs
        order = torch.randperm(len(inputs))
        if not isinstance(inputs, RaggedArray):
            return order
        lengths = torch.from_numpy(inputs.sizes)[order] * (
            1 + _LENGTH_NOISE * torch.rand(len(order))
        )
        parts = order[lengths.argsort()].tensor_split(batches)
        mixed = [parts[index] for index in torch.randperm(batches).tolist()]
        return torch.cat(sorted(mixed, key=len, reverse=True))  # the larger ones must come first

    def sample(self, split: Split, most: int = 100_000) -> Tensor:
        return torch.from_numpy(self.dataset.splits[split].sample(most, self._seed))

    def batch(self, indices: Tensor, share: Share | None = None) -> Batch:
        """Returns these training examples, augmented."""
        parts = [self.take("train", part, view) for view, part in self._views_of(indices)]
        x = torch.cat(parts) if self._caches else parts[0]
        train, rows = self.dataset.splits["train"], indices.cpu().numpy()
        return Batch(
            x=x,
            labels=torch.from_numpy(train.labels[rows]).to(self._device),
            concepts=torch.from_numpy(train.concepts[rows]).to(self._device),
            share=share or SINGLE_PROCESS.share(indices),
            weights=self.weights("train", rows),
        )

    def steps(self, batch_size: int) -> int:
        return -(-len(self.dataset.splits["train"]) // batch_size)

    def _views_of(self, indices: Tensor) -> Iterable[tuple[int, Tensor]]:
        """Cached views each give a part of a batch. Otherwise all of it is augmented afresh."""
        return enumerate(indices.tensor_split(self.views)) if self._caches else [(1, indices)]

    def _groups(self, split: Split, rows: np.ndarray) -> list[np.ndarray]:
        """Batches of positions in `rows`. They are in order, unless the inputs vary in length."""
        if isinstance(inputs := self.dataset.splits[split].inputs, RaggedArray):
            limits = _TOKENS_ON_CPU if self._device.type == "cpu" else _TOKENS_ON_GPU
            return length_groups(inputs.sizes[rows], *limits)
        return np.split(np.arange(len(rows)), range(self._batch_size, len(rows), self._batch_size))

    def _reading(
        self, split: Split, indices: Tensor, view: int
    ) -> tuple[Hashable, Callable[[], Tensor]]:
        """A key for these examples as they are stored, and a function that reads them."""
        rows, stored = indices.cpu().numpy(), self.dataset.splits[split].inputs
        if self._caches:
            stored = self._cached(split, view)
        return (id(stored), rows.tobytes()), lambda: torch.from_numpy(stored[rows])

    def _cached(self, split: Split, view: int) -> DiskArray:
        if (split, view) not in self._cache:
            count, inputs = len(self.dataset.splits[split]), self.dataset.splits[split].inputs
            parts = self._groups(split, np.arange(count))
            batches = self.ranks.map(partial(self._features, split, parts, view), range(len(parts)))
            title = f"features: {split}" + (f", view {view}" if view else "")
            with progress.bar(title, count) as bar:
                for rows, batch in zip(parts, batches, strict=True):
                    if rows is parts[0]:
                        features = _room_for_features(inputs, batch)
                    features[rows] = batch.cpu().numpy()
                    bar.advance(len(rows))
            self._cache[split, view] = features
        return self._cache[split, view]

    @torch.no_grad()
    def _features(self, split: Split, parts: list[np.ndarray], view: int, index: int) -> Tensor:
        for ahead in range(index, len(parts), self.ranks.count)[:2]:
            self._reader.start((split, view, ahead), partial(self._view, split, parts[ahead], view))
        images = self._reader.take(
            (split, view, index), partial(self._view, split, parts[index], view)
        )
        if self._uses_disk_cache:
            return self._model.encode_steps()[1](self._disk_cache.encode(images))
        return self._model.encode(images.to(self._device, non_blocking=True))

    def _view(self, split: Split, rows: np.ndarray, view: int) -> Tensor:
        """It may run on another thread, since a frozen backbone draws no random numbers."""
        images = torch.from_numpy(self.dataset.splits[split].inputs[rows])
        if view and self._augment:
            with torch.random.fork_rng(devices=[]):
                for image in images:  # seeded by its pixels, so that every run gets the same view
                    start = zlib.crc32(f"{self._seed} {view}".encode())
                    torch.default_generator.manual_seed(zlib.crc32(image.numpy().data, start))
                    image.copy_(self._augment(image[None])[0])
        return images

    @cached_property
    def _disk_cache(self) -> FeatureCache:
        blank = torch.zeros(1, *self.dataset.spec.shape, dtype=torch.uint8).to(self._device)
        weights = [*self._model.parameters(), *self._model.buffers()]
        return FeatureCache(self._model.encode_steps()[0], weights, blank)


def _room_for_features(inputs: DiskArray, batch: Tensor) -> DiskArray:
    """An input that varies in length has a vector of features for each of its tokens."""
    if isinstance(inputs, RaggedArray):
        widths = np.full_like(inputs.sizes, batch.shape[2])
        return RaggedArray(np.stack([inputs.sizes, widths], 1), "float32")
    return DiskArray((len(inputs), *batch.shape[1:]), "float32")
