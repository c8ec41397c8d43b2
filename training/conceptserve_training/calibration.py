"""Temperature scaling (Guo et al., 2017)."""

import math

import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of the logits that best predicts held-out labels.

    A small validation set often has no mistakes, which would send the temperature to zero. So the
    targets allow for one mistake in n + 2, by Laplace's rule of succession, given to the runner-up.
    """
    logits = logits.double()
    doubt = 1 / (len(labels) + 2)
    rivals = logits.scatter(1, labels[:, None], -math.inf).argmax(1)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return float(
            (1 - doubt) * F.cross_entropy(scaled, labels) + doubt * F.cross_entropy(scaled, rivals)
        )

    return math.exp(minimize_scalar(loss, bounds=(-6, 6), method="bounded").x)
