"""Replacing the last steps of an exported graph."""

import uuid
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.parser
import onnx.utils


def graft(
    model: onnx.ModelProto, steps: str, constants: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """`steps`, in ONNX's text form, compute some outputs anew. What nothing needs any more goes.

    In them `$name` is a constant or a step's own result, and `$former_NAME` a replaced output.
    """
    graph, tag = model.graph, f"graft_{uuid.uuid4().hex[:8]}_"  # there may be several
    nodes = onnx.parser.parse_graph(f"graft () => () {{ {steps.replace('$', tag)} }}").node
    former = {name: f"{tag}former_{name}" for node in nodes for name in node.output}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [former.get(name, name) for name in names]
    for tensors in (graph.initializer, graph.value_info):
        for tensor in tensors:
            tensor.name = former.get(tensor.name, tensor.name)
    graph.node.extend(nodes)
    graph.initializer.extend(
        onnx.numpy_helper.from_array(value, tag + name) for name, value in constants.items()
    )
    ends = [graph.input[0].name], [output.name for output in graph.output]
    return onnx.utils.Extractor(model).extract_model(*ends)
