"""Running texts in groups of similar length, so that little time is spent on padding."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from conceptserve.bundle.manifest import InputSpec
from conceptserve.padding import unpadded_shapes
from conceptserve.runtime.sessions import Outputs, Session

Runner = Callable[[np.ndarray, Sequence[str]], Outputs]

# In tokens: the padding that costs as much as starting another run, and the most in one run.
ON_CPU = (12, 1024)
ON_GPU = (4096, 65_536)


def runner_for(session: Session, spec: InputSpec) -> Runner:
    """What to call in place of `session.run`. Any thread may call it."""
    return partial(_run_by_length, session) if spec.varies_in_length else session.run


def length_groups(lengths: np.ndarray, spare: int, most: int) -> list[np.ndarray]:
    """Indices, shortest first. A group ends where the next would add more padding than `spare`."""
    order = lengths.argsort(kind="stable")
    starts, count, padding, longest = [], 0, 0, 0
    for place, length in enumerate(lengths[order].tolist()):
        padding += count * (length - longest)
        if count and (padding > spare or (count + 1) * length > most):
            starts.append(place)
            count = padding = 0
        count, longest = count + 1, length
    return np.split(order, starts)


def _run_by_length(session: Session, batch: np.ndarray, names: Sequence[str]) -> Outputs:
    varying = [name for name in names if name not in session.constants]
    shapes, parts = unpadded_shapes(batch), []
    groups = length_groups(shapes.prod(1), *(ON_CPU if session.device == "cpu" else ON_GPU))
    for rows in groups:
        windows, tokens = shapes[rows].max(0)
        parts.append(session.run(batch[rows, :windows, :tokens], varying))
    places = np.concatenate(groups).argsort()
    return {
        name: np.concatenate([part[name] for part in parts])[places]
        if name in varying
        else session.constants[name]
        for name in names
    }
