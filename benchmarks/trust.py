"""Measures the audit on known flaws, the stability of explanations, and the cost of questions.

python benchmarks/trust.py known-flaws data/mnist

The figures are from two cores of a 2.6 GHz Xeon. `known-flaws` trains on 6,000 MNIST digits. Its
cbm predicts parity from "is a 4" and "is a 5".

    senn        no flaw                       97.8%  passed
                two concepts, no penalty      96.7%  untrustworthy: relevances do 88% of the work
    cbm         hard                          60.9%  passed
                tested on other digits        72.6%  untrustworthy: true concepts allow 51.7%
                joint, low concept weight     99.0%  untrustworthy: they allow 61.0%
    protopnet   no flaw                       97.3%  cautions: faithfulness, two border prototypes
                a class pushed to one patch   95.8%  untrustworthy: 26 of 36 are duplicates

`stability` is the mean local Lipschitz estimate, where lower is better. It uses 100 MNIST digits
after two epochs, and 100 rows of the breast cancer table, which may have been trained on. The
figures in brackets are with a fixed seed. The SENN paper measures the relevances. The terms also
include the change in the input itself.

             robustness  accuracy  relevances  terms  LIME          KernelSHAP
    cancer   0           98.8%     0.067       0.28   0.53 (0.28)   1.53 (0.28)
             0.01        98.8%     0.060       0.28   0.51 (0.28)   1.60 (0.27)
             0.1         98.8%     0.019       0.29   0.33 (0.28)   0.37 (0.28)
             1           97.7%     0.001       0.28   0.29 (0.28)   0.28 (0.28)
    MNIST    0           99.0%     0.034       0.048  0.84 (0.095)  1.91 (0.110)
             0.005       99.0%     0.015       0.047  0.94 (0.093)  1.97 (0.102)
             0.05        99.0%     0.0004      0.040  0.95 (0.097)  2.07 (0.092)
             0.5         98.9%     0.000002    0.036  0.92 (0.087)  2.05 (0.082)

`speed` sends 1,000 inputs to a dense head of 2,000 concepts and 200 classes, in process. A
prediction's median is 0.95 ms, and an intervention adds 0.3 ms. A counterfactual adds 2.2 ms, and
stays under 6 ms at the 99th percentile. The evidence is spread over so many concepts that ten
changes suffice for only 21% of inputs.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import flawed_models
import typer
import wide

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import train
from conceptserve_training.audit.auditing import audit
from conceptserve_training.audit.comparison import compare
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.sources import read_source
from conceptserve_training.evaluation.evaluating import read_split


@dataclass(frozen=True)
class Run:
    sources: list[Path]
    out: Path
    seed: int

    def train(self, family, data: Path, name: str, recipe=None, **settings: object) -> Path:
        where = {"out": self.out / "exported", "checkpoints": self.out / "checkpoints"}
        settings = {"seed": self.seed} | settings
        return train(family, data, name=name, recipe=recipe, settings=settings, **where)


def known_flaws(run: Run) -> None:
    for make in flawed_models.FLAWS.values():
        for bundle, data in make(run.sources[0], run.out):
            report = audit(bundle, data).report
            print(f"{report.model}: accuracy {report.accuracy:.1%}, {report.verdict}")
            for finding in report.findings:
                print(f"  {finding.level}: {finding.message}", flush=True)


def stability(run: Run) -> None:
    """The data is a table or digits. Each model is measured on 100 examples."""
    data = run.sources[0]
    is_table = read_source(data).kind == "table"
    for strength in (0, 0.01, 0.1, 1) if is_table else (0, 0.005, 0.05, 0.5):
        settings = {"robustness": strength} | ({} if is_table else {"epochs": 2})
        bundle = open_bundle(run.train("senn", data, "senn", **settings))
        methods = compare(Subject(bundle, read_split(bundle, data, None)[1], effort=5)).methods
        print(f"λ = {strength}: test accuracy {bundle.manifest.metrics['test_accuracy']:.1%}")
        for name, figures in methods.items():
            print(f"  {name}: {figures}", flush=True)


def speed(run: Run) -> None:
    """Takes no data."""
    data = wide.write_rows(run.out / "wide.csv")
    wide.time_questions(conceptserve.load(run.train(wide.Wide, data, "wide")), data)


ROWS: dict[str, Callable[[Run], None]] = {
    row.__name__.replace("_", "-"): row for row in (known_flaws, stability, speed)
}


def main(
    row: Annotated[str, typer.Argument(help=", ".join(ROWS))],
    sources: Annotated[list[Path] | None, typer.Argument(help="The data sets.")] = None,
    keep: Annotated[Path | None, typer.Option(help="Leave bundles and cards here.")] = None,
    seed: int = 0,
) -> None:
    if row not in ROWS:
        raise typer.BadParameter(f"got {row!r}; expected one of {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as scratch:
        ROWS[row](Run(sources or [], keep or Path(scratch), seed))


if __name__ == "__main__":
    typer.run(main)
