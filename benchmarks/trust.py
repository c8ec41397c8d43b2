"""Reproduces one row of docs/results.md under "Questioning and auditing".

python benchmarks/trust.py birds data/cub20
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import flawed_models
import numpy as np
import typer
import wide

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve_training import train
from conceptserve_training.audit.auditing import audit
from conceptserve_training.audit.comparison import compare
from conceptserve_training.audit.named import measure_corrections
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.sources import read_source
from conceptserve_training.evaluation.evaluating import read_split
from conceptserve_training.evaluation.named_concepts import concept_labels
from conceptserve_training.recipe import read_settings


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


def corrections(run: Run) -> None:
    """Trains each model with three seeds, since one makes too few errors to count."""
    columns = {"concepts": read_settings(Path("wbcatt"))["concepts"]}
    for name, recipe, settings in (("default", None, columns), ("recipe", "wbcatt", {})):
        errors, removed = 0, np.zeros(2)
        for seed in range(run.seed, run.seed + 3):
            bundle = run.train("cbm", run.sources[0], name, recipe, seed=seed, **settings)
            opened = open_bundle(bundle)
            subject = Subject(opened, read_split(opened, run.sources[0], "test")[1], effort=1)
            found = measure_corrections(subject, concept_labels(opened.manifest, subject.data))
            shares = found.errors_removed_by_three_suggested, found.errors_removed_by_three_random
            print(f"{name}, seed {seed}: {found.errors} errors, removed {shares}", flush=True)
            errors += found.errors
            removed += found.errors * np.nan_to_num(np.array(shares, float))
        suggested, random = removed / errors
        print(f"{name}: of {errors} errors, {suggested:.0%} as suggested, {random:.0%} at random")


def birds(run: Run) -> None:
    report = audit(
        run.train("protopnet", run.sources[0], "birds"), run.sources[0], thorough=True
    ).report
    print(f"accuracy {report.accuracy:.1%}; {report.patches}")


def speed(run: Run) -> None:
    """Takes no data."""
    data = wide.write_rows(run.out / "wide.csv")
    wide.time_questions(conceptserve.load(run.train(wide.Wide, data, "wide")), data)


def unfamiliar(run: Run) -> None:
    """Takes the flowers, and then the birds."""
    model = conceptserve.load(run.train("protopnet", run.sources[0], "flowers"))
    flowers, others = (read_source(source).examples for source in run.sources)
    for name, examples in (
        ("test flowers", [example for example in flowers if example.split == "test"]),
        ("birds", others),
    ):
        replies = model.predict_batch(example.content for example in examples)
        flagged = sum(reply.unfamiliar for reply in replies)
        sure = sum(reply.probability > 0.9 and not reply.unfamiliar for reply in replies)
        print(f"{name}: {flagged} of {len(replies)} flagged; {sure} unflagged at over 0.9")


ROWS: dict[str, Callable[[Run], None]] = {
    row.__name__.replace("_", "-"): row
    for row in (known_flaws, stability, corrections, birds, unfamiliar, speed)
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
