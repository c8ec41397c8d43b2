"""A linear probe on the features that a model's concepts are computed from."""

import warnings
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from conceptserve_training import progress
from conceptserve_training.family import Family
from conceptserve_training.inputs.feed import Feed

_MAX_LOGITS = 5_000_000  # examples × classes; above this, the probe takes longer than training


def probe_scores(model: Family, feed: Feed) -> dict[str, float]:
    """Logistic or ridge regression's score on each held-out split. Validation picks its penalty."""
    splits = feed.dataset.splits
    rows = {name: feed.sample(name) for name in splits}
    if not model.has_probe or len(rows["train"]) * len(feed.dataset.classes) > _MAX_LOGITS:
        return {}
    features = {
        name: feed.collect(name, model.probe_features, indices=rows[name]).cpu().numpy()
        for name in splits
    }
    scaler = StandardScaler().fit(features["train"])
    x = {name: scaler.transform(features[name]) for name in splits}
    labels = {name: splits[name].labels[rows[name].numpy()] for name in splits}
    target, problems = model.target, model.target.problems(labels["train"])
    if any(len(np.unique(own)) < 2 for own in problems):
        return {}

    def scores(penalty: float) -> dict[str, float]:
        probes = [_probe(penalty, own).fit(x["train"], own) for own in problems]
        found: dict[str, float] = {}
        for name in feed.held_out:
            each = [_scores(probe, x[name], len(target.classes)) for probe in probes]
            logits = torch.from_numpy(target.as_logits(np.hstack(each)))
            found[name] = target.validate(logits, torch.from_numpy(labels[name]))[0]
        return found

    with (
        progress.bar("linear probe"),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        best = max(map(scores, (1, 10, 100)), key=lambda found: found["val"])
    return {f"{name}_probe_{target.score_key}": score for name, score in best.items()}


def _probe(penalty: float, labels: np.ndarray) -> Any:
    if labels.dtype.kind == "f":
        return Ridge(10 * penalty)
    return LogisticRegression(C=1 / penalty, max_iter=200)


def _scores(probe: Any, x: np.ndarray, classes: int) -> np.ndarray:
    scores: np.ndarray = x @ np.atleast_2d(probe.coef_).T + probe.intercept_
    if scores.shape[1] in (1, classes):
        return scores
    whole = np.full((len(x), classes), scores.min() - 1)  # a sample may lack a rare class
    whole[:, probe.classes_] = scores
    return whole
