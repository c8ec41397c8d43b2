"""Changing the prototypes after a mark has been taken out of the features.

Those that lay on it give way to other patches of their class. The rest are copied again from their
sources, so that each is still exactly a training patch.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from conceptserve.bundle.manifest import PATCH_SIMILARITIES, PatchGrid
from conceptserve_training.revise.patch_graph import PatchGraph
from conceptserve_training.revise.picture_features import Pictures

_COPY = 1e-3  # the squared distance within which a patch is a prototype's source
_TOP = 10  # matches, of which most must be on the mark
_MOVED = 0.5  # of the usual distance between prototypes; further, and it means something else
_CANDIDATES = 60  # for a class


class Patch(NamedTuple):
    picture: int
    cell: int


class Matches(NamedTuple):
    """Pictures × the columns of the graph's prototypes, or × the concepts."""

    best: np.ndarray
    cells: np.ndarray

    @classmethod
    def of(cls, maps: Sequence[np.ndarray]) -> "Matches":
        flat = [batch.reshape(*batch.shape[:2], -1) for batch in maps]
        return cls(*(np.concatenate([f(one, 2) for one in flat]) for f in (np.max, np.argmax)))

    def top(self, index: int, count: int) -> list[Patch]:
        pictures = np.argsort(-self.best[:, index], kind="stable")[:count].tolist()
        return [Patch(picture, int(self.cells[picture, index])) for picture in pictures]


def best_matches(graph: PatchGraph, pictures: Pictures) -> Matches:
    """Of the concepts, in the graph as it is now."""
    batches = pictures.each(graph.rest([PATCH_SIMILARITIES]))
    found = [Matches.of([batch[PATCH_SIMILARITIES]]) for batch in batches]
    return Matches(*map(np.concatenate, zip(*found, strict=True)))


def find_sources(graph: PatchGraph, train: Pictures) -> dict[int, Patch]:
    """By column: the patch that it is a copy of, if that is among these pictures."""
    prototypes, found = graph.prototypes.astype(np.float64), {}
    batches = (batch[graph.embedded] for batch in train.each(graph.rest([graph.embedded])))
    least = np.full(prototypes.shape[1], _COPY)
    for picture, z in enumerate(z for batch in batches for z in batch):
        squared = np.square(z).sum(1)[:, None] - 2 * z @ prototypes + np.square(prototypes).sum(0)
        for column in np.flatnonzero(squared.min(0) < least).tolist():
            found[column] = Patch(picture, int(squared[:, column].argmin()))
            least[column] = squared[:, column].min()
    return found


def embeddings(graph: PatchGraph, train: Pictures, patches: Sequence[Patch]) -> np.ndarray:
    """Depth × patches."""
    rest = graph.rest([graph.embedded])
    found = np.empty((len(graph.prototypes), len(patches)), graph.prototypes.dtype)
    for picture in {patch.picture for patch in patches}:
        z = rest.run(train.features[[picture]])[graph.embedded][0]
        for index, patch in enumerate(patches):
            if patch.picture == picture:
                found[:, index] = z[patch.cell]
    return found


def copy_again(graph: PatchGraph, train: Pictures, sources: Mapping[int, Patch]) -> set[int]:
    """Returns the columns that this changed beyond recognition."""
    old, new = graph.prototypes, graph.prototypes.copy()
    new[:, list(sources)] = embeddings(graph, train, list(sources.values()))
    graph.set_prototypes(new)
    usual = np.sqrt(2 * old.var(1).sum())
    return set(np.flatnonzero(np.linalg.norm(new - old, axis=0) > _MOVED * usual).tolist())


def touching(marked: np.ndarray, grid: PatchGrid) -> np.ndarray:
    """From pictures × cells that are marked, to those whose patch includes a marked cell."""
    planes = marked.reshape(-1, grid.rows, grid.columns)
    touched: np.ndarray = ndimage.maximum_filter(planes, (1, grid.window, grid.window))
    return touched.reshape(marked.shape)


