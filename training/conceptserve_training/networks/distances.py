"""Distances that export to ONNX, which `torch.cdist` doesn't."""

from torch import Tensor


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """… × N × depth and … × M × depth to … × N × M."""
    lengths = points.square().sum(-1, keepdim=True) + centres.square().sum(-1)[..., None, :]
    return (lengths - 2 * points @ centres.mT).clamp(min=0)
