"""A linear head in which weights that aren't needed are exactly zero."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import Bounds, minimize
from threadpoolctl import threadpool_limits
from torch import Tensor


def fit_sparse_head(
    activations: Tensor, labels: Tensor, penalties: Tensor, *, signed: bool, ridge: float = 0.05
) -> tuple[Tensor, Tensor]:
    """Minimises cross-entropy + Σ penalties × |weights|. Returns the weights and a centred bias.

    `penalties` is classes × concepts. Each weight is a non-negative part minus, if `signed`, a
    second one. That makes the L1 term smooth, and L-BFGS-B leaves parts exactly on their bound.
    The `ridge`, over the number of examples, shares weight among concepts that agree.
    """
    classes, concepts = penalties.shape
    signs = torch.tensor([1.0, -1.0] if signed else [1.0]).double()
    x, labels, penalties = activations.cpu().double(), labels.cpu(), penalties.cpu().double()
    mean = x.mean(0)
    x = x - mean  # uncouples the weights from the bias, so that it converges in fewer steps

    def unpack(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = vector[classes:].view(len(signs), classes, concepts)
        return parts, (signs[:, None, None] * parts).sum(0), vector[:classes]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            vector = torch.tensor(point, requires_grad=True)
            parts, weights, bias = unpack(vector)
            loss = F.cross_entropy(F.linear(x, weights, bias), labels) + (penalties * parts).sum()
            loss = loss + ridge / len(x) * weights.square().sum()
            return loss.item(), torch.autograd.grad(loss, vector)[0].numpy()

    lowest = np.zeros(classes + len(signs) * classes * concepts)
    lowest[:classes] = -np.inf
    with threadpool_limits(1, "blas"):  # SciPy's idle threads would spin against PyTorch's
        solution = minimize(
            objective,
            np.zeros_like(lowest),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(lowest),
            options={"maxiter": 300},
        )
    _, weights, bias = unpack(torch.tensor(solution.x))
    bias = bias - weights @ mean
    return weights.to(activations), (bias - bias.mean()).to(activations)
