"""Whitening a space, and rotating it so that its leading axes follow named concepts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve_training.scoring import auc

_FLOOR = 1e-4  # of the mean variance: a direction with no variance must not be blown up
_FEWEST = 3  # held-out examples with a concept, and without it, for its AUC to count
_RANKED = 2000  # examples, in each split, for an AUC


class Sample(NamedTuple):
    points: Tensor  # N × axes, whitened
    truth: Tensor  # N × concepts: 1, 0, or NaN where it is unknown


def zca(centred: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(torch.cov(centred.double().T, correction=0))
    floor = (_FLOOR * variances.mean()).clamp(min=1e-12)
    whitening: Tensor = axes / variances.clamp(min=floor).sqrt() @ axes.T
    return whitening


def rotation(train: Sample, named: list[int]) -> Tensor:
    """An orthogonal matrix whose leading columns follow the `named` concepts."""
    leading = _nearest_orthonormal(_directions(train)[:, named])
    others = torch.linalg.qr(leading, mode="complete").Q[:, len(named) :]
    return torch.cat([leading, others], dim=1)


def name_axes(train: Sample, val: Sample, min_auc: float) -> list[int]:
    """Concepts that can all have an axis with `min_auc`, on training and on held-out examples.

    Axes are uncorrelated, so concepts that go together spoil each other's. Each round adds the
    concept that leaves the worst axis best.
    """
    directions = _directions(train)
    enough = ((val.truth == 1).sum(0) >= _FEWEST) & ((val.truth == 0).sum(0) >= _FEWEST)
    samples = [(sample, -(-len(sample.points) // _RANKED)) for sample in (train, val)]

    def worst(named: list[int]) -> float:
        axes = _nearest_orthonormal(directions[:, named])
        areas = [auc(s.points[::step] @ axes, s.truth[::step, named]) for s, step in samples]
        return float(torch.cat(areas).nan_to_num().min())

    named: list[int] = []
    candidates: list[int] = enough.nonzero()[:, 0].tolist()
    while True:
        areas = {candidate: worst([*named, candidate]) for candidate in candidates}
        candidates = [candidate for candidate in candidates if areas[candidate] >= min_auc]
        if not candidates:
            return sorted(named)
        named.append(max(candidates, key=areas.__getitem__))
        candidates.remove(named[-1])


def _directions(train: Sample) -> Tensor:
    """Axes × concepts: from the mean of the examples without each concept to those with it."""
    present, absent = (F.normalize((train.truth == v).double(), p=1, dim=0) for v in (1, 0))
    return F.normalize(train.points.T @ (present - absent), dim=0)


def _nearest_orthonormal(directions: Tensor) -> Tensor:
    """The solution of the orthogonal Procrustes problem."""
    u, _, vh = torch.linalg.svd(directions, full_matrices=False)
    nearest: Tensor = u @ vh
    return nearest
