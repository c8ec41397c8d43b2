"""Hiding the patches that a switched-off prototype matches best from all the other prototypes.

Training draws a class's prototypes together. So without this, the others would take over a tag.
A hidden patch takes the lowest value of each map.
"""

import numpy as np
import onnx

from conceptserve.bundle.manifest import ACTIVATIONS, PATCH_SIMILARITIES
from conceptserve_training.grafting import graft


def visible_activations(maps: np.ndarray, off: np.ndarray) -> np.ndarray:
    """From N × concepts × h × w, what the graph will give."""
    claimed = maps[:, off].max(1, keepdims=True) > maps[:, ~off].max(1, keepdims=True)
    shown = np.where(claimed & ~off[:, None, None], maps.min((2, 3), keepdims=True), maps)
    activations: np.ndarray = shown.max((2, 3))
    return activations


def hiding_patches(model: onnx.ModelProto, off: np.ndarray) -> onnx.ModelProto:
    constants = {
        "off": np.flatnonzero(off),
        "on": np.flatnonzero(~off),
        "is_on": ~off[:, None, None],
        "concepts": np.array([1]),
        "grid": np.array([2, 3]),
    }
    steps = f"""
        $off_maps = Gather<axis = 1>($former_{PATCH_SIMILARITIES}, $off)
        $on_maps = Gather<axis = 1>($former_{PATCH_SIMILARITIES}, $on)
        $best_off = ReduceMax($off_maps, $concepts)
        $best_on = ReduceMax($on_maps, $concepts)
        $claimed = Greater($best_off, $best_on)
        $hidden = And($claimed, $is_on)
        $lowest = ReduceMin($former_{PATCH_SIMILARITIES}, $grid)
        {PATCH_SIMILARITIES} = Where($hidden, $lowest, $former_{PATCH_SIMILARITIES})
        {ACTIVATIONS} = ReduceMax<keepdims = 0>({PATCH_SIMILARITIES}, $grid)"""
    return graft(model, steps, constants)
