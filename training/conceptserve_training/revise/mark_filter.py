"""Steps in the graph that find a mark in the backbone's features, and take it out of them.

Hiding the mark's own cells isn't enough: through attention or a wide receptive field, every other
cell also shows that it is there. Pictures with and without a pasted mark tell by how much.
"""

from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

from conceptserve_training.revise.mark_detector import Detector, Read, shrunk
from conceptserve_training.revise.patch_graph import PatchGraph
from conceptserve_training.revise.picture_features import Pasted

UNMARKED = "_unmarked"  # ends the name of a filter's result

_RIDGE = 0.05  # of the features' mean variance


class Leak(NamedTuple):
    """What a mark adds to each token of a picture: token @ slopes + offsets."""

    slopes: np.ndarray  # width × width
    offsets: np.ndarray  # tokens × width


def fit_leak(read: Read, pasted: Pasted, detector: Detector) -> Leak:
    """A ridge regression of each visible cell's change on the changed cell."""
    tokens, width = pasted.features.shape[1:]
    leading = tokens - detector.cells  # such as a class token
    squares, products = np.zeros((2, width + 1, width + 1))
    first, first_changes = np.zeros((2, leading, width))
    pairs = 0
    for index, original in enumerate(pasted.originals):
        own, before = read(pasted.features[index]), read(pasted.plain.features[original])
        if detector.marked(before)[0] > 0.5:  # it had the mark after all
            continue
        changes, visible, pairs = own - before, detector.marked(own)[1] < 1, pairs + 1
        x = np.pad(own[leading:][visible], ((0, 0), (0, 1)), constant_values=1)
        squares += x.T @ x
        products[:, :width] += x.T @ changes[leading:][visible]
        first += own[:leading]
        first_changes += changes[:leading]
    count = max(squares[-1, -1], 1)
    mean, change = squares[-1, :-1] / count, products[-1, :-1] / count
    spread = squares[:-1, :-1] / count - np.outer(mean, mean)
    together = products[:-1, :-1] / count - np.outer(mean, change)
    slopes = np.linalg.solve(shrunk(spread, _RIDGE), together)
    offsets = np.tile(change - mean @ slopes, (tokens, 1))
    offsets[:leading] = (first_changes - first @ slopes) / max(pairs, 1)
    return Leak(slopes.astype(np.float32), offsets.astype(np.float32))


def detector_outputs(number: int) -> tuple[str, str]:
    """The graph's `Detector.marked`: N × 1 × 1, and N × tokens × 1."""
    return f"mark{number}_present", f"mark{number}_marked"


def add_filter(graph: PatchGraph, number: int, detector: Detector, leak: Leak) -> None:
    """`number` counts the model's marks from 1.

    A marked cell becomes the mean of the others, so that a patch that is pooled over a window
    loses only the mark. The features of a picture without the mark stay exactly as they are.
    """
    source, prefix, tokens = graph.latest(UNMARKED), f"mark{number}_", len(leak.offsets)
    is_cell = (np.arange(tokens) >= tokens - detector.cells)[:, None]
    bias = np.pad(detector.bias, (tokens - detector.cells, 0), constant_values=-1e9)[:, None]
    constants = {
        **{"weights": detector.weights[:, None], "bias": bias, "is_cell": is_cell},
        **{"gain": detector.gain, "shift": detector.shift, "zero": 0, "one": 1},
        **{"slopes": leak.slopes, "offsets": leak.offsets},
    }
    steps = f"""
        $tokens = Constant<value_ints = [1]>()
        $size = Constant<value_ints = [{detector.size}]>()
        $products = MatMul($source, $weights)
        $scores = Add($products, $bias)
        $highest, $places = TopK<axis = 1>($scores, $size)
        $score = ReduceMean($highest, $tokens)
        $scaled = Mul($score, $gain)
        $shifted = Add($scaled, $shift)
        $present = Clip($shifted, $zero, $one)
        $clipped = Clip($scores, $zero, $one)
        $marked = Mul($clipped, $present)
        $sloped = MatMul($source, $slopes)
        $leak = Add($sloped, $offsets)
        $leaked = Mul($leak, $present)
        $restored = Sub($source, $leaked)
        $visible = Sub($is_cell, $marked)
        $seen = Mul($restored, $visible)
        $total = ReduceSum($seen, $tokens)
        $count = ReduceSum($visible, $tokens)
        $divisor = Max($count, $one)
        $mean = Div($total, $divisor)
        $gaps = Sub($mean, $restored)
        $filling = Mul($gaps, $marked)
        $unmarked = Add($restored, $filling)"""
    nodes = onnx.parser.parse_graph(f"steps () => () {{ {steps.replace('$', prefix)} }}").node
    for node in nodes:
        node.input[:] = [source if name == f"{prefix}source" else name for name in node.input]
    graph.model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value, np.float32), prefix + name)
        for name, value in constants.items()
    )
    graph.insert(source, nodes)
