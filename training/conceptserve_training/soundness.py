"""Signs that training has failed, though it ran to its end."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from conceptserve.errors import ConceptServeError
from conceptserve_training import progress
from conceptserve_training.data.feed import Feed
from conceptserve_training.family import Family

_FEWEST = 30  # validation examples, to be sure of a failure
_LEAST_GAIN = 2  # nats over the classes' frequencies: what luck gives one time in twenty
_SAME = 0.02  # of the distance between examples


class ChanceError(ConceptServeError):
    """The model has learned nothing."""


def require_learning(model: Family, feed: Feed, checkpoint: Path) -> None:
    """A model that ranks a rare class well has learned, even if it never predicts that class."""
    labels, logits = feed.labels("val"), feed.collect("val", model) / model.temperature
    counts = feed.labels("train").bincount(minlength=logits.shape[1])
    prior = float(-(counts / counts.sum()).log()[labels].mean())
    guessing = float((labels == counts.argmax()).double().mean())
    accuracy = float((logits.argmax(1) == labels).double().mean())
    noise = 2 * math.sqrt(guessing * (1 - guessing) / len(labels))
    gain = len(labels) * (prior - float(F.cross_entropy(logits, labels)))
    if accuracy > guessing + noise or gain > _LEAST_GAIN:
        return
    message = (
        f"The model is stuck at chance: {accuracy:.1%} on validation data, where always "
        f"answering {model.task.classes[int(counts.argmax())]!r} gives {guessing:.1%}. Check that "
        "the labels belong to their examples; then try more data or epochs, another learning "
        "rate, or another family"
    )
    if len(labels) < _FEWEST:
        progress.warn(f"{message}.")
        return
    raise ChanceError(f"{message}. To have it all the same: conceptserve export {checkpoint}")


def warn_of_collapse(prototypes: Tensor, examples: Tensor, remedy: str) -> None:
    """Both are rows in the same space. They have collapsed if over half repeat an earlier one."""
    reach = _SAME * (2 * examples.double().var(0).sum()).sqrt() + 1e-6
    repeats = (torch.cdist(prototypes.double(), prototypes.double()) <= reach).tril(-1).any(1)
    if 2 * (count := int(repeats.sum())) > len(prototypes):
        progress.warn(
            f"The prototypes have collapsed: {count} of {len(prototypes)} repeat another. {remedy}"
        )
