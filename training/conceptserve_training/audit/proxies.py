"""Finding what a model reads that could stand in for a protected column."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from conceptserve.inputs.bins import Bins
from conceptserve.runtime.cores import usable_cores
from conceptserve.tables.cells import canonical
from conceptserve_training.audit.groups import Groups
from conceptserve_training.audit.subject import Subject
from conceptserve_training.targets.ranking import ranking_scores

_SHOWN = 5
_MIN_ASSOCIATION = 0.1
_MIN_FOUND = 10  # examples; among thousands of rarer words, some always match a small group
_MIN_EXAMPLES, _MAX_EXAMPLES = 30, 3000


@dataclass(frozen=True)
class Proxy:
    association: float  # Cramér's V with the groups, from 0 to 1
    weight: float | None  # its share of all absolute contributions, if terms have columns


@dataclass(frozen=True)
class Proxies:
    """The candidates are a table model's other columns, or else the concepts in use."""

    strongest_association: float
    auc: float | None  # of a forest that predicts each group from all the candidates
    strongest: dict[str, Proxy]


def find_proxies(subject: Subject, groups: Groups) -> Proxies | None:
    names, values, levels, weights = _candidates(subject)
    others = [i for i, name in enumerate(names) if canonical(name) != canonical(groups.column)]
    if not others or len(values) < _MIN_EXAMPLES:
        return None
    found = {names[i]: Proxy(association(levels[i], groups.members), weights[i]) for i in others}
    ranked = sorted(found.items(), key=lambda pair: -pair[1].association)[:_SHOWN]
    return Proxies(
        strongest_association=ranked[0][1].association,
        auc=_recoverability(values[:_MAX_EXAMPLES, others], groups.members[:_MAX_EXAMPLES]),
        strongest={name: one for name, one in ranked if one.association >= _MIN_ASSOCIATION},
    )


def association(first: np.ndarray, second: np.ndarray) -> float:
    """Cramér's V with Bergsma's (2013) correction, so that many levels don't inflate it."""
    rows, columns = (np.unique(one, return_inverse=True)[1] for one in (first, second))
    table, count = np.zeros((rows.max() + 1, columns.max() + 1)), len(rows)
    np.add.at(table, (rows, columns), 1)
    expected, freedoms = np.outer(table.sum(1), table.sum(0)) / count, np.array(table.shape) - 1
    excess = (np.square(table - expected) / expected).sum() / count - freedoms.prod() / (count - 1)
    most = (freedoms - freedoms**2 / (count - 1)).min()
    return float(np.sqrt(np.clip(excess / most, 0, 1))) if most > 0 else 0.0


def _candidates(
    subject: Subject,
) -> tuple[list[str], np.ndarray, list[np.ndarray], Sequence[float | None]]:
    """Their names, their values as examples × candidates, each one's bins, and their weights."""
    concepts, sizes = subject.manifest.concepts, np.abs(subject.contributions).sum(0, np.float64)
    shares = sizes / (sizes.sum() or 1)
    if not subject.columns:
        used = np.flatnonzero(subject.in_use & ((subject.activations != 0).sum(0) >= _MIN_FOUND))
        values = subject.activations[:, used]
        levels = [_deciles(own).searchsorted(own, "right") for own in values.T]
        return [concepts[i].name for i in used], values, levels, shares[used].tolist()
    values, weights = subject.data.inputs[:], np.zeros(len(subject.columns))
    for concept, share in zip(concepts, shares, strict=True):
        weights[list(concept.columns)] += share / max(len(concept.columns), 1)
    levels = [
        Bins(index, column, _deciles(values[:, index])).of(values[:, index])
        for index, column in enumerate(subject.columns)
    ]
    known = weights.tolist() if any(one.columns for one in concepts) else [None] * len(weights)
    return [column.name for column in subject.columns], values, levels, known


def _deciles(values: np.ndarray) -> np.ndarray:
    """The second lowest value is a cut too, or a column that is mostly zero would have one bin."""
    cuts = np.quantile(values, np.arange(1, 10) / 10, method="higher")
    return np.union1d(cuts, np.unique(values)[1:2])


def _recoverability(values: np.ndarray, members: np.ndarray) -> float | None:
    """The out-of-bag AUC of each group against the rest, averaged by their sizes."""
    forest = RandomForestClassifier(
        100, min_samples_leaf=3, oob_score=True, random_state=0, n_jobs=usable_cores()
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about tiny groups
        forest.fit(values, members)
    total = 0.0
    for group, scores in zip(forest.classes_, forest.oob_decision_function_.T, strict=True):
        if (area := ranking_scores(scores, members == group)["auc"]) is None:
            return None
        total += area * float((members == group).mean())
    return total
