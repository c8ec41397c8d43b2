"""Choosing an explanation's largest terms inside the graph, so that little leaves a GPU.

At 2,000 prototypes an image's similarity maps take 0.4 to 2 MB, of which a reply shows five.
"""

from pathlib import Path

import numpy as np
import onnx

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BATCH_AXIS,
    LOGITS,
    PATCH_SIMILARITIES,
    RELEVANCES,
    TOP_CONCEPTS,
    TOP_RELEVANCES,
    TOP_SIMILARITIES,
    Manifest,
)
from conceptserve_training.grafting import graft

_MOST = 10


def add_top_terms(path: Path, manifest: Manifest) -> int:
    """Rewrites the file, if it has anything large to leave behind. Returns how many it picks."""
    grid, concepts = manifest.patch_grid, len(manifest.concepts)
    lists_the_largest = manifest.term_order == "contribution" and not manifest.always_shown
    if not lists_the_largest or (manifest.fixed_relevances and not grid):
        return 0
    count = min(_MOST, concepts)
    outputs = {TOP_CONCEPTS: (onnx.TensorProto.INT64, [count])}
    steps = f"$label = ArgMax<axis = 1>({LOGITS})"
    if manifest.fixed_relevances:
        own = "$own"
        steps += f"""
            $head = Squeeze({RELEVANCES}, $first)
            $own = GatherND($head, $label)"""
    else:
        own = TOP_RELEVANCES
        outputs[own] = onnx.TensorProto.FLOAT, [concepts]
        steps += f"\n{own} = GatherND<batch_dims = 1>({RELEVANCES}, $label)"
    # In float64, where the products are exact, so that the order is the one that the host finds.
    steps += f"""
        $weights = Cast<to = {onnx.TensorProto.DOUBLE}>({own})
        $values = Cast<to = {onnx.TensorProto.DOUBLE}>({ACTIVATIONS})
        $terms = Mul($weights, $values)
        $sizes = Abs($terms)
        $largest, {TOP_CONCEPTS} = TopK<axis = 1>($sizes, $count)"""
    if grid:
        outputs[TOP_SIMILARITIES] = onnx.TensorProto.FLOAT, [count, grid.rows, grid.columns]
        steps += f"""
            $picks = Unsqueeze({TOP_CONCEPTS}, $last)
            {TOP_SIMILARITIES} = GatherND<batch_dims = 1>({PATCH_SIMILARITIES}, $picks)"""

    model = onnx.load(path)
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, kind, [BATCH_AXIS, *shape])
        for name, (kind, shape) in outputs.items()
        if name not in present
    )
    constants = {"count": np.array([count]), "first": np.array([0]), "last": np.array([2])}
    onnx.save(graft(model, steps, constants), path)
    return _MOST  # with fewer concepts it has them all
