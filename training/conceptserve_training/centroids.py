"""A centroid model's head as arrays: the contents of centroids.npz. Needs no torch."""

from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import CENTROIDS_FILE, EMBEDDING, MODEL_FILE, ConceptSpec
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve.runtime.devices import Device
from conceptserve.runtime.sessions import open_session
from conceptserve_training import progress
from conceptserve_training.data.disk_array import DiskArray

SHOWN_SUPPORT = 5


class Centroids(NamedTuple):
    """Embeddings are centred on the training mean, and logit = (spread − d²) / temperature."""

    centroids: np.ndarray  # classes × depth
    support: np.ndarray  # classes × SHOWN_SUPPORT × depth: the exemplars' embeddings
    spread: np.ndarray  # the training mean of an embedding's squared length
    temperature: np.ndarray

    def typical(self) -> np.ndarray:
        """The training mean of the squared distance to each centroid."""
        typical: np.ndarray = self.spread + np.square(self.centroids).sum(1)
        return typical

    def support_activations(self) -> np.ndarray:
        distances = np.square(self.support - self.centroids[:, None]).sum(2)
        activations: np.ndarray = self.typical()[:, None] - distances
        return activations

    def describe(self, label: int, name: str) -> ConceptSpec:
        typical = float(self.spread + np.square(self.centroids[label]).sum())
        return ConceptSpec(
            name=f"closeness to {name}",
            group=name,
            measure="squared distance",
            offset=typical,
            gain=-1,
            lowest=0,
        )


def require_centroids(bundle: Bundle, purpose: str) -> None:
    if CENTROIDS_FILE not in bundle.manifest.files:
        raise InvalidInputError(
            f"{purpose} needs a model whose classes are centroids, and {bundle.name!r} is a "
            f"{bundle.manifest.family}; train a protonet"
        )


def embed(bundle: Bundle, images: np.ndarray | DiskArray, device: Device = "cpu") -> np.ndarray:
    size = 4 if images[0].size > 10_000 else 64
    session = open_session(bundle.path / MODEL_FILE, bundle.manifest.input, device, size)
    batches = []
    with progress.bar("embed", len(images)) as bar:
        for start in range(0, len(images), size):
            batches.append(session.run(images[start : start + size], [EMBEDDING])[EMBEDDING])
            bar.advance(len(batches[-1]))
    return np.concatenate(batches)


def pick_support(embeddings: np.ndarray) -> list[int]:
    """SHOWN_SUPPORT examples of a class: the most typical, then each that best covers the rest.

    If there are too few, the first repeats at the end.
    """
    points = embeddings[:500].astype(np.float64)  # enough to choose five among
    lengths = np.square(points).sum(1)
    distances = lengths[:, None] + lengths - 2 * points @ points.T
    picked: list[int] = []
    nearest = np.full(len(points), np.inf)
    for _ in range(min(SHOWN_SUPPORT, len(points))):
        costs = np.minimum(distances, nearest).sum(1)
        costs[picked] = np.inf
        picked.append(int(costs.argmin()))
        nearest = np.minimum(nearest, distances[picked[-1]])
    return picked + picked[:1] * (SHOWN_SUPPORT - len(picked))
