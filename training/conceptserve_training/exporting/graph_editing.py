"""Replacing or adding the last steps of an exported graph."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import onnx
import onnx.parser
import onnx.utils


def append_steps(
    model: onnx.ModelProto,
    steps: str,
    constants: Mapping[str, np.ndarray],
    outputs: Sequence[str] = (),
) -> onnx.ModelProto:
    """Appends `steps`, written in ONNX's text form, and removes the nodes that are then unused.

    A step may compute an existing output again. In the steps, `$name` is one of `constants` or an
    intermediate result, and `$former_NAME` is the old value of such an output. `outputs` declares
    those that are new or have a new shape, as in "float[batch, 3] logits".
    """
    graph = model.graph
    # A graph may be edited several times. Numbering the edits keeps exports reproducible.
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    prefixes = (f"edit{number}_" for number in count(1))
    prefix = next(p for p in prefixes if not any(name.startswith(p) for name in taken))
    added = onnx.parser.parse_graph(
        f"steps () => ({', '.join(outputs)}) {{ {steps.replace('$', prefix)} }}"
    )
    former = {name: f"{prefix}former_{name}" for node in added.node for name in node.output}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [former.get(name, name) for name in names]
    for tensors in (graph.initializer, graph.value_info):
        for tensor in tensors:
            tensor.name = former.get(tensor.name, tensor.name)
    graph.node.extend(added.node)
    graph.initializer.extend(
        onnx.numpy_helper.from_array(value, prefix + name) for name, value in constants.items()
    )
    declared = {output.name: output for output in (*graph.output, *added.output)}
    del graph.output[:]
    graph.output.extend(declared.values())
    return onnx.utils.Extractor(model).extract_model([graph.input[0].name], list(declared))
