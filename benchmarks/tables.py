"""Our table models beside their peers, on the same splits and with everyone's default settings.

    pip install lightgbm imodels
    python benchmarks/tables.py gam data/       # or rules, explain or scale

The folder holds a folder for each data set; public_data.py lists them. A peer trains on all the
rows that aren't in the test split, and so do we, drawing our validation split from those.

The figures are from two cores of an AMD EPYC, with seed 0. `gam` had from 7 to 39 terms. The greedy
rule list has the better of its default length and ten rules. imodels' OneR gets AUCs of 0.651,
0.611, 0.523, 0.598 and 0.652, in the order of the results. `explain` predicts 10,000 Credit rows
with all their terms, in process, and takes the median of seven. Our `predict_batch` computes every
term, but makes a row's Python objects only when they are read.

    scale               4,884 rows of Adult    48,840 rows
    train gam           33 s, 1.1 GB           188 s, 1.2 GB
    train rules         19 s, 1.1 GB           34 s, 1.2 GB
"""

import gc
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
import public_data
import typer
from scale import measure
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from speed.rounds import Rounds

import conceptserve
from conceptserve_training import progress, train

# By name: the label, and its positive class or None for a number.
DATA = {
    "telco": ("Churn", "Yes"),
    "credit": ("Status", "bad"),
    "lending": ("Class", "bad"),
    "adult": ("income", ">50K"),
    "insurance": ("charges", None),
    "california": ("median_house_value", None),
    "compas": ("Two_yr_Recidivism", "1"),
}
_RULES = 10
_EXPLAINED_ROWS = 10_000


class Table(NamedTuple):
    name: str
    rows: pd.DataFrame  # with the column `split`

    def part(self, split: str) -> tuple[pd.DataFrame, np.ndarray]:
        label, positive = DATA[self.name]
        rows = self.rows[self.rows["split"] == split]
        y = rows[label] if positive is None else (rows[label].astype(str) == positive).astype(int)
        return rows.drop(columns=[label, "split"]), y.to_numpy()

    def one_hot(self, split: str) -> np.ndarray:
        """For the peers that take only numbers."""
        medians = self.part("train")[0].median(numeric_only=True)
        return pd.get_dummies(self.part(split)[0].fillna(medians)).to_numpy(float)

    def score(self, predictions: np.ndarray) -> str:
        truth = self.part("test")[1]
        if DATA[self.name][1] is None:
            return f"RMSE {root_mean_squared_error(truth, predictions):,.0f}"
        return f"AUC {roc_auc_score(truth, predictions):.4f}"


def read(source: Path, name: str, scratch: Path) -> Table:
    if name == "adult":
        rows = pd.read_csv(public_data.adult(source / name, scratch), na_values="?")
    elif name == "compas":  # without COMPAS's own score
        rows = pd.read_csv(next((source / name).glob("*.csv"))).drop(columns="score_factor")
        test = train_test_split(rows.index, test_size=0.25, random_state=0)[1]
        rows["split"] = np.where(rows.index.isin(test), "test", "train")
    else:
        files = {split: source / name / f"{split}.csv" for split in ("train", "test")}
        parts = (pd.read_csv(file, na_values=" ").assign(split=s) for s, file in files.items())
        rows = pd.concat(parts, ignore_index=True).drop(columns="customerID", errors="ignore")
    texts = rows.select_dtypes(exclude="number").columns
    return Table(name, rows.astype(dict.fromkeys(texts, "category")))


def ours(family: str, table: Table, scratch: Path) -> conceptserve.LocalModel:
    label, positive = DATA[table.name]
    table.rows.to_csv(file := scratch / f"{table.name}.csv", index=False)
    settings = {"positive": positive} if positive else {"task": "regression"}
    with progress.silenced(True):
        bundle = train(
            family, file, label=label, settings=settings, out=scratch, checkpoints=scratch
        )
    return conceptserve.load(bundle, device="cpu")


def show_ours(family: str, table: Table, scratch: Path) -> conceptserve.LocalModel:
    """Scored on the replies of the exported bundle."""
    began, model = time.perf_counter(), ours(family, table, scratch)
    took, (x, truth) = time.perf_counter() - began, table.part("test")
    replies = model.predict_batch(x)
    text = table.score(np.array([one.explanation.logit for one in replies]))
    if replies[0].interval:
        inside = [
            r.interval.low <= y <= r.interval.high for r, y in zip(replies, truth, strict=True)
        ]
        text += f", coverage {np.mean(inside):.1%}"
    print(
        f"{table.name}, {family}: {text}, {len(model.get_model().concepts)} terms ({took:.0f} s)",
        flush=True,
    )
    return model


