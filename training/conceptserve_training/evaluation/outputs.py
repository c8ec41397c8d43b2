"""Running a bundle's graph on any number of inputs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import (
    BIAS,
    CENTROIDS_FILE,
    EMBEDDING,
    MODEL_FILE,
    InputSpec,
    Manifest,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.registry import INPUT_KINDS
from conceptserve.predictor import Predictor
from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.devices import Device
from conceptserve.runtime.gpu.options import GpuOptions
from conceptserve.runtime.gpu.session import GpuSession
from conceptserve.runtime.lengths import Runner, runner_for
from conceptserve.runtime.sessions import CpuSession, OutputNames, Outputs, Session
from conceptserve_training import progress
from conceptserve_training.data.disk_array import DiskArray

Inputs = np.ndarray | DiskArray
Compute = Callable[[np.ndarray], Outputs]

_MAX_VALUES = 3 * 10**7


def max_examples_in_memory(manifest: Manifest) -> int:
    """How many examples `all_outputs` may be given."""
    each = len(manifest.concepts) * (1 if manifest.fixed_relevances else len(manifest.classes))
    return max(_MAX_VALUES // each, 1)


def all_outputs(
    predictor: Predictor, inputs: Inputs, title: str = "", compute: Compute | None = None
) -> Outputs:
    """Runs the inputs in batches and joins the outputs. With a `title`, it shows its progress."""
    slices = progress.batches(title, len(inputs), predictor.max_batch)
    batches = [(compute or predictor.compute)(inputs[rows]) for rows in slices]
    varying = batches[0].keys() - predictor.constants.keys()
    return predictor.constants | {k: np.concatenate([b[k] for b in batches]) for k in varying}


def _small_batch(shape: tuple[int, ...]) -> int:
    return 4 if np.prod(shape) > 10_000 else 64


def cpu_session(folder: Path, spec: InputSpec) -> Session:
    """For the graph of a bundle or a draft."""
    threads = usable_cores() if INPUT_KINDS[spec.kind].is_heavy else 1
    return CpuSession(folder / MODEL_FILE, spec, max_batch=1, threads=threads)


def one_output(run: Runner, name: str, inputs: Inputs, title: str) -> np.ndarray:
    """Keeps only one output, so that any number of inputs fits in memory."""
    slices = progress.batches(title, len(inputs), _small_batch(inputs.shape[1:]))
    return np.concatenate([run(inputs[rows], [name])[name] for rows in slices])


def embed(bundle: Bundle, images: Inputs, device: Device = "cpu") -> np.ndarray:
    session: Session
    if device == "cpu":
        session = cpu_session(bundle.path, bundle.manifest.input)
    else:
        names, size = OutputNames([EMBEDDING], [BIAS]), _small_batch(images.shape[1:])
        session = GpuSession(bundle, names, size, GpuOptions())
    return one_output(runner_for(session, bundle.manifest.input), EMBEDDING, images, "embed")


def require_centroids(bundle: Bundle, purpose: str) -> None:
    if CENTROIDS_FILE not in bundle.manifest.files:
        raise InvalidInputError(
            f"{purpose} needs a model whose classes are centroids, and {bundle.name!r} is a "
            f"{bundle.manifest.family}; train a protonet"
        )
