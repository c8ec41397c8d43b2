"""Rounding a layer's weights so that its outputs on sample inputs change little.

This is GPTQ (Frantar et al., 2023), in the form that Chee et al. (2023) call LDLQ. A layer's inputs
are correlated, so the weights that are rounded later can make up for the errors of earlier ones.
"""

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx.numpy_helper import from_array, to_array
from torch import Tensor

from conceptserve_training.exporting.precision.probing import inner_tensors

LEVELS = 64  # on either side of zero, as with ONNX Runtime's `reduce_range`
_MAX_BLOCK = 576  # inputs that are rounded together; larger blocks cost more and did no better
_PLACES = 128  # the pixels or tokens that are read from each sample
_DAMPING = 0.01  # of the inputs' mean square, for the directions that the samples lack


def round_weights(
    model: onnx.ModelProto, layers: list[onnx.NodeProto], samples: np.ndarray
) -> None:
    """Puts the weights of these Conv and MatMul nodes on the levels that the quantiser will use."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    ranks = {"Conv": 4, "MatMul": 2}  # any others get the quantiser's rounding to the nearest level
    layers = [node for node in layers if len(weights[node.input[1]].dims) == ranks[node.op_type]]
    random = torch.Generator().manual_seed(0)
    moments: dict[str, Tensor] = {}
    for tensors in inner_tensors(model, (node.input[0] for node in layers), samples):
        for node in layers:
            x = _inputs(node, weights[node.input[1]], torch.from_numpy(tensors[node.input[0]]))
            x = x[..., torch.randperm(x.shape[2], generator=random)[:_PLACES]]
            block = next(n for n in range(_MAX_BLOCK, 0, -1) if x.shape[1] % n == 0)
            x = x.unflatten(1, (-1, block))
            moments[node.name] = x @ x.mT + moments.get(node.name, 0)
    for node in layers:
        stored, moment = weights[node.input[1]], moments.pop(node.name)
        values, is_product = torch.tensor(to_array(stored)), node.op_type == "MatMul"
        filters = values.T if is_product else values
        result = _rounded(filters.flatten(1), moment).reshape(filters.shape)
        stored.CopyFrom(from_array((result.T if is_product else result).numpy(), stored.name))


def _inputs(node: onnx.NodeProto, weights: onnx.TensorProto, x: Tensor) -> Tensor:
    """What a filter is multiplied with: groups of filters × a filter's weights × places."""
    if node.op_type == "MatMul":
        return x.reshape(1, -1, x.shape[-1]).mT
    given = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    top, left, bottom, right = given.get("pads", (0, 0, 0, 0))
    x = F.pad(x, (left, right, top, bottom))
    kernel = tuple(weights.dims[2:])
    windows = F.unfold(x, kernel, given.get("dilations", 1), 0, given.get("strides", 1))
    rows = windows.transpose(0, 1).flatten(1)
    return rows.reshape(given.get("group", 1), -1, rows.shape[1])


def _rounded(filters: Tensor, moments: Tensor) -> Tensor:
    """`filters` is filters × weights. `moments` is x xᵀ: groups × blocks × block × block."""
    groups, blocks, block, _ = moments.shape
    steps = filters.abs().amax(1, keepdim=True).clamp(min=1e-30) / LEVELS
    exact = (filters / steps).reshape(groups, -1, blocks, block).permute(0, 2, 3, 1).contiguous()
    squares = moments.diagonal(dim1=2, dim2=3)
    squares += _DAMPING * squares.mean((1, 2), keepdim=True) + 1e-12
    factor = torch.linalg.cholesky(moments.double()).float().mT
    carried = (factor / factor.diagonal(dim1=2, dim2=3)[..., None]).contiguous()
    errors = torch.zeros_like(exact)  # groups × blocks × block × filters
    for place in reversed(range(block)):
        own, done = slice(place, place + 1), slice(place + 1, None)
        value = exact[:, :, own]
        wanted = value + carried[:, :, own, done] @ errors[:, :, done]
        # The quantiser takes each filter's step from its largest weight, so that one must stay.
        wanted = value.where(value.abs() > LEVELS - 1e-3, wanted)
        errors[:, :, own] = value - wanted.round().clamp(-LEVELS, LEVELS)
    return (exact - errors).round().permute(0, 3, 1, 2).reshape(filters.shape) * steps
