"""Reading the tensors inside a network's ONNX graph while it runs on sample inputs."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnxruntime as ort

from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.sessions import session_options


def feeds(model: onnx.ModelProto, samples: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({model.graph.input[0].name: sample[None]} for sample in samples)


def inner_tensors(
    model: onnx.ModelProto, names: Iterable[str], samples: np.ndarray
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the named tensors for one sample at a time, which bounds the memory."""
    if not (wanted := sorted(set(names))):
        return
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, wanted))
    session = ort.InferenceSession(
        probe.SerializeToString(), session_options(usable_cores()), ["CPUExecutionProvider"]
    )
    for feed in feeds(model, samples):
        yield dict(zip(wanted, session.run(wanted, feed), strict=True))


def channel_maxima(
    model: onnx.ModelProto, names: Iterable[str], samples: np.ndarray, axis: int
) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of each named tensor. Channels lie along `axis`."""
    maxima: dict[str, np.ndarray] = {}
    for tensors in inner_tensors(model, names, samples):
        for name, x in tensors.items():
            largest = np.abs(x).swapaxes(0, axis).reshape(x.shape[axis], -1).max(1)
            maxima[name] = np.maximum(maxima.get(name, 0), largest)
    return maxima
