"""conceptserve outcomes"""

import os
import shlex
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conceptserve.cli.table_options import Columns, DecimalMark, Sheet, hints_from, names_in
from conceptserve.cli.text_options import TextColumn
from conceptserve.errors import BundleError, InvalidInputError, listed, quoted

if TYPE_CHECKING:
    from conceptserve.bundle.reading import Bundle
    from conceptserve.cli.input_files import Item
    from conceptserve.decisions.ledger import KnownOutcome
    from conceptserve.decisions.outcomes import Answer
    from conceptserve.tables.table import Hints

_Key = tuple[str | None, str]  # how a version encodes inputs, unless it is deleted, and a hash


def outcomes(
    model: Annotated[Path, typer.Argument(help="A model's folder, such as exported/NAME.")],
    logs: Annotated[list[Path], typer.Argument(help="Each server's --decision-log.")],
    inputs: Annotated[
        list[Path], typer.Option(help="An image, a text file, a table, or a folder. Repeatable.")
    ],
    out: Annotated[Path, typer.Option(help="The .csv or .jsonl file to write.")],
    keep: Annotated[
        str | None, typer.Option(metavar="A,B", help="Copy these other columns too.")
    ] = None,
    text: TextColumn = None,
    columns: Columns = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
) -> None:
    """Write the outcomes sent as feedback, as a table to train on.

    The log holds only hashes of the inputs, so give the inputs that were sent.

    \b
    Example:
      conceptserve outcomes exported/loans decisions.jsonl --inputs applicants.csv --out new.csv
    """
    from conceptserve.cli.outcome_table import OutcomeTable
    from conceptserve.stores.copies import as_given, local_copy

    for path in inputs:
        if not path.exists():
            raise InvalidInputError(f"--inputs: there is no {path}")
    if os.path.realpath(out) in map(os.path.realpath, (*inputs, *logs)):
        raise InvalidInputError(f"--out: {out} is an input; expected a new file's name")
    known = _read_outcomes(logs)
    own = [one for one in known if one.model == model.name] or known
    with local_copy(model, if_stored={one.version for one in own}) as folder:
        bundles, given = _bundles(folder), as_given(folder)
        known = _of_model(known, folder, bundles)
    # A row's hash depends on the version's columns. For a deleted version, any other may fit.
    if (answered := {one.model_sha256 for one in known}) <= {one.sha256 for one in bundles}:
        bundles = [bundle for bundle in bundles if bundle.sha256 in answered]
    table = OutcomeTable([bundle.manifest for bundle in bundles], names_in(keep), out)
    unread: list[str] = []
    items = _items(inputs, bundles[0], text, hints_from(columns, decimal, sheet), out)
    if not (rows := [table.row(*pair) for pair in _joined(known, items, bundles, unread)]):
        why = f" ({unread[0]})" if unread else ""
        raise InvalidInputError(f"--inputs: none of them is the input of an outcome{why}")
    table.write(rows)
    typer.echo(f"Wrote {len(rows):,} of the {len(known):,} outcomes to {out}.")
    if len(rows) < len(known):
        why = f" {len(unread):,} couldn't be read; the first is {unread[0]}" if unread else ""
        typer.echo(f"The inputs of the others are not in --inputs.{why}")
    if warning := _missing_versions(known, bundles, given):
        typer.echo(warning)
    command = ["conceptserve", "train", bundles[0].manifest.family, str(out), "--from", given]
    typer.echo(f"To train on these alone: {shlex.join([*command, *table.flags(rows)])}")


def _bundles(model: Path) -> "list[Bundle]":
    """Those that open, newest first."""
    from conceptserve.bundle.directory import find_versions
    from conceptserve.bundle.reading import open_version

    bundles, failure = [], None
    for path in find_versions(model).values():
        try:
            bundles.append(open_version(path))
        except BundleError as error:
            failure = failure or error
    if not bundles:
        expected = "expected a model's folder, such as exported/NAME"
        raise failure or InvalidInputError(f"{model} has no versions; {expected}")
    return bundles


def _read_outcomes(logs: list[Path]) -> "list[KnownOutcome]":
    import sqlite3

    from conceptserve.decisions.ledger import ledger_path, read_outcomes

    # Rotated logs have no ledger of their own, and a pattern may name the ledger itself.
    named = (log if log.suffix == ".sqlite" else ledger_path(log) for log in logs)
    if not (paths := dict.fromkeys(path.resolve() for path in named if path.is_file())):
        raise InvalidInputError(
            f"there is no {ledger_path(logs[0])}; expected the path that the server was given as "
            "--decision-log, with that file still beside it"
        )
    known = []
    for path in paths:
        try:
            known += read_outcomes(path)
        except sqlite3.Error as error:
            raise InvalidInputError(f"can't read {path}: {error}") from error
    return known


