"""The two ways to run a batch on a GPU. A `GpuSession` calls them on its own thread."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import onnxruntime as ort

from conceptserve.bundle.manifest import InputSpec
from conceptserve.errors import DeviceError
from conceptserve.runtime.gpu.cudart import ON_DEVICE, TO_DEVICE, TO_HOST, Stream
from conceptserve.runtime.gpu.lock import DEVICE_LOCK
from conceptserve.runtime.sessions import Outputs

DEVICE = "cuda"


class PlainRunner:
    """Leaves the copies and launches to ONNX Runtime, which copies back only the named outputs."""

    def __init__(self, spec: InputSpec) -> None:
        self._spec = spec
        self._stages: list[ort.InferenceSession] = []

    def prepare(
        self, stages: list[ort.InferenceSession], sizes: list[int], names: Sequence[str], lanes: int
    ) -> None:
        """Runs each size. The largest comes first, so that the others reuse its memory."""
        self._stages = stages
        for size in reversed(sizes):
            self._run_padded(self._zeros(size), names)

    def constants(self, names: Sequence[str]) -> Outputs:
        return self._run_padded(self._zeros(1), names)

    def staged(self, batch: np.ndarray) -> AbstractContextManager[Any]:
        """Gives what `run` takes. This is the one method that the caller's own thread runs."""
        return nullcontext(batch)

    def run(self, staged: Any, size: int, names: Sequence[str]) -> Outputs:
        padded = np.zeros((size, *staged.shape[1:]), staged.dtype)
        padded[: len(staged)] = staged
        outputs = self._run_padded(padded, names)
        return {name: output[: len(staged)] for name, output in outputs.items()}

    def close(self) -> None:
        self._stages.clear()

    def _zeros(self, size: int) -> np.ndarray:
        return np.zeros((size, *self._spec.shape), self._spec.dtype)

    def _names_of(self, stage: ort.InferenceSession, names: Sequence[str]) -> Sequence[str]:
        return names if stage is self._stages[-1] else [one.name for one in stage.get_outputs()]

    def _run_padded(self, padded: np.ndarray, names: Sequence[str]) -> Outputs:
        tensors = {self._spec.tensor_name: padded}
        for stage in self._stages:
            wanted = self._names_of(stage, names)
            feed = {one.name: tensors[one.name] for one in stage.get_inputs()}
            tensors.update(zip(wanted, stage.run(wanted, feed, _graph_options(-1)), strict=True))
        return {name: tensors[name] for name in names}


class _Upload:
    """One batch's way to the device. With two of them, one copies while the other's batch runs."""

    def __init__(self, zeros: np.ndarray) -> None:
        self.device = ort.OrtValue.ortvalue_from_numpy(zeros, DEVICE, 0)
        self.stream = Stream()
        self.host = self.stream.pinned_array(zeros.shape, zeros.dtype)
        self.batch = self.host[:0]


class BoundRunner(PlainRunner):
    """Keeps every input and output at a fixed address on the device, as a CUDA graph requires.

    All batch sizes share the largest one's buffers. Rows beyond a batch keep earlier inputs, which
    is harmless, since no row affects another.
    """

    def __init__(self, spec: InputSpec) -> None:
        super().__init__(spec)
        self._buffers: dict[str, ort.OrtValue] = {}
        self._pinned: dict[str, np.ndarray] = {}
        self._launches: dict[int, list[tuple[ort.IOBinding, ort.RunOptions]]] = {}
        self._uploads: list[_Upload] = []
        self._idle_uploads: queue.SimpleQueue[int] = queue.SimpleQueue()

    def prepare(
        self, stages: list[ort.InferenceSession], sizes: list[int], names: Sequence[str], lanes: int
    ) -> None:
        self._stages, zeros = stages, self._zeros(sizes[-1])
        self._buffers[self._spec.tensor_name] = ort.OrtValue.ortvalue_from_numpy(zeros, DEVICE, 0)
        for lane in range(lanes):
            self._uploads.append(_Upload(zeros.copy()))
            self._idle_uploads.put(lane)
        for size in reversed(sizes):
            self._bind(size, names)
        for name in names:
            example = self._buffers[name].numpy()
            if len(example) != sizes[-1]:
                raise DeviceError(f"the output {name} has no row for each input")
            self._pinned[name] = self._uploads[0].stream.pinned_array(example.shape, example.dtype)

    def capture(self, size: int) -> None:
        """ONNX Runtime captures a size's graph the first time that it is launched."""
        with DEVICE_LOCK.capturing():
            self._launch(size)

    @contextmanager
    def staged(self, batch: np.ndarray) -> Iterator[_Upload]:
        upload = self._uploads[lane := self._idle_uploads.get()]
        try:
            upload.batch = upload.host[: len(batch)]
            upload.batch[:] = batch
            with DEVICE_LOCK.using():
                source, size = upload.batch.ctypes.data, upload.batch.nbytes
                upload.stream.copy(upload.device.data_ptr(), source, size, TO_DEVICE)
            yield upload
        finally:
            self._idle_uploads.put(lane)

    def run(self, staged: _Upload, size: int, names: Sequence[str]) -> Outputs:
        stream, bound = staged.stream, self._buffers[self._spec.tensor_name]
        stream.copy(bound.data_ptr(), staged.device.data_ptr(), staged.batch.nbytes, ON_DEVICE)
        stream.wait()
        self._launch(size)  # returns when the device has finished
        outputs = {name: self._pinned[name][: len(staged.batch)] for name in names}
        for name, output in outputs.items():
            stream.copy(output.ctypes.data, self._buffers[name].data_ptr(), output.nbytes, TO_HOST)
        stream.wait()
        return {name: output.copy() for name, output in outputs.items()}

    def close(self) -> None:
        for upload in self._uploads:
            upload.stream.close()
        # The buffers come from the sessions' memory, so they go first.
        for held in (self._pinned, self._uploads, self._launches, self._buffers, self._stages):
            held.clear()

    def _bind(self, size: int, names: Sequence[str]) -> None:
        """Runs one batch size without a graph, which warms it up and shows its shapes."""
        shapes = {self._spec.tensor_name: [size, *self._spec.shape]}

        def located(name: str) -> tuple[Any, ...]:
            buffer = self._buffers[name]
            return name, DEVICE, 0, buffer.element_type(), shapes[name], buffer.data_ptr()

        self._launches[size] = []
        for stage in self._stages:
            wanted = self._names_of(stage, names)
            trial, binding = stage.io_binding(), stage.io_binding()
            for one in stage.get_inputs():
                trial.bind_input(*located(one.name))
                binding.bind_input(*located(one.name))
            for name in wanted:
                trial.bind_output(name, DEVICE)
            stage.run_with_iobinding(trial, _graph_options(-1))
            for name, value in zip(wanted, trial.get_outputs(), strict=True):
                self._buffers.setdefault(name, value)
                shapes[name] = value.shape()
                binding.bind_output(*located(name))
            self._launches[size].append((binding, _graph_options(size)))

    def _launch(self, size: int) -> None:
        for stage, (binding, options) in zip(self._stages, self._launches[size], strict=True):
            stage.run_with_iobinding(binding, options)


def _graph_options(graph_id: int) -> ort.RunOptions:
    """The id −1 runs without a graph."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
