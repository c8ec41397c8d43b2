"""What a session offers, and the sessions for a CPU."""

import threading
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import NamedTuple, Protocol

import numpy as np
import onnxruntime as ort

from conceptserve.bundle.manifest import BIAS, InputSpec
from conceptserve.runtime.cores import has_vnni
from conceptserve.runtime.devices import Device
from conceptserve.runtime.gpu.options import GpuOptions

Outputs = dict[str, np.ndarray]

_BUSY_SECONDS = 0.1


class OutputNames(NamedTuple):
    varying: Sequence[str]  # all that `run` may be asked for
    constant: Sequence[str]  # the same for every input, so they are read once


class Session(Protocol):
    """It has run before it is used, so that no request pays for the first allocations."""

    lanes: int  # how many runs at once make the best use of the device
    sizes: list[int]  # the batch sizes that may have kernels of their own
    constants: Outputs
    device: Device
    options: GpuOptions  # those in use

    def run(self, batch: np.ndarray, names: Sequence[str]) -> Outputs:
        """Returns the named outputs, in host memory. Safe to call from any thread."""


class CpuSession:
    device: Device = "cpu"
    options = GpuOptions()
    lanes = 1

    def __init__(
        self,
        model: Path,
        spec: InputSpec,
        max_batch: int,
        threads: int,
        constant: Sequence[str] = (BIAS,),
    ) -> None:
        self._input = spec.tensor_name
        self.sizes: list[int] = []
        self._session = ort.InferenceSession(
            model, session_options(threads), ["CPUExecutionProvider"]
        )
        self.constants = self.run(np.zeros((max_batch, *spec.shape), spec.dtype), constant)

    def run(self, batch: np.ndarray, names: Sequence[str]) -> Outputs:
        return dict(zip(names, self._session.run(names, {self._input: batch}), strict=True))


class SharedCpuSession:
    """Gives a single run every core, and concurrent runs one each. Holds the weights twice.

    The threads of one run wait for each other after every operator, so they lose much of their
    time once anything else wants a core. Runs side by side lose none.
    """

    device: Device = "cpu"
    options = GpuOptions()

    def __init__(
        self, model: Path, spec: InputSpec, max_batch: int, threads: int, constant: Sequence[str]
    ) -> None:
        self.lanes = threads
        self._all_cores = CpuSession(model, spec, max_batch, threads, constant)
        self._one_core = CpuSession(model, spec, max_batch, 1, constant)
        self.sizes, self.constants = self._one_core.sizes, self._one_core.constants
        self._running = 0
        self._busy_until = 0.0
        self._lock = threading.Lock()

    def run(self, batch: np.ndarray, names: Sequence[str]) -> Outputs:
        with self._lock:
            is_alone = not self._running and monotonic() > self._busy_until
            session = self._all_cores if is_alone else self._one_core
            self._running += 1
        try:
            return session.run(batch, names)
        finally:
            with self._lock:
                self._running -= 1
                if self._running:  # under load, runs still have short gaps between them
                    self._busy_until = monotonic() + _BUSY_SECONDS


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors also come as exceptions, and its lines aren't JSON
    # Spin between the operators of one run, but not after it: decoding needs those cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, x86's fastest int8 products overflow if a weight is beyond ±64. With this
    # option such weights get exact, slower ones, and smaller weights keep the fast ones.
    if not has_vnni():
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options
