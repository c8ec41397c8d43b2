"""Figures that families choose by and report."""

import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).double().mean())


def accuracy_and_loss(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    return accuracy(logits, labels), float(F.cross_entropy(logits, labels))


def auc(scores: Tensor, truth: Tensor) -> Tensor:
    """The area under the ROC curve of each column. `truth` is 1, 0, or NaN where it is unknown.

    A column without both a 1 and a 0 gets NaN. Unlike scikit-learn's, this takes gaps, and is
    quick enough to call thousands of times.
    """
    unknown_last = scores.double().masked_fill(truth.isnan(), torch.inf)
    ranks = torch.from_numpy(rankdata(unknown_last.cpu().numpy(), axis=0)).to(scores.device)
    positives, negatives = (truth == 1).sum(0), (truth == 0).sum(0)
    wins = (ranks * (truth == 1)).sum(0) - (positives * (positives + 1)).double() / 2
    return wins / (positives * negatives)