def _of_model(
    known: "list[KnownOutcome]", model: Path, bundles: "list[Bundle]"
) -> "list[KnownOutcome]":
    hashes, name = {bundle.sha256 for bundle in bundles}, model.resolve().name
    names = {one.model for one in known if one.model == name}
    names = names or {one.model for one in known if one.model_sha256 in hashes}  # --model-name
    if not names:
        others = sorted({one.model for one in known})
        has = f"only for {listed(others)}" if others else "the Feedback call records them"
        raise InvalidInputError(f"there are no outcomes for {quoted(name)}; {has}")
    return [one for one in known if one.model in names]


def _missing_versions(known: "list[KnownOutcome]", bundles: "list[Bundle]", model: str) -> str:
    """A warning, or nothing. Only a row's hash depends on the version."""
    from conceptserve.bundle.manifest import TableSpec

    hashes = {bundle.sha256 for bundle in bundles}
    missing = sorted({one.version for one in known if one.model_sha256 not in hashes})
    if not missing or not isinstance(bundles[0].manifest.input, TableSpec):
        return ""
    return (
        f"Warning: {model} lacks version {listed(missing)}, which gave some of these answers. "
        "Their rows may be left out, or mixed up if the categories have changed. Put it back, and "
        "run this again."
    )


def _items(
    paths: list[Path], bundle: "Bundle", text: str | None, hints: "Hints", out: Path
) -> "Iterator[Item]":
    """Uploads may have no suffix, so every file counts."""
    from conceptserve.bundle.manifest import TableSpec, TextSpec
    from conceptserve.cli.input_files import InputReader, Item, holds_rows
    from conceptserve.cli.input_texts import TextInputReader
    from conceptserve.files import files_under
    from conceptserve.results import Column

    spec, reader = bundle.manifest.input, None
    if isinstance(spec, TextSpec):
        reader = TextInputReader(spec.column, text, hints)
    for path in paths:
        for file in files_under(path) if path.is_dir() else [path]:
            if file.resolve() == out.resolve():
                continue
            if isinstance(spec, TableSpec):
                own = [Column(name=one.name, categories=one.categories) for one in spec.columns]
                yield from InputReader(hints, own).read(str(file))
            elif reader and holds_rows(str(file)):
                yield from reader.read(str(file))
            else:
                yield Item(str(file), file)


def _joined(
    known: "Iterable[KnownOutcome]",
    items: "Iterable[Item]",
    bundles: "Sequence[Bundle]",
    unread: list[str],
) -> "Iterator[tuple[Item, Answer]]":
    """Each outcome with its input. Inputs that hash the same take their outcomes in order."""
    from conceptserve.bundle.manifest import TextSpec
    from conceptserve.inputs.raw import raw_input
    from conceptserve.inputs.registry import input_kind

    # If two versions number their categories differently, one hash means another row in each.
    encodings = {bundle.sha256: bundle.manifest.input.model_dump_json() for bundle in bundles}
    by_hash: defaultdict[_Key, deque[Answer]] = defaultdict(deque)
    for one in known:
        by_hash[encodings.get(one.model_sha256), one.input_sha256].append(one.outcome)
    spec = bundles[0].manifest.input
    column = spec.column if isinstance(spec, TextSpec) else None
    manifests = {encodings[bundle.sha256]: bundle.manifest for bundle in bundles}
    kinds = {encoding: input_kind(manifest) for encoding, manifest in manifests.items()}
    last_item: dict[_Key, Item] = {}
    for item in items:
        hashes: dict[_Key, Item] = {}
        problem = None
        for encoding, kind in kinds.items():
            try:
                if isinstance(item.value, InvalidInputError):
                    raise item.value
                if (raw := raw_input(item.value, column)).form in kind.forms:
                    sha256 = kind.sha256(raw)
                    read = item if column is None else item._replace(value=raw)
                    hashes[encoding, sha256] = hashes[None, sha256] = read
            except InvalidInputError as error:
                problem = f"{item.source}: {error}"
        if problem and not hashes:
            unread.append(problem)
        if found := [key for key in hashes if by_hash.get(key)]:
            last_item |= {key: hashes[key] for key in found}
            yield hashes[found[0]], by_hash[found[0]].popleft()
    for key, item in last_item.items():
        yield from ((item, outcome) for outcome in by_hash[key])
