"""Quantising a network's ONNX graph to int8.

Every scale is fixed at export. A scale computed from each batch would make an input's answer depend
on the other inputs in its batch.

Weights keep 7 bits. An x86 CPU without VNNI adds pairs of products in 16 bits, so with 8-bit
weights it would need slower instructions to avoid an overflow.
"""

import io
import logging
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from conceptserve_training.exporting.precision.equalising import (
    equalise_convolutions,
    equalise_products,
)
from conceptserve_training.exporting.precision.probing import feeds, inner_tensors
from conceptserve_training.exporting.precision.rounding import round_weights


def to_int8(model: onnx.ModelProto, samples: np.ndarray) -> onnx.ModelProto:
    """Modifies `model`. `samples` are the inputs on which each tensor's range is calibrated."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions, products = (
        [node for node in model.graph.node if node.op_type == kind and node.input[1] in weights]
        for kind in ("Conv", "MatMul")
    )

    def size(nodes: list[onnx.NodeProto]) -> int:
        return sum(int(np.prod(weights[node.input[1]].dims)) for node in nodes)

    options: dict[str, Any]
    if size(products) > size(convolutions):  # a transformer, where only MatMul is quantised
        equalise_products(model, products, samples)
        round_weights(model, products, samples)
        options = {
            "op_types_to_quantize": ["MatMul"],
            "nodes_to_quantize": [node.name for node in products],
            "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        }
    else:
        equalise_convolutions(model, convolutions, samples)
        round_weights(model, convolutions, samples)
        _spread_pixel_scaling(model.graph, samples)
        options = {
            "op_types_to_quantize": ["Conv", "Add", "Relu", "MaxPool"],
            "extra_options": {"TensorQuantOverrides": _ranges_of_summands(model, samples)},
        }

    logging.disable(logging.WARNING)  # the quantiser logs its advice to the root logger
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            quantize_static(
                *(source, target, _Samples(model, samples)),
                per_channel=True,
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                **options,
            )
            return onnx.load(target)
    finally:
        logging.disable(logging.NOTSET)


def _ranges_of_summands(
    model: onnx.ModelProto, samples: np.ndarray
) -> dict[str, list[dict[str, np.floating]]]:
    """In Relu(a + b), any a below −b gives zero, so a's range needn't reach that far down."""
    nodes = model.graph.node
    uses = Counter(name for node in nodes for name in node.input)
    rectified = {node.input[0] for node in nodes if node.op_type == "Relu"}
    convolved = {node.output[0] for node in nodes if node.op_type == "Conv"}
    others = {
        a: b
        for node in nodes
        if node.op_type == "Add" and node.output[0] in rectified and uses[node.output[0]] == 1
        for a, b in (node.input, node.input[::-1])
        if a in convolved and uses[a] == 1
    }
    lowest = dict.fromkeys(others, np.float32(0))
    for tensors in inner_tensors(model, [*others, *others.values()], samples):
        for a, b in others.items():
            lowest[a] = min(lowest[a], np.maximum(tensors[a], -tensors[b]).min())
    return {name: [{"rmin": value}] for name, value in lowest.items()}


def _spread_pixel_scaling(graph: onnx.GraphProto, samples: np.ndarray) -> None:
    """Repeats the colours' means and deviations along a row.

    int8 runs with channels last. In that layout, broadcasting three values across the image would
    take a sixth of a ResNet-18's run time.
    """
    if samples.dtype != np.uint8 or samples.shape[3] != 3:
        return
    before = takewhile(lambda node: node.op_type != "Conv", graph.node)
    names = {node.input[1] for node in before if node.op_type in ("Sub", "Div")}
    for tensor in graph.initializer:
        if tensor.name in names and list(tensor.dims) == [3, 1, 1]:
            tensor.CopyFrom(from_array(to_array(tensor).repeat(samples.shape[2], 2), tensor.name))
    for stated in [info for info in graph.value_info if info.name in names]:
        graph.value_info.remove(stated)


class _Samples(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, model: onnx.ModelProto, samples: np.ndarray) -> None:
        self._feeds = feeds(model, samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)
