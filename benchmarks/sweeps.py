"""Sweeps of a penalty's strength. Their many models are measured in PyTorch, and not exported.

reproduce.py runs them. This is `senn` on the COMPAS rating, over five folds of all 6,172 rows:

    robustness            0      0.01   0.1    1      10
    accuracy              75.6%  75.7%  75.5%  75.1%  75.2%
    Lipschitz estimate    0.189  0.146  0.065  0.012  0.001

This is the served `tree`'s mean path length and accuracy, over seeds 0 to 2:

    strength   0           0.1         0.3         0.6         1           2
    Parabola   4.2, 95.2%  3.5, 94.9%  3.5, 94.9%  3.6, 94.7%  3.6, 94.8%  3.1, 93.2%
    Adult      6.5, 85.7%  4.9, 84.7%  3.5, 82.2%  2.4, 80.2%  2.8, 79.6%  2.7, 78.0%

This is each method's most accurate setting on validation data, within a limit on the mean path
length. A dash means that, for some seed, no setting met the limit. Only the plain tree's settings
include `max_depth` and `pruning`.

    data, limit   tree regularisation   L1           L2           plain tree
    Parabola, 3   -                     1.0, 76.8%   1.3, 76.0%   2.8, 93.7%
    Parabola, 4   3.5, 94.9%            3.7, 94.8%   3.7, 95.4%   3.1, 94.1%
    Adult, 3      2.4, 80.2%            0, 76.4%     0, 76.4%     3.0, 84.5%
    Adult, 5      4.2, 82.6%            0, 76.4%     3.0, 80.3%   4.6, 85.3%
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from conceptserve_training.data.dataset import Dataset, Source
from conceptserve_training.exporting.probe import probe_scores
from conceptserve_training.families.senn import Senn, SennRecipe
from conceptserve_training.families.tree import Tree, TreeRecipe
from conceptserve_training.family import Family
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop.baseline import baseline_metrics
from conceptserve_training.loop.preparation import prepare
from conceptserve_training.loop.trainer import fit
from conceptserve_training.targets.classification import accuracy

Figures = dict[str, float]

TREE_STRENGTHS = (0, 0.03, 0.1, 0.3, 0.6, 1, 2)
NORM_STRENGTHS = {"l1": np.geomspace(1e-3, 0.05, 12), "l2": np.geomspace(3e-3, 0.3, 12)}
PATH_LENGTHS = (2, 2.5, 3, 4, 5)
ROBUSTNESS = (0, 0.01, 0.1, 1, 10)
FOLDS = 5


def variant(model: Family, dataset: Dataset, **settings: object) -> Figures:
    """Trains the model's family again with these settings changed."""
    recipe = model.recipe.model_copy(update=settings)
    torch.manual_seed(recipe.seed)
    model = type(model)(model.task, recipe)
    feed = Feed(model, dataset, recipe)
    fit(model, feed)
    figures = model.diagnose(feed)
    for split in feed.held_out:
        logits, labels = feed.collect(split, model).cpu(), feed.labels(split).cpu()
        figures[f"{split}_accuracy"] = accuracy(logits, labels)
        figures[f"{split}_auc"] = roc_auc_score(labels, logits.diff()[:, 0])  # of two classes
    return figures


def show_means(title: str, runs: Sequence[Figures], keys: Sequence[str]) -> None:
    figures = ", ".join(f"{key} {mean(run[key] for run in runs):.4f}" for key in keys)
    print(f"{title}: {figures}", flush=True)


def trees(sources: dict[int, Source]) -> None:
    """Every figure is a mean over `sources`, which are by seed."""
    candidates = {"tree": [{"strength": strength} for strength in TREE_STRENGTHS]}
    for norm, strengths in NORM_STRENGTHS.items():
        candidates[norm] = [{"regulariser": norm, "strength": s} for s in (0, *strengths)]
    candidates["plain"] = [
        {"network": False, "max_depth": depth, "pruning": pruning}
        for depth in (1, 2, 3, 4, 5, 10)
        for pruning in (1e-3, 3e-3, 1e-2, 3e-2)
    ]
    runs: dict[str, list[list[Figures]]] = defaultdict(list)  # by method: seeds × candidates
    black_boxes = []
    for seed, source in sources.items():
        model, dataset = prepare(Tree, TreeRecipe(seed=seed), source)
        black_boxes.append(baseline_metrics(model, dataset))
        for method, each in candidates.items():
            runs[method].append([variant(model, dataset, **settings) for settings in each])

    show_means("black box", black_boxes, ["test_baseline_accuracy"])
    keys = ["test_path_length", "test_accuracy", "test_network_auc", "test_network_agreement"]
    for method in ("tree", "l1", "l2"):
        for settings, by_seed in zip(
            candidates[method], zip(*runs[method], strict=True), strict=True
        ):
            show_means(f"{method}, λ = {settings['strength']:.2g}", by_seed, keys)
    for limit in PATH_LENGTHS:
        for method, by_seed in runs.items():
            for measure in ("accuracy", "auc" if method == "plain" else "network_auc"):
                best = [best_within(limit, each, measure) for each in by_seed]
                if all(best):
                    keys = ["test_path_length", f"test_{measure}"]
                    show_means(f"at most {limit} conditions, {method}", best, keys)


def best_within(limit: float, runs: list[Figures], measure: str) -> Figures:
    """Chosen on validation data. Empty if no run is that short."""
    short = [run for run in runs if run["val_path_length"] <= limit]
    return max(short, key=lambda run: run[f"val_{measure}"], default={})


def robustness(source: Source, recipe: SennRecipe) -> None:
    """Over stratified folds, so that every row is a test row once."""
    labels = [example.label for example in source.examples]
    runs, rivals = defaultdict(list), []
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=recipe.seed)
    for _, held_out in folds.split(labels, labels):
        examples = list(source.examples)
        for index in held_out:
            examples[index] = replace(examples[index], split="test")
        model, dataset = prepare(Senn, recipe, replace(source, examples=examples))
        logistic = probe_scores(model, Feed(model, dataset, recipe))["test_probe_accuracy"]
        rivals.append(baseline_metrics(model, dataset) | {"logistic_regression": logistic})
        for strength in ROBUSTNESS:
            runs[strength].append(variant(model, dataset, robustness=strength))
    show_means("others", rivals, ["test_baseline_accuracy", "logistic_regression"])
    keys = ["test_accuracy", "val_relevance_lipschitz", "val_relevance_gradient_share"]
    for strength, by_fold in runs.items():
        show_means(f"λ = {strength}", by_fold, keys)