def lies_on_mark(
    matches: Matches, marked: np.ndarray, grid: PatchGrid, concept: int, source: Patch | None
) -> bool:
    """A window may graze the mark by chance, but not in most of a prototype's best matches."""
    top = matches.top(concept, _TOP)
    source = source or top[0]
    touched = [touching(marked[[picture]] > 0.5, grid)[0, cell] for picture, cell in (source, *top)]
    return bool(marked[source] > 0 or (touched[0] and np.mean(touched[1:]) > 0.7))


def choose_patches(
    graph: PatchGraph,
    sets: Sequence[Pictures],
    wanted: Mapping[int, int],
    kept: Mapping[int, int],
    allowed: np.ndarray,
) -> list[Patch]:
    """Up to the `wanted` number for each class, from different pictures of the first of the `sets`.

    `kept` has the class of each column that stays, and `allowed` is pictures × cells. A patch is
    chosen for what it adds to its class's other prototypes, in a least-squares fit.
    """
    train, labels = sets[0], np.concatenate([pictures.labels for pictures in sets])
    if not wanted or not (candidates := _candidates(graph, train, list(wanted), allowed)):
        return []
    vectors = np.hstack([graph.prototypes, embeddings(graph, train, candidates)])
    present, trials = np.split(_activations(graph, sets, vectors), [graph.prototypes.shape[1]], 1)
    pictures, chosen = np.array([patch.picture for patch in candidates]), []
    for label, count in wanted.items():
        inputs = [np.ones(len(labels)), *(present[:, c] for c in kept if kept[c] == label)]
        is_free = train.labels[pictures] == label
        for _ in range(count):
            known = np.linalg.qr(np.stack(inputs, axis=1))[0]
            news = trials - known @ (known.T @ trials)
            gains = is_free * ((labels == label) @ news) / np.linalg.norm(news, axis=0).clip(1e-6)
            if gains[best := int(gains.argmax())] <= 0:
                break
            chosen.append(candidates[best])
            inputs.append(trials[:, best])
            is_free &= pictures != pictures[best]
    return chosen


def _candidates(
    graph: PatchGraph, train: Pictures, labels: Sequence[int], allowed: np.ndarray
) -> list[Patch]:
    """In each picture, the patch most typical of its class, and any prototype's best match."""
    rest = graph.rest([graph.embedded, graph.first_maps])
    means = np.concatenate([batch[graph.embedded].mean(1) for batch in train.each(rest)])
    candidates = []
    for label in labels:
        is_own = train.labels == label
        typical = means[is_own].mean(0) - means[~is_own].mean(0)
        pictures = np.random.default_rng(0).permutation(np.flatnonzero(is_own & allowed.any(1)))
        for picture in pictures[: _CANDIDATES // 2].tolist():
            outputs = rest.run(train.features[[picture]])
            scores = (
                outputs[graph.embedded][0] @ typical,
                outputs[graph.first_maps][0].max(0).ravel(),
            )
            cells = {int(np.where(allowed[picture], one, -np.inf).argmax()) for one in scores}
            candidates += [Patch(picture, cell) for cell in sorted(cells)]
    return candidates


def _activations(graph: PatchGraph, sets: Sequence[Pictures], vectors: np.ndarray) -> np.ndarray:
    """Pictures × vectors, up to a constant each. The graph takes only so many at a time."""
    rest, count = graph.rest([graph.first_maps]), graph.prototypes.shape[1]
    parts = []
    for start in range(0, vectors.shape[1], count):
        some = vectors.take(np.arange(start, start + count), axis=1, mode="wrap")
        batches = (batch for pictures in sets for batch in pictures.each(rest, some))
        parts.append(np.concatenate([batch[graph.first_maps].max((2, 3)) for batch in batches]))
    return np.hstack(parts)[:, : vectors.shape[1]].astype(np.float64)
