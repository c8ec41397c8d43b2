"""Small made-up tasks that any working family learns."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

CONCEPTS = ("across", "down")

_EXAMPLES = 240
_CLASSES = {"dash": ("yes", "none"), "pole": ("no", "long"), "cross": ("yes", "short")}


def write(kind: str, folder: Path, with_concepts: bool) -> Path:
    """Writes a table, or a list of 16 × 16 images, of three classes. Returns the CSV file."""
    random = np.random.default_rng(0)
    rows = []
    for index in range(_EXAMPLES):
        label, (across, down) = list(_CLASSES.items())[index % len(_CLASSES)]
        width, height = 5 * (across == "yes"), {"none": 0, "short": 4, "long": 6}[down]
        row: dict[str, object]
        if kind == "table":
            row = {
                "width": round(2 * width + random.normal(), 1),
                "height": round(2 * height + random.normal(), 1),
                "colour": random.choice(["red", "green", "blue"]),
            }
        else:
            pixels = random.integers(30, size=(16, 16), dtype=np.uint8)
            y, x = random.integers(6, 10, size=2)
            pixels[y - 1 : y + 1, x - width : x + width] = 255
            pixels[y - height : y + height, x - 1 : x + 1] = 255
            Image.fromarray(pixels).save(folder / f"{index}.png")
            row = {"path": f"{index}.png"}
        concepts = dict(zip(CONCEPTS, (across, down), strict=True)) if with_concepts else {}
        rows.append(row | concepts | {"label": label})
    with (folder / "easy.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "easy.csv"
