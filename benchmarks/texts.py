"""Reproduces the figures for text in docs/results.md: each family beside TF-IDF and a black box.

python benchmarks/texts.py cebab data/cebab --other data/banking77/test.csv --keep runs
python benchmarks/texts.py banking77 data/banking77 --other data/cebab/test.csv --keep runs
python benchmarks/texts.py banking77 data/banking77 --shots 5
conceptserve audit runs/exported/cebab-cbm data/cebab --rewrites original  # and deletion

The figures are from two cores of an AMD EPYC with AVX-512 BF16, on the data sets' own test splits.
Settings were chosen on validation data. Banking77 has none, so 15% of its training texts are held
out. With --shots, one of each class's examples is held out, and no model trains on it.
"""

import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve.tables.table import NO_HINTS
from conceptserve_training import train
from conceptserve_training.data.dataset import Dataset
from conceptserve_training.families import FAMILIES
from conceptserve_training.loop.baseline import baseline_metrics
from conceptserve_training.loop.preparation import prepare_run

COLUMNS = {"cebab": ("review", "stars"), "banking77": ("text", "category")}
ASPECTS = ("food", "service", "ambiance", "noise")
MODELS = ("tf-idf", "linear", "protonet", "protopnet", "cbm", "black-box")
OTHER_LANGUAGES = [
    "Meine Karte ist immer noch nicht angekommen.",
    "Das Essen war kalt, und der Kellner war unfreundlich.",
    "Pourquoi mon virement a-t-il été refusé ?",
    "Le repas était délicieux mais la salle trop bruyante.",
    "¿Cómo puedo cambiar mi número secreto?",
    "La comida llegó tarde y estaba fría.",
    "Почему с меня взяли комиссию за перевод?",
    "我的银行卡还没有寄到。",
    "料理はおいしかったですが、店内がうるさかったです。",
    "لم تصل بطاقتي بعد",
]


def tf_idf(dataset: Dataset) -> dict[str, float]:
    """Words and word pairs, on the same splits. Validation chooses the penalty."""
    texts = {k: [one.content for one in split.examples] for k, split in dataset.splits.items()}
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(texts["train"])
    x, y = ({k: words.transform(texts[k]) for k in texts}, dataset.splits)
    fits = (
        LogisticRegression(C=c, max_iter=300).fit(x["train"], y["train"].labels)
        for c in (0.3, 1, 3, 10, 30, 100)
    )
    best = max(fits, key=lambda fit: fit.score(x["val"], y["val"].labels))
    return {f"{k}_accuracy": best.score(x[k], y[k].labels) for k in ("val", "test")}


def unfamiliar_shares(bundle: Path, others: list[str]) -> dict[str, float]:
    random, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz    ")
    gibberish = ["x" + "".join(random.choice(letters, random.integers(15, 80))) for _ in range(200)]
    sets = {"gibberish": gibberish, "other languages": OTHER_LANGUAGES, "other subject": others}
    model = conceptserve.load(bundle)
    return {
        name: float(np.mean([one.unfamiliar for one in model.predict_batch(texts)]))
        for name, texts in sets.items()
        if texts
    }


def few_shot(source: Path, label: str, shots: int, seed: int, out: Path) -> Path:
    """This many examples of each class in all. One of them is the validation split's."""
    rows = pd.read_csv(source / "train.csv").groupby(label).sample(shots, random_state=seed)
    (folder := out / f"{shots}-shots-{seed}").mkdir(exist_ok=True)
    rows.to_csv(folder / "train.csv", index=False)
    (folder / "test.csv").write_bytes((source / "test.csv").read_bytes())
    return folder


def measure(name: str, row: str, data: Path, seed: int, out: Path) -> tuple[dict, Path | None]:
    text, label = COLUMNS[row]
    settings: dict[str, Any] = {"text": text, "seed": seed}
    if name in ("tf-idf", "black-box"):
        family = FAMILIES["linear" if name == "tf-idf" else "protopnet"]
        model, dataset, _ = prepare_run(family, data, NO_HINTS, row, label, settings, None, None)
        return tf_idf(dataset) if name == "tf-idf" else baseline_metrics(model, dataset), None
    settings |= {"concepts": ASPECTS} if name == "cbm" else {}
    where = {"out": out / "exported", "checkpoints": out / "checkpoints"}
    bundle = train(name, data, name=f"{row}-{name}", label=label, settings=settings, **where)
    metrics = open_bundle(bundle).manifest.metrics
    return {k: v for k, v in metrics.items() if "accuracy" in k or "unfamiliar" in k}, bundle


def main(
    row: Annotated[str, typer.Argument(help=" or ".join(COLUMNS))],
    source: Annotated[Path, typer.Argument(help="A folder with train.csv and test.csv.")],
    only: Annotated[str, typer.Option(help="Some of the models.")] = ",".join(MODELS),
    shots: Annotated[int, typer.Option(help="Use only this many examples a class.")] = 0,
    other: Annotated[Path | None, typer.Option(help="A CSV file of another subject.")] = None,
    keep: Annotated[Path | None, typer.Option(help="Leave the bundles in this folder.")] = None,
    seed: int = 0,
) -> None:
    others = pd.read_csv(other).iloc[:, 0].sample(500, random_state=0).tolist() if other else []
    with tempfile.TemporaryDirectory() as scratch:
        (out := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        data = few_shot(source, COLUMNS[row][1], shots, seed, out) if shots else source
        for name in (name for name in only.split(",") if name != "cbm" or row == "cebab"):
            start = time.perf_counter()
            figures, bundle = measure(name, row, data, seed, out)
            print(f"{row}, {name}: {(time.perf_counter() - start) / 60:.1f} min")
            figures |= unfamiliar_shares(bundle, others) if bundle and not shots else {}
            for key, value in figures.items():
                print(f"  {key}: {value:.4f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
