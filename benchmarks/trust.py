"""Reproduces one row of docs/results.md under "Questioning and auditing".

python benchmarks/trust.py known-flaws data/mnist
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
