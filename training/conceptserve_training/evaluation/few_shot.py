"""Few-shot accuracy: how well a centroid model separates classes given a few examples each."""

from dataclasses import dataclass

import numpy as np

from conceptserve.errors import InvalidInputError

EPISODES = 10_000
_QUERIES = 5  # of each class in an episode, or fewer if the smallest class is too small


@dataclass(frozen=True)
class FewShotScores:
    ways: int
    shots: int
    episodes: int
    classes: int  # that the episodes were drawn from
    known_classes: int  # among them, those that the model already has
    accuracy: float
    interval: float  # half the width of the 95% interval, for these classes


def usable_classes(
    labels: np.ndarray, ways: int, shots: int, kind: str = "image"
) -> list[np.ndarray]:
    """The examples' indices by class, for the classes with more than `shots` examples."""
    members = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    usable = [examples for examples in members if len(examples) > shots]
    if len(usable) < ways:
        raise InvalidInputError(
            f"got {len(usable)} classes with more than {shots} {kind}s; expected at least {ways}. "
            "Lower --ways or --shots"
        )
    return usable


def episode_accuracies(
    embeddings: np.ndarray, classes: list[np.ndarray], ways: int, shots: int
) -> np.ndarray:
    """In each episode, the share of queries that are nearest to their own class's centroid."""
    random = np.random.default_rng(0)
    size = min(shots + _QUERIES, *map(len, classes))
    accuracies = np.empty(EPISODES)
    for episode in range(EPISODES):
        chosen = random.choice(len(classes), ways, replace=False)
        drawn = embeddings[[random.permutation(classes[i])[:size] for i in chosen]]
        centroids, queries = drawn[:, :shots].mean(1), drawn[:, shots:]
        closeness = 2 * queries @ centroids.T - np.square(centroids).sum(1)
        accuracies[episode] = (closeness.argmax(2) == np.arange(ways)[:, None]).mean()
    return accuracies
