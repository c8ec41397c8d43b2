"""How far a patch lies from the patches of images that have no defect."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_SHRINKAGE = 0.3  # of the mean variance, which is added to every direction's
_UNUSUAL_SHARE = 0.1  # of an image's patches
_SOFTNESS = 0.015  # of the distance at which that share ends
_FAINT = 0.1  # the quantile of the defects' distances below which a patch counts for less


class NormalPatches(nn.Module):
    """One Gaussian for the normal patches, wherever they lie (after Defard et al., 2020)."""

    centre: Tensor  # width
    whitening: Tensor  # width × width
    faint: Tensor  # the distance of a faint defect

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("faint", torch.ones(()))

    def fit(self, batches: Iterable[Tensor]) -> None:
        """Each batch is N × patches × width."""
        count, total = 0, torch.zeros_like(self.centre).double()
        squares = torch.zeros_like(self.whitening).double()
        for batch in batches:
            rows = batch.flatten(0, 1).double()
            count, total, squares = count + len(rows), total + rows.sum(0), squares + rows.T @ rows
        mean = total / count
        variances, axes = torch.linalg.eigh(squares / count - mean.outer(mean))
        added = (_SHRINKAGE * variances.mean()).clamp(min=1e-12)
        self.centre = mean.float()
        self.whitening = (axes / (len(mean) * (variances.clamp(min=0) + added)).sqrt()).float()

    def calibrate(self, distances: Tensor) -> None:
        """`distances` are those of each defective image's most unusual patch."""
        self.faint = distances.quantile(_FAINT).clamp(min=1e-6)

    def forward(self, patches: Tensor) -> Tensor:
        """How each patch differs from the normal ones. Its length is the Mahalanobis distance."""
        return (patches - self.centre) @ self.whitening

    def size(self, distances: Tensor) -> Tensor:
        """1 for a patch that is as far from normal as a defect, and less for a nearer one."""
        return (distances / self.faint).clamp(max=1).sqrt()

    def unusual(self, distances: Tensor) -> Tensor:
        """N × patches: the `size` of each image's farthest patches, and near 0 for the others.

        They are ranked within the image, since a defect on a smooth surface may be nearer to
        normal than a sound patch of a rough one.
        """
        count = min(int(_UNUSUAL_SHARE * distances.shape[1]) + 2, distances.shape[1])
        limit = distances.topk(count, dim=1).values[:, -1:].clamp(min=1e-6)
        return ((distances / limit - 1) / _SOFTNESS).sigmoid() * self.size(distances)
