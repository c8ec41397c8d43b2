"""Time and peak memory as the data grows. Each figure is of one whole command.

python benchmarks/scale.py images data/flowers5
python benchmarks/scale.py rows data/adult

The results are from two cores of a 2.6 GHz Xeon, with an empty feature cache. The rows have 14
columns. On 1,000 photos, training takes 81 s and 1.7 GB.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import public_data
import typer
from PIL import Image


def measure(title: str, folder: Path, *arguments: object) -> None:
    """Each command starts with an empty feature cache."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "conceptserve", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"CONCEPTSERVE_CACHE": cache},
            stdout=sys.stderr,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    print(f"{title}: {seconds:.0f} s, {usage.ru_maxrss / 1024:.0f} MB, status {status}", flush=True)


def images(source: Path, folder: Path) -> None:
    """Random crops of the photos, each crop in its photo's split."""
    photos, random = sorted(source.glob("*/*/*.jpg")), np.random.default_rng(0)
    for count in (1000, 10_000):
        for index, photo in enumerate(np.resize(random.permutation(np.array(photos)), count)):
            image = Image.open(photo)
            box = np.append(random.uniform(0, 0.2, 2), random.uniform(0.8, 1, 2)) * (2 * image.size)
            target = folder / str(count) / photo.parent.relative_to(source) / f"{index}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            image.crop(tuple(box)).save(target)
        measure(f"{count} images", folder, "train", "protopnet", count, "--backbone", "resnet18")


def rows(source: Path, folder: Path) -> None:
    """Repeats the Adult data set's rows, adding noise to their weights."""
    with public_data.adult(source, folder).open(newline="") as file:
        header, *people = (row[:-1] for row in csv.reader(file))
    random = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        with (folder / f"{count}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(header)
            for index in random.integers(len(people), size=count):
                age, work, weight, *rest = people[index]
                writer.writerow([age, work, f"{int(weight) * random.uniform(0.9, 1.1):.1f}", *rest])
    measure("train on 1000000 rows", folder, "train", "linear", "1000000.csv", "--name", "adult")
    for count in (10_000, 100_000):
        arguments = "predict", "exported/adult", f"{count}.csv", "--out", "scores.csv"
        measure(f"score {count} rows", folder, *arguments)


def main(
    kind: Literal["images", "rows"],
    source: Annotated[Path, typer.Argument(help="Class folders under splits, or UCI Adult.")],
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        {"images": images, "rows": rows}[kind](source, Path(scratch))


if __name__ == "__main__":
    typer.run(main)
