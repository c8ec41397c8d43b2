"""Turns public data sets, in their published formats, into layouts that `train` reads.

docs/results.md credits their makers. The benchmarks use all of each set, except as follows:

    Telco, Credit, Lending    5,238, 3,321 and 7,369 training rows; 1,805, 1,133 and 2,488 test rows
    Insurance, California     1,013 and 15,596 training rows; 325 and 5,044 test rows
    Adult                     the official split
    COMPAS                    the label is `score_factor`; in tables.py it is `Two_yr_Recidivism`,
                              that rating is left out, and a quarter of the rows are for testing
    Flowers                   100 training and 30 test photos a class, with no photographer in both
    CUB-200-2011              20 of the 200 species in the official split, with the shorter side
                              scaled to 256 pixels
    Magnetic tiles            345 training and 160 test photos, with their masks
    WBCAtt                    800, 150 and 250 images, balanced by class, from the official splits
    Omniglot                  the split of Vinyals et al.
    Parabola                  500, 500 and 5,000 points, generated after Wu et al.
"""

import csv
import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

ADULT_COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)


def omniglot(source: Path, target: Path) -> Path:
    """Class folders for Vinyals' split: `seen` to train on, and `unseen` with its four rotations.

    `source` holds the two tarballs and splits/vinyals/, from the ProtoNet paper's repository.
    """
    lists = source / "splits" / "vinyals"
    unseen = {line.rpartition("/")[0] for line in (lists / "test.txt").read_text().split()}
    for archive in sorted(source.glob("images_*.tar.gz")):
        with tarfile.open(archive) as drawings:
            for member in drawings:
                if not member.name.endswith(".png"):
                    continue
                _, alphabet, character, name = member.name.split("/")
                image = Image.open(io.BytesIO(drawings.extractfile(member).read()))
                held_out = f"{alphabet}/{character}" in unseen
                for angle in (0, 90, 180, 270) if held_out else (0,):
                    label = f"{alphabet} {character}" + (f" at {angle}" if angle else "")
                    folder = target / ("unseen" if held_out else "seen") / label
                    folder.mkdir(parents=True, exist_ok=True)
                    image.rotate(angle).save(folder / name)
    return target


def adult(source: Path, target: Path) -> Path:
    """One CSV file with a header and the official split, from adult.data and adult.test."""
    rows = [
        [*line.rstrip(".").split(", "), split]
        for split, name in (("train", "adult.data"), ("test", "adult.test"))
        for line in (source / name).read_text().splitlines()
        if ", " in line
    ]
    return _write(target / "adult.csv", [*ADULT_COLUMNS.split(), "split"], rows)


def parabola(target: Path, seed: int) -> Path:
    """The task of Wu et al.: is a point of the unit square above y = 5(x − 0.5)² + 0.4?

    A tenth of the labels within 0.2 of the curve are flipped. There are 500 points to train on.
    """
    random = np.random.default_rng(seed)
    splits = ["train"] * 500 + ["val"] * 500 + ["test"] * 5000
    x, y = random.random((2, len(splits))).round(4)
    height = y - (5 * (x - 0.5) ** 2 + 0.4)
    flipped = (np.abs(height) < 0.2) & (random.random(len(splits)) < 0.1)
    labels = np.where((height > 0) != flipped, "above", "below")
    rows = list(zip(x, y, labels, splits, strict=True))
    return _write(target / f"parabola-{seed}.csv", ["x", "y", "label", "split"], rows)


def _write(path: Path, header: list[str], rows: list) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
