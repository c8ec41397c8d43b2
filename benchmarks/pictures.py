"""Reproduces one row of docs/results.md under "Pictures", as the mean over seeds.

python benchmarks/pictures.py tiles data/tiles

The rows are tiles, birds, flowers and cells. Each uses seeds 0 to 2 and the default settings, which
were chosen inside the training photos. The tiles are trained with `--normal free` and no masks.

- Tiles. On two cores of an AMD EPYC, `train` takes 4 min 45 s with an empty feature cache. A box
  covers 0.9% of the picture, and touches 95% of the blowholes and cracks. The validation split has
  so few tiles that its accuracy runs from 78% to 93% by seed, and five folds of the training tiles
  give 79%. Nine of the test photos look like other shots of training tiles.
- Birds. A random patch is in the bird's box in 33% of photos. Purity in 32 pixels runs from 0.80 to
  0.87, and is 0.10 by chance. In the served box of 70 pixels it is 0.99, against 0.23 by chance and
  0.87 at the centre.
- Flowers. With `parts=false` they get 98.7% on test photos, but 96.4% on validation photos against
  the default's 98.2%. The unfamiliar pictures are 1,185 photos of birds.
- Cells. The true concepts give 99.2%.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import train
from conceptserve_training.audit.auditing import audit
from conceptserve_training.audit.named import measure_corrections
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.sources import read_source
from conceptserve_training.evaluation.evaluating import read_split
from conceptserve_training.evaluation.named_concepts import concept_labels
from conceptserve_training.recipe import read_settings

Figures = dict[str, float]

_METRICS = ("val_accuracy", "test_accuracy", "test_balanced_accuracy", "test_probe_accuracy")


@dataclass(frozen=True)
class Run:
    sources: list[Path]
    out: Path
    settings: dict[str, object]

    def train(self, family: str, data: Path, baseline=False, **settings) -> tuple[Path, Figures]:
        start = time.perf_counter()
        bundle = train(
            family,
            data,
            settings=self.settings | settings,
            baseline=baseline,
            out=self.out / "exported",
            checkpoints=self.out / "checkpoints",
        )
        metrics = open_bundle(bundle).manifest.metrics
        keys = [*_METRICS, *["test_baseline_accuracy"] * baseline]
        minutes = (time.perf_counter() - start) / 60
        return bundle, {key: metrics[key] for key in keys} | {"minutes": minutes}


def tiles(run: Run) -> Figures:
    """The folder holds images/ and masks/. The masks are used only to audit."""
    photos, masks = run.sources[0] / "images", run.sources[0] / "masks"
    bundle, figures = run.train("protopnet", photos, baseline=True, normal="free")
    found = audit(bundle, photos, masks=masks).report.masks
    small = [found.classes[name] for name in ("blowhole", "crack")]
    return figures | {
        "box_touches": found.overall.box.value,
        "box_touches_by_chance": found.overall.box_chance,
        "box_touches_blowholes_and_cracks": np.average(
            [own.box.value for own in small], weights=[own.examples for own in small]
        ),
        "box_share": found.overall.box_share,
    }


def birds(run: Run) -> Figures:
    bundle, figures = run.train("protopnet", run.sources[0])
    patches = audit(bundle, run.sources[0]).report.patches
    for name in ("on_object", "part_purity", "part_purity_32px"):
        figures |= {f"{name}/{key}": value for key, value in vars(getattr(patches, name)).items()}
    return figures


def cells(run: Run) -> Figures:
    """It gives counts of errors, since one seed makes too few for a share to mean much."""
    columns = read_settings(Path("wbcatt"))["concepts"]
    bundle, figures = run.train("cbm", run.sources[0], concepts=columns)
    opened = open_bundle(bundle)
    subject = Subject(opened, read_split(opened, run.sources[0], "test")[1], effort=1)
    found = measure_corrections(subject, concept_labels(opened.manifest, subject.data))
    return figures | {
        "errors": found.errors,
        "removed_by_three_suggested": found.errors * (found.errors_removed_by_three_suggested or 0),
        "removed_by_three_random": found.errors * (found.errors_removed_by_three_random or 0),
        "true_concepts_accuracy": opened.manifest.metrics["test_true_concepts_accuracy"],
    }


def flowers(run: Run) -> Figures:
    """Takes the flowers, and then foreign pictures."""
    bundle, figures = run.train("protopnet", run.sources[0])
    foreign = (example.content for example in read_source(run.sources[1]).examples)
    replies = conceptserve.load(bundle).predict_batch(foreign)
    return figures | {
        "own_flagged": open_bundle(bundle).manifest.metrics["test_unfamiliar_share"],
        "foreign_flagged": np.mean([reply.unfamiliar for reply in replies]),
    }


ROWS: dict[str, Callable[[Run], Figures]] = {
    row.__name__: row for row in (tiles, birds, cells, flowers)
}


def main(
    row: Annotated[str, typer.Argument(help=", ".join(ROWS))],
    sources: Annotated[list[Path], typer.Argument(help="The data sets.")],
    keep: Annotated[Path | None, typer.Option(help="Leave bundles and cards here.")] = None,
    seeds: int = 3,
    backbone: str = "auto",
) -> None:
    if row not in ROWS:
        raise typer.BadParameter(f"got {row!r}; expected one of {', '.join(ROWS)}")
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(seeds):
            run = Run(sources, keep or Path(scratch), {"seed": seed, "backbone": backbone})
            results.append(ROWS[row](run))
            print(f"seed {seed}: {results[-1]}", flush=True)
    for key in results[0]:
        values = [figures[key] for figures in results]
        print(f"{key}: {np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    typer.run(main)
