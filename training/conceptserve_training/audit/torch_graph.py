"""An ONNX file's logits as a PyTorch function, for methods that need a gradient.

An audit has a bundle but no checkpoint, and the converters on PyPI don't support its opset.
"""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import onnx
import onnx.utils
import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve.bundle.manifest import LOGITS

_TYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool, 11: torch.float64}


class TorchGraph:
    """Takes floats, also for an image. Compare its logits with ONNX Runtime's before use."""

    def __init__(self, path: Path) -> None:
        """Raises NotImplementedError if the graph has an operator that isn't known here."""
        model = onnx.load(path)
        self._input = model.graph.input[0].name
        graph = onnx.utils.Extractor(model).extract_model([self._input], [LOGITS]).graph
        if unknown := {node.op_type for node in graph.node} - _OPERATORS.keys():
            raise NotImplementedError(f"the operator {min(unknown)} isn't supported")
        self._constants = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
        self._steps = []
        for node in graph.node:
            options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            operator = partial(_OPERATORS[node.op_type], **options)
            self._steps.append((operator, list(node.input), list(node.output)))

    def __call__(self, x: Tensor) -> Tensor:
        values = self._constants | {self._input: x}
        for operator, inputs, outputs in self._steps:
            result = operator(*(values[name] if name else None for name in inputs))
            results = [result] if isinstance(result, Tensor) else result
            values.update(zip(outputs, results, strict=False))
        return values[LOGITS]


def _tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


def _padded(x: Tensor, pads: list[int], value: float = 0) -> Tensor:
    """ONNX lists every start and then every end; PyTorch takes pairs, last axis first."""
    pairs = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return F.pad(x, [pad for pair in reversed(list(pairs)) for pad in pair], value=value)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **o: Any) -> Tensor:
    x = _padded(x, o.get("pads", []))
    return F.conv2d(x, weight, bias, o.get("strides", 1), 0, o.get("dilations", 1), o["group"])


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **o: Any
) -> Tensor:
    is_causal = bool(o.get("is_causal"))
    return F.scaled_dot_product_attention(
        query, key, value, mask, 0, is_causal, scale=o.get("scale")
    )


def _window(o: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_size": o["kernel_shape"],
        "stride": o.get("strides", 1),
        "padding": o.get("pads", [0, 0])[:2],
        "ceil_mode": bool(o.get("ceil_mode")),
    }


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **o: Any) -> Tensor:
    product = (a.T if o.get("transA") else a) @ (b.T if o.get("transB") else b)
    product = product.mul(o.get("alpha", 1))
    return product if c is None else product.add(c, alpha=o.get("beta", 1))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axes: Tensor | None = None, keepdims: int = 1, **_: Any) -> Tensor:
        dims = list(range(x.ndim)) if axes is None else axes.tolist()
        return function(x, dim=dims, keepdim=bool(keepdims))

    return operator


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())])


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        end = min(int(ends[i]), x.shape[axis])  # "to the end" is the largest int64
        index[axis] = slice(int(starts[i]), end, 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    dims = sorted(axis % (x.ndim + axes.numel()) for axis in axes.flatten().tolist())
    return reduce(torch.unsqueeze, dims, x)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Add", "Erf", "Exp", "Greater", "Less", "Log", "MatMul", "Mul", "Neg"),
            *("Pow", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh", "Where"),
        )
    },
    "And": torch.logical_and,
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "Attention": _attend,
    "AveragePool": lambda x, **o: F.avg_pool2d(
        x, count_include_pad=bool(o.get("count_include_pad")), **_window(o)
    ),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "Cast": lambda x, to, **_: x.to(_TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value: _tensor(value),
    "Conv": _convolve,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Einsum": lambda *parts, equation: torch.einsum(equation.decode(), *parts),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": lambda x, index, axis=0: x[(*[slice(None)] * (axis % x.ndim), index)],
    "Gelu": lambda x, approximate=b"none": F.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, scale, bias=None, axis=-1, epsilon=1e-5, **_: F.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": lambda x, **o: F.max_pool2d(x, **_window(o)),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Not": torch.logical_not,
    "Pad": lambda x, pads, value=None, **_: _padded(x, pads.tolist(), float(value or 0)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **o: x.square().sum(**o)),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "TopK": lambda x, k, axis=-1, largest=1, **_: x.topk(int(k), axis, bool(largest)),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
