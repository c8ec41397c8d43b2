"""A linear map under which patches of one class lie close together.

This is regularised linear discriminant analysis, with extra directions that keep the parts of one
object apart. With a few dozen photos a class, gradient descent from a random map overfits long
before it finds as good a one.
"""

import torch
from torch import Tensor

_SHRINKAGE = 0.1  # of the scatter towards a sphere


def discriminant_map(
    patches: Tensor, labels: Tensor, depth: int, class_gain: float
) -> tuple[Tensor, Tensor]:
    """From images × patches × width, returns a centre (width) and a map (depth × width).

    The directions that tell classes apart count `class_gain` times as much as the others.
    """
    width = patches.shape[2]
    images = patches.mean(1)
    classes, members = labels.unique(return_inverse=True)
    means = torch.stack([images[labels == label].mean(0) for label in classes])

    # Whiten what varies between the images of a class: pose, light, background. What varies within
    # an image stays, since that is what keeps a prototype to one part.
    scatter = _covariance(images - means[members])
    sphere = torch.eye(width).to(scatter) * (scatter.trace() / width).clamp(min=1e-12)
    variances, axes = torch.linalg.eigh(scatter.lerp(sphere, _SHRINKAGE))
    whitening = axes / variances.sqrt()

    # Then keep the directions along which classes differ, and next those along which parts do.
    spread = 10 * _covariance(means) + _covariance(patches)
    _, directions = torch.linalg.eigh(whitening.T @ spread @ whitening)
    projection = (whitening @ directions[:, -depth:]).T.flip(0)
    projection[: len(classes) - 1] *= class_gain
    return means.mean(0), (projection / projection.norm(dim=1).mean()).float()


def _covariance(rows: Tensor) -> Tensor:
    return torch.cov(rows.flatten(0, -2).T, correction=0).double()
