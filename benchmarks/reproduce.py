"""Reproduces one row of docs/results.md from a public data set, in its published format.

python benchmarks/reproduce.py pcn-mnist data/mnist

Times are for the whole command on two cores of a 2.0 GHz Xeon, and no run used more than 2.1 GB.

- pcn-mnist (12 min) and pcn-fashion (6 min). Without R1 and R2, MNIST's prototypes move further
  from their nearest image: from 0.18 to 1.50 in the latent space, and from 0.12 to 0.21 in pixels.
  Accuracy is then 99.5%.
- protonet-omniglot (22 min, on shared cores). It trains on 1,200 characters. Each figure is from
  10,000 episodes among the other 423 in four rotations, within ±0.06. With one and five examples,
  it gets 98.8% and 99.7% among 5 classes, and 96.1% and 99.0% among 20. Snell, Swersky and Zemel
  (2017) have 98.8, 99.7, 96.0 and 98.9.
- cbm-wbcatt (15 min). Independent gets 97.6%, sequential 98.8% and joint 98.4%, with a concept
  macro-F1 of 87.7, 87.7 and 88.8. Each of the 250 test images is worth 0.4 points.
- whitening-wbcatt (18 min). It names 11 axes. All have an AUC of 0.92 or more on the 150 validation
  images that chose them, but the test AUCs run from 0.87 to 0.97, and 7 reach 0.9. The unnamed axes
  make up 3% of the contributions.
- linear-adult (1 min) keeps 38 weights.
- senn-compas (2 min). Logistic regression gets 75.1%.
- tree-parabola and tree-adult (3 and 7 min, on one AMD EPYC core). Their black boxes get 95.8% and
  85.4%, and sweeps.py has the rest.

A plain `conceptserve train` on the same Xeon gives these:

    protopnet on Fashion-MNIST (the demo)   90.1%, probe 90.2%, in about 10 min
    senn on MNIST                           99.2%, probe 99.2%, in 8 min 9 s

With that senn's concepts shuffled, validation accuracy falls to 10.0%, and the relevances' changes
make up 3% of the input gradient.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import public_data
import sweeps
import typer

from conceptserve.bundle.reading import open_bundle
from conceptserve_training import train
from conceptserve_training.data.sources import read_source
from conceptserve_training.evaluation.evaluating import evaluate_few_shot
from conceptserve_training.families.senn import SennRecipe
from conceptserve_training.recipe import read_settings


class Run:
    def __init__(self, row: str, source: Path, out: Path, seed: int) -> None:
        self.row, self.source, self.out, self.seed = row, source, out, seed

    def train(
        self, family: str, data: Path, recipe: str, baseline: bool = False, **settings: object
    ) -> dict[str, float]:
        """Returns the bundle's metrics."""
        self.bundle = train(
            family,
            data,
            name=self.row,
            recipe=recipe,
            baseline=baseline,
            settings={"seed": self.seed} | settings,
            out=self.out / "exported",
            checkpoints=self.out / "checkpoints",
        )
        return open_bundle(self.bundle).manifest.metrics


def show(title: str, metrics: dict[str, float]) -> None:
    print(title)
    for key, value in metrics.items():
        print(f"  {key}: {value:.4f}", flush=True)


def pcn_mnist(run: Run) -> None:
    show("pcn", run.train("pcn", run.source, "mnist", baseline=True))
    show("without R1 and R2", run.train("pcn", run.source, "mnist", r1=0, r2=0))


def pcn_fashion(run: Run) -> None:
    show("pcn", run.train("pcn", run.source, "fashion-mnist", baseline=True))


def protonet_omniglot(run: Run) -> None:
    folders = public_data.omniglot(run.source, run.out / "omniglot")
    run.train("protonet", folders / "seen", "omniglot")
    for ways, shots in ((5, 1), (5, 5), (20, 1), (20, 5)):
        scores = evaluate_few_shot(run.bundle, folders / "unseen", None, "cpu", ways, shots).scores
        print(scores, flush=True)


def cbm_wbcatt(run: Run) -> None:
    for mode in ("independent", "sequential", "joint"):
        show(mode, run.train("cbm", run.source, "wbcatt", mode=mode))


def whitening_wbcatt(run: Run) -> None:
    # A margin over 0.9, since the axes are chosen by their AUC on only 150 validation images.
    metrics = run.train("whitening", run.source, "wbcatt", min_auc=0.92, epochs=20, baseline=True)
    show("whitening", metrics)


def linear_adult(run: Run) -> None:
    table = public_data.adult(run.source, run.out)
    show("linear", run.train("linear", table, "adult", baseline=True))


def tree_parabola(run: Run) -> None:
    seeds = range(run.seed, run.seed + 3)
    sweeps.trees({seed: read_source(public_data.parabola(run.out, seed)) for seed in seeds})


def tree_adult(run: Run) -> None:
    source = read_source(public_data.adult(run.source, run.out))
    sweeps.trees(dict.fromkeys(range(run.seed, run.seed + 3), source))


def senn_compas(run: Run) -> None:
    recipe = SennRecipe.from_settings(read_settings(Path("compas")) | {"seed": run.seed})
    sweeps.robustness(read_source(run.source, "score_factor"), recipe)


ROWS: dict[str, Callable[[Run], None]] = {
    row.__name__.replace("_", "-"): row
    for row in (
        pcn_mnist,
        pcn_fashion,
        protonet_omniglot,
        cbm_wbcatt,
        whitening_wbcatt,
        linear_adult,
        tree_parabola,
        tree_adult,
        senn_compas,
    )
}


def main(
    row: Annotated[str, typer.Argument(help=", ".join(ROWS))],
    source: Annotated[Path, typer.Argument(help="The data set's folder.")] = Path(),
    keep: Annotated[Path | None, typer.Option(help="Leave the bundles in this folder.")] = None,
    seed: int = 0,
) -> None:
    if row not in ROWS:
        raise typer.BadParameter(f"got {row!r}; expected one of {', '.join(ROWS)}")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        out = keep or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        ROWS[row](Run(row, source, out, seed))
    minutes = (time.perf_counter() - start) / 60
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # on Linux
    print(f"{row}: {minutes:.1f} min, at most {gigabytes:.1f} GB resident")


if __name__ == "__main__":
    typer.run(main)
