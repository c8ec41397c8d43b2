"""Predictions as a CSV or JSON Lines file."""

import csv
import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.results import Prediction
from conceptserve.wire import Options, Outcome

_MOST_TERMS = 50  # that get columns of their own
# Where a spreadsheet would start a cell, also one that splits lines at semicolons or tabs.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])')
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


class Score(NamedTuple):
    source: str
    kept: Mapping[str, object]  # cells that are copied from the input
    outcome: Outcome


def error_message(error: ConceptServeError) -> str:
    """Which batch an input happened to travel in means nothing to a reader."""
    return re.sub(r"^inputs\[\d+\][.\w]*: ", "", str(error))


def json_line(score: Score) -> str:
    record: dict[str, object] = {"input": score.source}
    if score.kept:
        record["kept"] = score.kept
    if isinstance(outcome := score.outcome, ConceptServeError):
        record["error"] = {"code": outcome.code.name, "message": error_message(outcome)}
    else:
        record |= dataclasses.asdict(outcome)
    return json.dumps(record)


@contextmanager
def writing_scores(
    path: Path, kept: Sequence[str], options: Options
) -> Iterator[Callable[[Score], object]]:
    """The file appears only when it is whole, so a run that fails leaves an earlier one be."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InvalidInputError(f"--out: got {path}; expected a name that ends in .csv or .jsonl")
    aside = path.with_name(f".{uuid.uuid4().hex}")
    try:
        file = aside.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise InvalidInputError(f"--out: can't write to {path.parent}: {error.strerror}") from error
    try:
        with file:
            if path.suffix.lower() == ".csv":
                yield _CsvScores(csv.writer(file), kept, options).write
            else:
                yield lambda score: file.write(json_line(score) + "\n")
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


class _CsvScores:
    def __init__(self, writer: Any, kept: Sequence[str], options: Options) -> None:
        self._writer, self._kept = writer, kept
        self._terms = min(options["top_k"] or 5, _MOST_TERMS)
        parts = ("concept", "value", "contribution")
        self._names = [
            *("label", "probability", "unfamiliar", "error", "warnings"),
            *(["original"] if options["interventions"] else []),
            *(name for name in ("suggestions", "counterfactual") if options.get(name)),
            *("explains", "logit", "bias"),
            *(f"{part}_{rank + 1}" for rank in range(self._terms) for part in parts),
            "remainder",
        ]
        copied = [f"input_{name}" if name in (*self._names, "input") else name for name in kept]
        writer.writerow(map(_as_text, ["input", *copied, *self._names]))

    def write(self, score: Score) -> None:
        if isinstance(score.outcome, ConceptServeError):
            cells: Mapping[str, object] = {"error": error_message(score.outcome)}
        else:
            cells = self._cells(score.outcome)
        row = [score.source, *map(score.kept.get, self._kept), *map(cells.get, self._names)]
        self._writer.writerow(map(_as_text, row))

    def _cells(self, prediction: Prediction) -> dict[str, object]:
        why = prediction.explanation
        cells: dict[str, object] = {
            "label": prediction.label,
            "probability": prediction.probability,
            "unfamiliar": str(prediction.unfamiliar).lower(),
            "warnings": " | ".join(prediction.warnings),
            "original": prediction.original and prediction.original.label,
            "suggestions": " | ".join(one.concept_name for one in prediction.suggestions),
            "explains": f"{why.label} over {why.against}" if why.against else why.label,
            "logit": why.logit,
            "bias": why.bias,
            "remainder": why.remainder + sum(t.contribution for t in why.terms[self._terms :]),
        }
        for rank, term in enumerate(why.terms[: self._terms], start=1):
            cells[f"concept_{rank}"], cells[f"value_{rank}"] = term.concept_name, term.value
            cells[f"contribution_{rank}"] = term.contribution
        if (other := prediction.counterfactual) and other.found:
            changes = (f"{one.intervention.concept} is {one.after}" for one in other.changes)
            cells["counterfactual"] = f"{other.label} if {' and '.join(changes)}"
        return cells


def _as_text(cell: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = "" if cell is None else str(cell)
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)
