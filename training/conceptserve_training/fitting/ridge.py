"""A linear head with an L2 penalty, on sparse features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conceptserve_training.targets.target import Target

_PENALTIES = [30 / 3**power for power in range(9)]  # on the summed loss
_STEPS = 60


def best_ridge_fit(
    features: Sequence[Any],
    labels: Sequence[Tensor],
    shares: Sequence[Tensor | None],
    target: Target,
) -> tuple[np.ndarray, np.ndarray]:
    """The weights, classes × features, and the bias.

    Each sequence has the training split's, then validation's. The penalty is lowered until the
    validation loss stops falling.
    """
    (train, val), classes = (matrix.astype(np.float32) for matrix in features), len(target.classes)
    weights, bias = torch.zeros(train.shape[1], classes), torch.zeros(classes)
    transposed = train.T.tocsr()

    def loss_and_logits(matrix: Any, part: int) -> tuple[Tensor, Tensor]:
        logits = (torch.from_numpy(matrix @ weights.numpy()) + bias).requires_grad_()
        own = shares[part]
        with torch.enable_grad():
            return target.loss(
                logits, labels[part].cpu(), own if own is None else own.cpu()
            ), logits

    def objective() -> float:
        loss, logits = loss_and_logits(train, 0)
        gradient = torch.autograd.grad(loss, logits)[0] * len(logits)
        weights.grad = torch.from_numpy(transposed @ gradient.numpy()) + penalty * weights
        bias.grad = gradient.sum(0)
        return float(loss.item() * len(logits) + penalty / 2 * weights.square().sum())

    best = (np.inf, weights.numpy().T.copy(), bias.numpy().copy())
    for penalty in _PENALTIES:  # noqa: B007, since `objective` reads it
        search = "strong_wolfe"
        optimizer = torch.optim.LBFGS(
            [weights, bias], 1, _STEPS, history_size=8, line_search_fn=search
        )
        optimizer.step(objective)
        if (loss := loss_and_logits(val, 1)[0].item()) >= best[0]:
            break
        best = (loss, weights.numpy().T.copy(), bias.numpy().copy())
    return best[1:]
