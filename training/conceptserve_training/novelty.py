"""How far an input lies from the training data, as a part of the served graph.

It is the squared Mahalanobis distance to the nearest class's mean (Lee et al., 2018), under one
covariance for all classes. That has a few principal axes and one variance for the rest, since a few
hundred photos can't give more.
"""

import torch
import torch.nn.functional as F
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from conceptserve_training.family import Evidence
from conceptserve_training.networks.distances import squared_distances
from conceptserve_training.networks.scaling import TableScaling

_AXES = 64
_FLOOR = 0.01  # of the mean variance: one-hot columns leave directions that have none


class Novelty(nn.Module):
    axes: Tensor  # width × axes
    damping: Tensor  # axes: the share of each that whitening takes away
    scale: Tensor
    centre: Tensor  # width
    means: Tensor  # classes × width, whitened

    def __init__(self, scaling: nn.Module) -> None:
        super().__init__()
        self.table = scaling if isinstance(scaling, TableScaling) else None
        for name in ("axes", "damping", "scale", "centre", "means"):
            self.register_buffer(name, torch.empty(0))

    def features(self, raw: Tensor, evidence: Evidence) -> Tensor:
        """For a table all its columns, since a network may learn to ignore some."""
        if self.table:
            scaled: Tensor = self.table(raw)
            return scaled
        if evidence.features is None:
            return evidence.activations
        return F.normalize(evidence.features, dim=1)  # their length says little of the picture

    def fit(self, features: Tensor, labels: Tensor) -> None:
        self.centre = features.mean(0)
        classes, members = labels.unique(return_inverse=True)
        means = torch.stack([features[labels == label].mean(0) for label in classes])
        scatter = (features - means[members]).double().cpu().numpy() / len(features) ** 0.5
        count = min(_AXES, features.shape[1], max(len(features) // 4, 1))
        _, deviations, axes = randomized_svd(scatter, count, random_state=0)
        total, width = (scatter**2).sum(), features.shape[1]
        rest = (total - (deviations**2).sum()) / max(width - count, 1)
        usual = max(rest, _FLOOR * total / width, 1e-8) ** 0.5
        self.axes = features.new_tensor(axes.T).contiguous()
        self.damping = features.new_tensor(1 - usual / deviations.clip(min=usual))
        self.scale = features.new_tensor(1 / (usual * width**0.5))
        self.means = self._whitened(means)

    def forward(self, raw: Tensor, evidence: Evidence) -> Tensor:
        if evidence.novelty is not None:
            return evidence.novelty
        x = self._whitened(self.features(raw, evidence))
        nearest = self.means.index_select(0, squared_distances(x, self.means).argmin(1))
        return (x - nearest).square().sum(1)  # again, since that form loses digits near zero

    def _whitened(self, features: Tensor) -> Tensor:
        x = features - self.centre
        return (x - (x @ self.axes * self.damping) @ self.axes.T) * self.scale
