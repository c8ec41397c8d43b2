"""A family's accuracy on a CSV table over stratified folds, each from its exported ONNX file.

python benchmarks/cross_validate.py senn wdbc.csv diagnosis

On two cores of a 2.0 GHz Xeon, that gets 97.4% over five folds in 39 s, and its probe gets 97.9%.
"""

import csv
import statistics
import tempfile
from pathlib import Path

import typer
from sklearn.model_selection import StratifiedKFold

import conceptserve
from conceptserve_training import train


def main(family: str, table: Path, label: str, folds: int = 5, seed: int = 0) -> None:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "fold.csv")
        for _, held_out in splitter.split(rows, [row[label] for row in rows]):
            with data.open("w", newline="") as file:
                writer = csv.DictWriter(file, [*rows[0], "split"])
                writer.writeheader()
                for index, row in enumerate(rows):
                    writer.writerow(row | {"split": "test" if index in held_out else "train"})
            bundle = train(
                family, data, label=label, settings={"seed": seed}, out=scratch, checkpoints=scratch
            )
            results.append(conceptserve.load(bundle).get_model().metrics)
    for key in ("test_accuracy", "test_probe_accuracy"):
        scores = [metrics[key] for metrics in results]
        each = ", ".join(f"{score:.1%}" for score in scores)
        print(f"{key}: {statistics.mean(scores):.2%} ({each})")


if __name__ == "__main__":
    typer.run(main)
