"""A differentiable estimate of a network's tree path length, from its weights."""

from collections import deque
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Weights = dict[str, Tensor]

_PAIRS = 5  # of opposite variations, measured at each refit
_VARIATION = 0.3
_MEMORY = 60  # measurements
_FIT_STEPS = 20


class Surrogate:
    """A small perceptron, refitted from where it was on measurements made across training.

    The weights that training passes through lie along one line, and say nothing of which way
    would shorten the paths. So each refit also measures variations of the first layer, which is
    where a boundary's angle to the features is set.
    """

    def __init__(self, weights: Weights, measure: Callable[[Weights], float]) -> None:
        self._measure = measure
        self._memory: deque[tuple[Tensor, float]] = deque(maxlen=_MEMORY)
        self._centre, self._scale = _flat(weights).detach(), 1.0
        first = nn.Linear(len(self._centre), 25)
        nn.init.zeros_(first.weight)  # so that it has no slope where nothing was measured
        self._net = nn.Sequential(first, nn.Tanh(), nn.Linear(25, 1), nn.Flatten(0))
        self._net.to(self._centre.device)
        self._optimizer = torch.optim.Adam(self._net.parameters(), weight_decay=1e-4, fused=True)
        self._mean = 0.0

    def __call__(self, weights: Weights) -> Tensor:
        estimate: Tensor = self._net((_flat(weights) - self._centre) / self._scale)[0]
        return self._mean + estimate

    def refit(self, weights: Weights) -> None:
        with torch.no_grad():
            for varied in _variations(weights):
                self._memory.append((_flat(varied), self._measure(varied)))
        inputs = torch.stack([flat for flat, _ in self._memory])
        lengths = inputs.new_tensor([length for _, length in self._memory])
        self._centre, self._mean = inputs.mean(0), float(lengths.mean())
        self._scale = float((inputs - self._centre).norm(dim=1).mean()) / 10
        inputs = (inputs - self._centre) / self._scale
        self._net.requires_grad_(True)
        for _ in range(_FIT_STEPS):
            self._optimizer.zero_grad()
            F.mse_loss(self._net(inputs), lengths - self._mean).backward()
            self._optimizer.step()
        self._net.requires_grad_(False)


def _variations(weights: Weights) -> list[Weights]:
    """The first layer with each feature stretched and shifted, and each weight disturbed."""
    (matrix, w), (offset, b) = list(weights.items())[:2]
    varied = []
    for _ in range(_PAIRS):
        stretch = _VARIATION * (torch.randn_like(w[0]) + torch.randn_like(w))
        shift = _VARIATION * (w @ torch.randn_like(w[0]) / 3 + b.std() * torch.randn_like(b))
        varied += [
            weights | {matrix: w * (sign * stretch).exp(), offset: b + sign * shift}
            for sign in (1, -1)
        ]
    return varied


def _flat(weights: Weights) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in weights.values()])
