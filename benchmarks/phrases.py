"""Measures concepts from phrases against true labels, with unrelated phrases as the control.

    python -m benchmarks.phrases cub20 cub20/labels.csv --class-concepts cub20/class_concepts.csv
    python -m benchmarks.phrases wbcatt wbcatt/labels.csv

The first argument names a list in phrase_lists/. Every figure is on the test split, except for the
labeller's own, which is on the training and validation splits that it scored.

The results are of the PyTorch model on an AMD EPYC, with the default frozen backbone and no
augmentation. A model wrote the phrases from the attributes' names, and they weren't reworded
afterwards. The labeller takes about 0.2 s a picture on one core.

- The errors are SigLIP's. Its own labels have a mean AUC of 0.80 on the birds and 0.65 on the
  cells. So `min_fit` can't find a wrong name: the grey bill's concept correlates 0.87 with them.
- 24 of the birds' phrases reach 0.9, and 6 are under chance. For the cells those are 1 and 3.
- The birds' labels are by species, and a bird with a blue back usually has blue wings. So a high
  AUC doesn't show that a concept looks at the part that it names.
- Among cells of one type, the mean AUC is 0.58 for the 14 phrases that vary enough to measure.
- Corrections hurt because the head has learned SigLIP's scores, and a true yes or no is unlike
  those.

The default labeller, and subtracting each picture's mean score, were chosen on a third of the
pictures in each official training split. There SigLIP's mean AUC was 0.80 on the birds and 0.66 on
the cells. It was 0.74 and 0.59 without the subtraction, and SigLIP 2 with it had 0.78 and 0.62.
"""

import json
from pathlib import Path

import numpy as np
import torch
import typer

from conceptserve_training import progress
from conceptserve_training.data.phrases import read_phrases
from conceptserve_training.data.sources import read_source
from conceptserve_training.families.cbm import Cbm, CbmRecipe
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop.baseline import baseline_metrics
from conceptserve_training.loop.preparation import prepare
from conceptserve_training.loop.trainer import fit
from conceptserve_training.targets.auc import auc

LISTS = Path(__file__).with_name("phrase_lists")


def trained(data: Path, class_concepts: Path | None, **settings: object) -> tuple[Cbm, Feed]:
    recipe = CbmRecipe.from_settings({"cached_views": 0} | settings)
    model, dataset = prepare(Cbm, recipe, read_source(data), class_concepts)
    model.load_pretrained()
    fit(model, feed := Feed(model, dataset, recipe))
    return model, feed


def accuracy(model: Cbm, feed: Feed) -> float:
    return model.target.validate(feed.collect("test", model), feed.labels("test"))[0]


def corrected_accuracy(model: Cbm, feed: Feed, true: torch.Tensor) -> float:
    """With every concept set to its true label, as a request's interventions would set it."""
    return model.target.validate(model.head(true), feed.labels("test"))[0]


def truth(model: Cbm, feed: Feed, *splits: str) -> torch.Tensor:
    """Examples × phrases. The subsets that this is for have no missing labels."""
    parts = [feed.dataset.splits[name] for name in splits]
    labels = [model.task.vocabulary.encode(part.examples, part.labels) for part in parts]
    return torch.from_numpy(np.concatenate(labels)).float()


def within_classes(scores: torch.Tensor, true: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """The AUC over pairs of one class, so that recognising the class earns nothing."""
    members = [classes == one for one in classes.unique()]
    areas = torch.stack([auc(scores[rows], true[rows]) for rows in members])
    pairs = torch.stack([true[rows].sum(0) * (1 - true[rows]).sum(0) for rows in members])
    return (areas.nan_to_num() * pairs).sum(0) / pairs.sum(0).where(pairs.sum(0) >= 200, torch.nan)


def main(name: str, data: Path, class_concepts: Path | None = None, seed: int = 0) -> None:
    lines = list(map(str, read_phrases(LISTS / f"{name}.txt")))
    unrelated = list(map(str, read_phrases(LISTS / "unrelated.txt")))[: len(lines)]
    with progress.silenced(True):
        model, feed = trained(data, class_concepts, phrases=lines, seed=seed)
        control, control_feed = trained(data, None, phrases=unrelated, seed=seed)
        black_box = baseline_metrics(model, feed.dataset)["test_baseline_accuracy"]

    true = truth(model, feed, "test")
    # Dropped phrases are measured too, to show whether dropping removes the wrong ones.
    scores = feed.collect("test", model.concept_logits).softmax(2)[..., 1]
    control_scores = control_feed.collect("test", control.concept_logits).softmax(2)[..., 1]
    own_labels = torch.cat([feed.concepts("train"), feed.concepts("val")])
    columns = {
        "fit": model.fits,
        "labeller": auc(own_labels, truth(model, feed, "train", "val")),
        "AUC": auc(scores, true),
        "in class": within_classes(scores, true, feed.labels("test")),
        "control": auc(control_scores, true),  # of the unrelated phrase on the same line
    }
    kept = model.fits >= model.recipe.min_fit
    print(*(f"{title:>8}" for title in columns), " phrase")
    for index in columns["AUC"].argsort(descending=True).tolist():
        figures = (f"{float(column[index]):8.2f}" for column in columns.values())
        print(*figures, f" {model.names[index]}{'' if kept[index] else ' (dropped)'}")

    areas = columns["AUC"][kept]
    summary = {
        "phrases": len(lines),
        "kept": int(kept.sum()),
        **{f"mean {title}": float(column[kept].nanmean()) for title, column in columns.items()},
        "measured in class": int((~columns["in class"][kept].isnan()).sum()),
        "AUC of 0.9 or more": int((areas >= 0.9).sum()),
        "AUC under 0.7": int((areas < 0.7).sum()),
        "AUC under 0.5": int((areas < 0.5).sum()),
        "accuracy": accuracy(model, feed),
        "corrected accuracy": corrected_accuracy(model, feed, true[:, kept]),
        "unrelated kept": len(control.typical),
        "unrelated accuracy": accuracy(control, control_feed),
        "black box accuracy": black_box,
    }
    print(json.dumps({key: round(value, 3) for key, value in summary.items()}, indent=2))


if __name__ == "__main__":
    typer.run(main)
