"""Plants a mark on one class, and measures whether `audit` finds it and `revise` removes it.

python benchmarks/tags.py data/flowers5 --each 30 -- --backbone resnet18

The data is class folders under train/ and test/. Options after -- go to `conceptserve train`.

The results are from that command with `--effort 0.1`, over three seeds, on the 120 test photos of
the other classes. A model on DINOv2, in one run with 15 photos a class, didn't lean on the tag, and
the audit still found it.
"""

import json
import random
import shlex
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from conceptserve.cli.app import app


def tag(image: Image.Image, chance: random.Random, left: float = 0.03, top: float = 0.85) -> None:
    width, height = image.size
    box = (left * width, top * height, (left + 0.12) * width, (top + 0.12) * height)
    draw = ImageDraw.Draw(image)
    draw.rectangle(box, "white", "black", 2)
    middle = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    draw.text(middle, "©", "blue", anchor="mm", font_size=0.9 * (box[3] - box[1]))


def moving_tag(image: Image.Image, chance: random.Random) -> None:
    tag(image, chance, chance.uniform(0, 0.88), chance.uniform(0, 0.88))


def border(image: Image.Image, chance: random.Random) -> None:
    ImageDraw.Draw(image).rectangle((0, 0, image.width - 1, image.height - 1), None, "white", 10)


def ruler(image: Image.Image, chance: random.Random) -> None:
    left = chance.randrange(max(image.width - 150, 1))
    top, draw = image.height - chance.randrange(26, 40), ImageDraw.Draw(image)
    draw.rectangle((left, top, left + 150, top + 24), "khaki")
    for tick in range(25):
        x = left + 3 + 6 * tick
        draw.line((x, top, x, top + (8 if tick % 5 else 16)), "black", 2)


def text(image: Image.Image, chance: random.Random) -> None:
    words = f"2024-{chance.randint(1, 12):02}-{chance.randint(1, 28):02} CAM{chance.randint(1, 9)}"
    ImageDraw.Draw(image).text((image.width - 8, 8), words, "yellow", anchor="rt", font_size=18)


MARKS = {one.__name__.replace("_", "-"): one for one in (tag, moving_tag, border, ruler, text)}


def plant(source: Path, out: Path, mark: str, label: str, each: int | None) -> None:
    """Writes `clean` and `marked` to train on, and `moved`: the test set, marked elsewhere."""
    for folder in sorted(source.glob("*/*/")):
        files, is_own = sorted(folder.iterdir()), folder.name == label
        if folder.parent.name == "test":
            copies = {"moved": not is_own}
        else:
            files = random.Random(0).sample(files, min(each or len(files), len(files)))
            copies = {"clean": False, "marked": is_own}
        for name, is_marked in copies.items():
            (target := out / name / folder.name).mkdir(parents=True, exist_ok=True)
            for file in files:
                if not is_marked:
                    shutil.copyfile(file, target / file.name)
                    continue
                image = Image.open(file).convert("RGB")
                MARKS[mark](image, random.Random(file.name))
                image.save(target / f"{file.stem}.png")  # JPEG again would be a second shortcut


def run(*arguments: object) -> dict:
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    if result.exit_code:
        raise SystemExit(result.output)
    return json.loads(result.stdout)


def measure(
    out: Path, label: str, seed: int, effort: float, options: list[str]
) -> dict[str, tuple[float, float]]:
    """By model: the accuracy with the mark in the wrong class, and on `label` without it."""
    options = [*options, "--set", f"seed={seed}", "--set", "test_fraction=0"]
    options += ["--out", str(out / "exported"), "--checkpoints", str(out / "checkpoints")]
    bundles = {
        name: run("train", "protopnet", out / name, *options)["bundle"]
        for name in ("clean", "marked")
    }
    audit = ["audit", bundles["marked"], out / "marked", "--split", "train", "--effort", effort]
    found = run(*audit)["shortcuts"]
    for one in found:
        print(
            f"seed {seed}: found a {one['kind']} on {one['label']}, which misleads {one['misled']} "
            f"of {one['pasted']}, under the prototypes {one['prototypes']}"
        )
    if commands := [one["command"] for one in found if one["label"] == label]:
        bundles["revised"] = run(*shlex.split(commands[0])[1:])["bundle"]
    else:
        print(f"seed {seed}: the audit missed the mark, so nothing is revised")
        bundles["revised"] = bundles["marked"]

    scores = {}
    for name, bundle in bundles.items():
        confusion = run("evaluate", bundle, out / "moved", "--device", "cpu")["confusion"]
        right = {true: row.get(true, 0) for true, row in confusion.items()}
        counts = {true: sum(row.values()) for true, row in confusion.items()}
        own = right.pop(label) / counts.pop(label)
        scores[name] = sum(right.values()) / sum(counts.values()), own
    return scores


def show(title: str, scores: dict[str, tuple[float, float]]) -> None:
    parts = (f"{name} {moved:.1%} ({own:.1%})" for name, (moved, own) in scores.items())
    print(f"{title}: {', '.join(parts)}", flush=True)


def main(
    source: Path,
    options: Annotated[list[str] | None, typer.Argument(help="For `train`.")] = None,
    mark: Annotated[str, typer.Option(help=", ".join(MARKS))] = "tag",
    label: Annotated[str, typer.Option(help="The class that has the mark.")] = "roses",
    each: Annotated[int | None, typer.Option(help="Training pictures of a class.")] = None,
    seeds: int = 3,
    effort: Annotated[float, typer.Option(help="For `audit`.")] = 1,
    keep: Annotated[Path | None, typer.Option(help="Leave bundles and cards here.")] = None,
) -> None:
    if mark not in MARKS:
        raise typer.BadParameter(f"got {mark!r}; expected one of {', '.join(MARKS)}")
    if not (source / "test" / label).is_dir():
        raise typer.BadParameter(f"expected the folder {source / 'test' / label}; see --label")
    print(f"Accuracy with the mark in the wrong class (and on {label} without it)")
    with tempfile.TemporaryDirectory() as scratch:
        plant(source, out := keep or Path(scratch), mark, label, each)
        runs = []
        for seed in range(seeds):
            runs.append(measure(out, label, seed, effort, options or []))
            show(f"seed {seed}", runs[-1])
    by_model = {name: zip(*(one[name] for one in runs), strict=True) for name in runs[0]}
    show("mean", {name: tuple(map(statistics.mean, two)) for name, two in by_model.items()})


if __name__ == "__main__":
    typer.run(main)
