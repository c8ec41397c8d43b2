"""Predictions as a CSV, Parquet or JSON Lines file."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from conceptserve.cli.parquet_scores import FLAGS, ParquetScores
from conceptserve.display.frames import Layout, flat_columns
from conceptserve.display.passages import passage
from conceptserve.drafts import replacing
from conceptserve.errors import ConceptServeError, InvalidInputError
from conceptserve.explain.options import DEFAULT_TOP_K, Options
from conceptserve.results import ModelInfo, Outcome, Span
from conceptserve.tables.cells import as_texts

_MOST_TERMS = 50  # that get columns of their own
_FORMULA_SIGNS = re.compile(r"[=+\-@＝＋－＠]")
# What a spreadsheet skips before a sign. Each run is matched once, so the time stays linear.
_BEFORE_A_SIGN = re.compile(rf'(?<![\s"])[\s"]*+(?={_FORMULA_SIGNS.pattern})')
_MARKED_BREAKS = str.maketrans({mark: f"{mark}'" for mark in "\t\r\n"})
_NEEDS_QUOTES = re.compile('[,"\r\n]')
_SPECIAL = re.compile(f"{_FORMULA_SIGNS.pattern[:-1]}{_NEEDS_QUOTES.pattern[1:]}")  # either kind
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


class Score(NamedTuple):
    source: str
    kept: Mapping[str, object]  # cells that are copied from the input
    outcome: Outcome
    text: str | None = None  # that the spans refer to


def error_message(error: ConceptServeError) -> str:
    """Without the input's position in its batch, which means nothing to a reader."""
    return re.sub(r"^inputs\[\d+\][.\w]*: ", "", str(error))


def json_line(score: Score) -> str:
    record: dict[str, Any] = {"input": score.source}
    if score.kept:
        record["kept"] = score.kept
    if isinstance(outcome := score.outcome, ConceptServeError):
        record["error"] = {"code": outcome.code.name, "message": error_message(outcome)}
    else:
        record |= dataclasses.asdict(outcome)
        for term in (*record["explanation"]["terms"], *record["reasons"]) if score.text else ():
            term["passage"] = term["span"] and passage(score.text or "", Span(**term["span"]))
    return json.dumps(record)


def kept_cell(cell: object) -> object:
    """JSON has no NaN, which becomes None, and no infinities, which become text."""
    if not isinstance(cell, float | list | dict):
        return cell
    return json.loads(json.dumps(cell), parse_constant=lambda name: None if name == "NaN" else name)


@contextmanager
def writing_scores(
    path: Path, kept: Sequence[str], options: Options, model: ModelInfo
) -> Iterator[Callable[[Sequence[Score]], object]]:
    """The file appears only when it is complete, so a failed run leaves an earlier file intact."""
    if (suffix := path.suffix.lower()) not in (".csv", ".jsonl", ".parquet", ".pq"):
        raise InvalidInputError(
            f"--out: got {path}; expected a name that ends in .csv, .parquet or .jsonl"
        )
    table = _ScoreTable(kept, options, model)
    with replacing(path) as draft, ExitStack() as stack:
        try:
            file = stack.enter_context(draft.open("wb"))
        except OSError as error:
            message = f"--out: can't write to {path.parent}: {error.strerror}"
            raise InvalidInputError(message) from error

        def write_lines(lines: Iterable[str], end: str) -> None:
            file.write(end.join([*lines, ""]).encode(errors="backslashreplace"))

        if suffix == ".jsonl":
            yield lambda scores: write_lines(map(json_line, scores), "\n")
        elif suffix == ".csv":
            write_lines([",".join(as_cells([*table.copied, *table.own]))], "\r\n")
            yield lambda scores: write_lines(table.csv_lines(scores), "\r\n")
        else:
            parquet = stack.enter_context(closing(ParquetScores(file, table.copied, table.own)))
            yield lambda scores: parquet.write(table.columns(scores, None))


class _ScoreTable:
    """A row for each score: the columns `copied` from the input, and then the model's `own`."""

    def __init__(self, kept: Sequence[str], options: Options, model: ModelInfo) -> None:
        self._kept = kept
        terms = min(options["top_k"] or DEFAULT_TOP_K, _MOST_TERMS)
        optional = ["original"] if options["interventions"] else []
        optional += [name for name in ("suggestions", "counterfactual") if options.get(name)]
        optional += ["rule"] * any(concept.rule for concept in model.concepts)
        optional += ["model_labelled"] * any(concept.model_labelled for concept in model.concepts)
        optional += ["spans"] * bool(model.text)
        labels = model.classes if model.task == "multilabel" else ()
        self._layout = Layout(terms, optional, model.task, model.positive, labels, options["label"])
        self.own = list(flat_columns([], self._layout, "", []))
        taken = (*self.own, "input")
        self.copied = ["input", *(f"input_{name}" if name in taken else name for name in kept)]

    def columns(self, scores: Sequence[Score], missing: str | None) -> list[list[Any]]:
        outcomes = [score.outcome for score in scores]
        cells = flat_columns(outcomes, self._layout, missing, [one.text or "" for one in scores])
        cells["error"] = [
            error_message(one) if isinstance(one, Exception) else missing for one in outcomes
        ]
        kept = [[score.kept.get(name) for score in scores] for name in self._kept]
        return [[score.source for score in scores], *kept, *cells.values()]

    def csv_lines(self, scores: Sequence[Score]) -> Iterable[str]:
        columns = self.columns(scores, "")
        for index, name in enumerate(self.own, len(self.copied)):
            if name in FLAGS:
                columns[index] = [str(flag).lower() for flag in columns[index]]
        return map(",".join, zip(*map(as_cells, columns), strict=True))


def as_cells(values: list[Any]) -> list[str]:
    """A column's cells. The csv module would scan every character, at five times the cost."""
    types = set(map(type, values))
    if types == {float}:
        return as_texts(values)
    texts = values if types == {str} else ["" if one is None else str(one) for one in values]
    if not _SPECIAL.search("".join(texts)):
        return texts
    cells = {text: _escaped(text) for text in set(texts)}
    return list(map(cells.__getitem__, texts))


def _escaped(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if _FORMULA_SIGNS.search(text) and not _NUMBER.fullmatch(text):
        text = _BEFORE_A_SIGN.sub(_with_apostrophes, text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _with_apostrophes(run: re.Match[str]) -> str:
    """Marks where a spreadsheet would start a cell, also one that splits at semicolons or tabs."""
    starts_a_cell = run.start() == 0 or run.string[run.start() - 1] == ";"
    return "'" * starts_a_cell + run[0].translate(_MARKED_BREAKS)
