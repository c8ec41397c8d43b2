"""A linear head in which weights that aren't needed are exactly zero."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import Bounds, minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from conceptserve_training.targets.target import Target

Part = tuple[Tensor, Tensor, Tensor | None]  # activations, with their labels and any weights
Parts = Callable[[], Iterable[Part]]

_RIDGE = 0.05


def fit_sparse_head(
    activations: Tensor,
    labels: Tensor,
    penalties: Tensor,
    *,
    signed: bool | Tensor,
    target: Target,
    weights: Tensor | None = None,
    ridge: float = _RIDGE,
) -> tuple[Tensor, Tensor]:
    """Minimises the loss + Σ penalties × |weights|. Returns the weights and a centred bias.

    `penalties` is classes × concepts. Each weight is written as a non-negative part minus, if
    `signed`, a second one. That makes the L1 term smooth, and L-BFGS-B leaves unneeded parts
    exactly at zero. The L2 penalty, `ridge` / examples, spreads weight over correlated concepts.
    `signed` may instead give each weight the only sign that it can have.
    """
    x, labels = activations.cpu().double(), labels.cpu()
    mean = x.mean(0)
    whole = [(x - mean, labels, weights if weights is None else weights.cpu())]
    start = torch.zeros_like(penalties), penalties.new_zeros(len(penalties))
    head, bias = _minimise(
        lambda: whole, len(x), mean, start, penalties, target, signed, ridge, 300
    )
    return head.to(activations), bias.to(activations)


def refine_sparse_head(
    parts: Parts,
    count: int,
    mean: Tensor,
    start: tuple[Tensor, Tensor],
    penalties: Tensor,
    target: Target,
) -> tuple[Tensor, Tensor]:
    """Continues a signed head's fit from a sample to all `count` examples, read in parts.

    `mean` is the sample's. A weight with an infinite penalty stays zero.
    """
    mean = mean.cpu().double()

    def centred() -> Iterable[Part]:
        return ((x.cpu() - mean, y.cpu(), w if w is None else w.cpu()) for x, y, w in parts())

    weights, bias = _minimise(centred, count, mean, start, penalties, target, True, _RIDGE, 60)
    return weights.to(start[0]), bias.to(start[1])


def _minimise(
    parts: Parts,  # with `mean` subtracted, which decouples the weights from the bias
    count: int,
    mean: Tensor,
    start: tuple[Tensor, Tensor],
    penalties: Tensor,
    target: Target,
    signed: bool | Tensor,
    ridge: float,
    steps: int,
) -> tuple[Tensor, Tensor]:
    classes, concepts = penalties.shape
    if isinstance(signed, Tensor):
        signs = signed.cpu().double()[None]
    else:
        signs = torch.tensor([1.0, -1.0] if signed else [1.0]).double()[:, None, None]
    excluded, penalties = penalties.cpu().isinf(), penalties.cpu().double().nan_to_num(posinf=0)

    def unpack(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sides = vector[classes:].view(len(signs), classes, concepts)
        return sides, (signs * sides).sum(0), vector[:classes]

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector = torch.tensor(point, requires_grad=True)
        sides, weights, bias = unpack(vector)
        loss = (penalties * sides).sum() + ridge / count * weights.square().sum()
        total, gradient = loss.item(), torch.autograd.grad(loss, vector, retain_graph=True)[0]
        for x, labels, shares in parts():
            loss = target.loss(F.linear(x, weights, bias), labels, shares) * (len(x) / count)
            total += loss.item()
            gradient += torch.autograd.grad(loss, vector, retain_graph=True)[0]
        return total, gradient.numpy()

    weights, bias = (tensor.cpu().double() for tensor in start)
    first = torch.cat([bias + weights @ mean, (signs * weights).clamp(min=0).flatten()]).numpy()
    free = np.full(classes, np.inf)
    highest = np.tile(np.where(excluded, 0, np.inf).ravel(), len(signs))
    with threadpool_limits(1, "blas"):  # SciPy's idle threads would compete with PyTorch's
        solution = minimize(
            objective,
            first,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(np.append(-free, np.zeros_like(highest)), np.append(free, highest)),
            options={"maxiter": steps},
        )
    _, weights, bias = unpack(torch.tensor(solution.x))
    return weights, target.centred(bias - weights @ mean)
