"""How far an input lies from the training data, as a part of the served graph.

It is the squared Mahalanobis distance to the nearest class mean (Lee et al., 2018), with one
covariance for all classes. A few hundred photos are too few to estimate a full covariance, so it
is modelled as a few principal axes and a single variance for all other directions.

A blank in a column that had blanks in training is given whichever value makes the row most typical.
A blank in any other column is unfamiliar, and so is a row that is over half blank.

A tuned encoder puts almost any text near some class. So a text's distance is added to how unusual
its tokens are, each in units of its spread in training. The tokens count twice, since they tell
subjects apart better.
"""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from conceptserve.bundle.manifest import TableSpec, TextSpec
from conceptserve.inputs.rows import NO_CATEGORY
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.family import Evidence, Family
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.networks.distances import squared_distances
from conceptserve_training.networks.scaling import TableScaling
from conceptserve_training.networks.surprise import Surprise

_AXES = 64
# Each axis also excuses a foreign picture's distance along it, so only the best estimated are used.
_PHOTOS_PER_AXIS = 100
_TOKENS_WEIGHT = 2
_FLOOR = 0.01  # of the mean variance, since one-hot columns leave directions with no variance


class Novelty(nn.Module):
    axes: Tensor  # width × axes
    damping: Tensor  # axes: the share of each that whitening takes away
    scale: Tensor
    centre: Tensor  # width
    means: Tensor  # classes × width, whitened
    precisions: Tensor  # width: the diagonal of the inverse covariance

    def __init__(self, model: Family) -> None:
        super().__init__()
        spec = model.task.spec
        self.table = _TableBlanks(spec) if isinstance(spec, TableSpec) else None
        self.surprise = Surprise(spec) if isinstance(spec, TextSpec) else None
        self._is_for_photos = input_kind(spec).is_large
        for name in ("axes", "damping", "scale", "centre", "means", "precisions"):
            self.register_buffer(name, torch.empty(0))

    def features(self, raw: Tensor, evidence: Evidence) -> Tensor:
        """Uses an input's columns if it has any, since a network may learn to ignore some."""
        if self.table:
            scaled: Tensor = self.table.scaling(raw)
            return scaled
        if evidence.features is None:
            return evidence.activations
        return F.normalize(evidence.features, dim=1)  # only their direction is informative

    def blanks(self, raw: Tensor) -> Tensor:
        """N × a table's columns: 1 for each missing cell."""
        blanks: Tensor = self.table(raw) if self.table else raw.new_zeros(len(raw), 0).float()
        return blanks

    def limit_blanks(self, blanks: Tensor, threshold: float) -> None:
        """From now on, blanks unlike these of the training rows exceed the threshold."""
        if self.table:
            usual = max(
                float(blanks.sum(1).quantile(0.99, interpolation="higher")), blanks.shape[1] // 2
            )
            had_any = (blanks.sum(0) + self.table.excused) > 0
            self.table.costs = threshold * torch.where(had_any, 1 / (usual + 0.5), 2)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        self.centre = features.mean(0)
        classes, members = labels.unique(return_inverse=True)
        means = torch.stack([features[labels == label].mean(0) for label in classes])
        scatter = (features - means[members]).double().cpu().numpy() / len(features) ** 0.5
        each = _PHOTOS_PER_AXIS if self._is_for_photos else 4
        count = min(_AXES, features.shape[1], max(len(features) // each, 1))
        _, deviations, axes = randomized_svd(scatter, count, random_state=0)
        total, width = (scatter**2).sum(), features.shape[1]
        rest = (total - (deviations**2).sum()) / max(width - count, 1)
        usual = max(rest, _FLOOR * total / width, 1e-8) ** 0.5
        self.axes = features.new_tensor(axes.T).contiguous()
        self.damping = features.new_tensor(1 - usual / deviations.clip(min=usual))
        self.scale = features.new_tensor(1 / (usual * width**0.5))
        self.means = self._whitened(means)
        shrunk = self.axes.square() @ (1 - (1 - self.damping).square())
        self.precisions = (1 - shrunk).clamp(min=1e-6)

    def fit_surprise(self, inputs: DiskArray, rows: np.ndarray, features: Tensor) -> None:
        """Call after `fit`. `features` are those of these rows of the training inputs."""
        if self.surprise:
            self.surprise.fit(inputs)
            texts = (torch.from_numpy(inputs[[row]]).to(features.device) for row in rows)
            own = torch.cat(list(map(self.surprise, texts))).std(correction=0).clamp(min=0.1)
            spread = self._gaps(features).square().sum(1).std(correction=0).clamp(min=0.01)
            self.surprise.surprises *= _TOKENS_WEIGHT * spread / own

    def forward(self, raw: Tensor, evidence: Evidence) -> Tensor:
        if evidence.novelty is not None:
            return evidence.novelty
        gaps = self._gaps(self.features(raw, evidence))
        if self.surprise:
            surprise: Tensor = self.surprise(raw)
            return gaps.square().sum(1) + surprise
        if not self.table:
            return gaps.square().sum(1)
        blanks = self.table(raw)
        if self.table.had_blanks:
            # One step of descent on the missing features. For one missing number it is exact.
            free = (blanks * self.table.excused).index_select(1, self.table.scaling.columns)
            step = self._stretched(free * self._stretched(gaps) / self.precisions)
            size = (gaps * step).sum(1, keepdim=True) / step.square().sum(1, keepdim=True).clamp(
                min=1e-20
            )
            gaps = gaps - size * step
        return gaps.square().sum(1).maximum(blanks @ self.table.costs)

    def _gaps(self, features: Tensor) -> Tensor:
        """From the nearest class mean. `squared_distances` itself is imprecise near zero."""
        x = self._whitened(features)
        return x - self.means.index_select(0, squared_distances(x, self.means).argmin(1))

    def _whitened(self, features: Tensor) -> Tensor:
        return self._stretched(features - self.centre)

    def _stretched(self, x: Tensor) -> Tensor:
        return (x - (x @ self.axes * self.damping) @ self.axes.T) * self.scale


class _TableBlanks(nn.Module):
    """From a table's rows to 1 for each missing cell."""

    blank: Tensor  # columns
    excused: Tensor  # columns: 1 if training had blanks there
    costs: Tensor  # columns: what a blank adds to the least novelty that a row can have

    def __init__(self, spec: TableSpec) -> None:
        super().__init__()
        self.had_blanks = any(column.blanks for column in spec.columns)
        self.register_buffer("excused", torch.tensor([c.blanks > 0 for c in spec.columns]).float())
        self.register_buffer("costs", torch.zeros(len(spec.columns)))
        plain = [column.model_copy(update={"blanks": 0}) for column in spec.columns]
        self.scaling = TableScaling(spec.model_copy(update={"columns": tuple(plain)}))
        blank = [NO_CATEGORY if column.categories else column.mean for column in spec.columns]
        self.register_buffer("blank", torch.tensor(blank, dtype=torch.float32))

    def forward(self, raw: Tensor) -> Tensor:
        return (raw == self.blank).float()
