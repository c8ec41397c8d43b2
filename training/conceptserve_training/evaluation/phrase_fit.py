"""How well concepts from phrases fit the labels that a model made, and agree with true labels."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from conceptserve.errors import InvalidInputError, quoted
from conceptserve_training import progress
from conceptserve_training.targets.auc import auc


def correlations(scores: Tensor, labels: Tensor) -> Tensor:
    """Of each column of examples × phrases. It is 0 where either never varies."""
    return F.cosine_similarity(scores - scores.mean(0), labels - labels.mean(0), dim=0)


def well_fitted(phrases: Sequence[str], fits: Tensor, min_fit: float) -> Tensor:
    """A mask of the phrases to keep. It reports the others."""
    kept = fits >= min_fit
    if not kept.any():
        raise InvalidInputError(
            f"no phrase could be fitted: the best, {quoted(phrases[int(fits.argmax())])}, has a "
            f"validation correlation of {float(fits.max()):.2f}; expected min_fit={min_fit:g} or "
            "more. Use phrases that tell the examples apart, add data, or lower min_fit"
        )
    pairs = zip(phrases, fits.tolist(), kept.tolist(), strict=True)
    if dropped := [f"\n  {fit:5.2f}  {phrase}" for phrase, fit, keep in pairs if not keep]:
        progress.say(
            f"Dropping {len(dropped)} of {len(phrases)} phrases, whose validation correlation "
            f"with the model's labels is under min_fit={min_fit:g}:{''.join(dropped)}"
        )
    return kept


def agreement(phrases: Sequence[str], scores: Tensor, truth: Tensor) -> dict[str, float]:
    """The AUC of each phrase whose true labels include both yes and no, and their mean."""
    areas = zip(phrases, auc(scores, truth).tolist(), strict=True)
    figures = {f"phrase_auc/{phrase}": area for phrase, area in areas if not math.isnan(area)}
    return figures | {"mean_phrase_auc": sum(figures.values()) / len(figures)} if figures else {}