def show_peer(title: str, peer, table: Table, inputs: Callable[[str], object]) -> None:
    began = time.perf_counter()
    peer.fit(inputs("train"), table.part("train")[1])
    took, x = time.perf_counter() - began, inputs("test")
    found = peer.predict(x) if DATA[table.name][1] is None else peer.predict_proba(x)[:, 1]
    print(f"{table.name}, {title}: {table.score(found)} ({took:.0f} s)", flush=True)


def boosters(table: Table) -> dict[str, object]:
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
    from lightgbm import LGBMClassifier, LGBMRegressor

    if DATA[table.name][1] is None:
        return {"EBM": ExplainableBoostingRegressor(), "LightGBM": LGBMRegressor(verbose=-1)}
    return {"EBM": ExplainableBoostingClassifier(), "LightGBM": LGBMClassifier(verbose=-1)}


def gam(table: Table, scratch: Path, sides: set[str]) -> None:
    if "ours" in sides:
        show_ours("gam", table, scratch)
    for title, peer in boosters(table).items() if "peers" in sides else ():
        show_peer(title, peer, table, lambda split: table.part(split)[0])


def rules(table: Table, scratch: Path, sides: set[str]) -> None:
    from imodels import GreedyRuleListClassifier, OneRClassifier

    for family in ("rules", "tree") if "ours" in sides else ():
        show_ours(family, table, scratch)
    peers = {
        "greedy rule list": GreedyRuleListClassifier(),
        f"greedy rule list of {_RULES}": GreedyRuleListClassifier(max_depth=_RULES - 1),
        "OneR": OneRClassifier(),
        f"tree of {_RULES} leaves": DecisionTreeClassifier(max_leaf_nodes=_RULES, random_state=0),
    }
    for title, peer in peers.items() if "peers" in sides else ():
        show_peer(title, peer, table, table.one_hot)


def explain(table: Table, scratch: Path, sides: set[str]) -> None:
    """From a DataFrame to every row's prediction and all of its terms."""
    model, (x, y) = ours("gam", table, scratch), table.part("train")
    ebm, trees = (peer.fit(x, y) for peer in boosters(table).values())
    rows = table.part("test")[0].sample(_EXPLAINED_ROWS, replace=True, random_state=0)
    predict = partial(model.predict_batch, rows.reset_index(drop=True), top_k=1000)
    ways = {
        "ours": predict,
        "ours, as a DataFrame": lambda: predict().to_dataframe(),
        "EBM's explain_local": lambda: ebm.explain_local(rows),
        "LightGBM's SHAP values": lambda: trees.predict(rows, pred_contrib=True),
    }

    def milliseconds(way: Callable[[], object]) -> float:
        gc.collect()  # or one way would pay for collecting another's objects
        began = time.perf_counter()
        way()
        return 1000 * (time.perf_counter() - began)

    gc.freeze()
    Rounds({title: partial(milliseconds, way) for title, way in ways.items()}, 7, "ms")


def scale(table: Table, scratch: Path, sides: set[str]) -> None:
    label, positive = DATA[table.name]
    rows = table.rows.drop(columns="split").sample(frac=1, random_state=0)
    for family in ("gam", "rules"):
        for count in (len(rows) // 10, len(rows) // 10 * 10):
            rows[:count].to_csv(scratch / "rows.csv", index=False)
            flags = (
                "--label",
                label,
                *(["--positive", positive] if positive else ["--task=regression"]),
            )
            measure(f"{family}, {count} rows", scratch, "train", family, "rows.csv", *flags)


_WORK = {
    "gam": (gam, "telco,credit,lending,adult,insurance,california"),
    "rules": (rules, "telco,credit,lending,adult,compas"),
    "explain": (explain, "credit"),
    "scale": (scale, "adult"),
}


def main(
    work: Literal["gam", "rules", "explain", "scale"],
    source: Path,
    only: Annotated[str, typer.Option(metavar="A,B", help="These data sets.")] = "",
    side: Literal["ours", "peers", "both"] = "both",
) -> None:
    warnings.filterwarnings("ignore", category=UserWarning)
    run, names = _WORK[work]
    for name in (only or names).split(","):
        with tempfile.TemporaryDirectory() as folder:
            sides = {"ours", "peers"} if side == "both" else {side}
            run(read(source, name, Path(folder)), Path(folder), sides)


if __name__ == "__main__":
    typer.run(main)
