"""Evening out the ranges of a tensor's channels, which must all share one int8 scale.

A channel is divided by a factor, and the weights that read it are multiplied by the same factor, so
the network computes what it did. The factor is a square root, since fully even channels would make
the weights uneven instead.
"""

from collections import Counter

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from conceptserve_training.exporting.precision.probing import channel_maxima

# A positive factor on a channel of their inputs comes out as the same factor on their output.
_PASS_FACTORS_ON = ("Relu", "MaxPool", "Add")
# Of the largest channel's range. A channel that is quiet in the samples may not be so later.
_SMALLEST_RANGE = 0.25


def equalise_products(
    model: onnx.ModelProto, products: list[onnx.NodeProto], samples: np.ndarray
) -> None:
    """SmoothQuant (Xiao et al., 2023), for the inputs of these MatMul nodes."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    maxima = channel_maxima(model, (node.input[0] for node in products), samples, axis=-1)
    for node in products:
        matrix, name = to_array(weights[node.input[1]]), f"{node.name}_smoothed"
        maximum, rows = maxima[node.input[0]], np.abs(matrix).max(1)
        shift = np.sqrt(maximum.clip(1e-3 * maximum.max() + 1e-12) / rows.clip(1e-5))
        weights[node.input[1]].CopyFrom(from_array(matrix * shift[:, None], node.input[1]))
        graph.initializer.append(from_array(1 / shift, f"{name}_by"))
        scaling = onnx.helper.make_node("Mul", [node.input[0], f"{name}_by"], [name], name)
        place = next(index for index, other in enumerate(graph.node) if other.name == node.name)
        node.input[0] = name
        graph.node.insert(place, scaling)


def equalise_convolutions(
    model: onnx.ModelProto, convolutions: list[onnx.NodeProto], samples: np.ndarray
) -> None:
    """Cross-layer equalisation (Nagel et al., 2019). It changes weights, and adds no step."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    uses = Counter(name for node in graph.node for name in node.input)
    convolutions = [  # the exporter stores equal tensors once
        node
        for node in convolutions
        if all(name in weights and uses[name] == 1 for name in node.input[1:])
    ]
    groups = _tied_tensors(graph, convolutions)
    read = {node.input[0] for node in convolutions}
    maxima = channel_maxima(model, read & set().union(*groups), samples, axis=1)

    def multiply(name: str, factors: np.ndarray) -> None:
        """`factors` are for the first axes."""
        values = to_array(weights[name])
        weights[name].CopyFrom(from_array((values.T * factors.T).T, name))

    for group in groups:
        writers = [node for node in convolutions if node.output[0] in group]
        widths = {weights[node.input[1]].dims[0] for node in writers}
        if len(widths) != 1 or not group & read:  # a sum may broadcast one channel over many
            continue
        largest = np.max([maxima[name] for name in group & read], axis=0)
        factors = np.sqrt((largest / (largest.max() or 1)).clip(_SMALLEST_RANGE))
        for name in (name for node in writers for name in node.input[1:]):
            multiply(name, 1 / factors)
        for node in (node for node in convolutions if node.input[0] in group):
            filters, channels = weights[node.input[1]].dims[:2]
            by_group = factors.reshape(-1, channels)  # a grouped filter reads only some channels
            multiply(node.input[1], by_group.repeat(filters // len(by_group), axis=0))


def _tied_tensors(graph: onnx.GraphProto, convolutions: list[onnx.NodeProto]) -> list[set[str]]:
    """Sets of tensors that must share factors, and that only `convolutions` write and read."""
    groups = [{node.output[0]} for node in convolutions]
    fixed = {tensor.name for tensor in (*graph.input, *graph.output)}
    fixed |= {tensor.name for tensor in graph.initializer}
    names = {node.name for node in convolutions}
    for node in graph.node:
        tensors = {*node.input, *node.output}
        if node.op_type in _PASS_FACTORS_ON:
            joined = tensors.union(*(group for group in groups if group & tensors))
            groups = [*(group for group in groups if not group & tensors), joined]
        elif node.name not in names:
            fixed |= tensors
    return [group for group in groups if not group & fixed]
