"""The latest activations of a model's default version, from which drift is measured."""

import threading
from time import monotonic

import numpy as np

from conceptserve.explain.drift import Shift
from conceptserve.predictor import Predictor

_CAPACITY = 1000
_MIN_INPUTS = 200  # with fewer, sampling noise looks like drift
_MAX_AGE_SECONDS = 24 * 3600
REPORTED_CONCEPTS = 5


class RecentActivations:
    """A thread-safe ring buffer. Adding only copies; drift is computed when it is scraped."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._profile = predictor, predictor.profile
        self._names = names = [concept.name for concept in predictor.bundle.manifest.concepts]
        self._activations = np.empty((_CAPACITY, len(names)), np.float32)
        self._times = np.full(_CAPACITY, -np.inf)
        self._next = 0
        self._lock = threading.Lock()

    def add(self, predictor: Predictor, activations: np.ndarray) -> None:
        if predictor is not self._predictor or not self._profile:
            return
        activations = activations[-_CAPACITY:]
        with self._lock:
            rows = (self._next + np.arange(len(activations))) % _CAPACITY
            self._activations[rows], self._times[rows] = activations, monotonic()
            self._next = (self._next + len(activations)) % _CAPACITY

    def most_moved(self) -> list[tuple[str, Shift]]:
        """The concepts that drifted most, largest first. Empty until there are enough inputs."""
        with self._lock:
            recent = self._activations[self._times > monotonic() - _MAX_AGE_SECONDS]
        recent = recent[np.isfinite(recent).all(1)]
        if not self._profile or len(recent) < _MIN_INPUTS:
            return []
        shifts = self._profile.shifts(recent, REPORTED_CONCEPTS)
        return [(self._names[shift.concept_id], shift) for shift in shifts]
