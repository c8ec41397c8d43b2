"""conceptserve promote"""

from pathlib import Path
from typing import Annotated

import typer

from conceptserve.bundle.promotions import (
    ALIAS_PATTERN,
    MAX_ALIASES,
    Promotions,
    Trial,
    one_change_at_a_time,
    read_promotions,
    write_promotions,
)
from conceptserve.bundle.versions import read_pin, write_pin
from conceptserve.cli.model_folder import (
    numbered_versions,
    release_lines,
    require_valid,
    valid_defaults,
)
from conceptserve.errors import BundleError, InvalidInputError, listed, quoted


def promote(
    model: Annotated[Path, typer.Argument(help="A model's folder, such as exported/NAME.")],
    version: Annotated[
        int | None, typer.Argument(min=1, help="Leave it out to see what is promoted.")
    ] = None,
    alias: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only give it this alias, for MODEL@NAME.")
    ] = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Try it on live requests, and use none of its answers.")
    ] = False,
    share: Annotated[
        float | None, typer.Option(help="Try it by letting it answer this share, such as 0.1.")
    ] = None,
    end_trial: Annotated[
        bool, typer.Option("--end-trial", help="Stop the --shadow or --share.")
    ] = False,
    remove_alias: Annotated[str | None, typer.Option(metavar="NAME", help="Remove one.")] = None,
) -> None:
    """Make a version the default, name it, or try it out.

    Every server that watches the folder follows. From then on a new version waits until it is
    promoted, or until `rollback --release`.

    \b
    Examples:
      conceptserve promote exported/loans 4 --shadow
      conceptserve promote exported/loans 4 --share 0.1
      conceptserve promote exported/loans 4
      conceptserve promote exported/loans 3 --alias audited
    """
    from conceptserve.stores.copies import as_given, local_copy

    is_trial, removes = shadow or share is not None, end_trial or remove_alias is not None
    _check_arguments(version, alias, share, is_trial, removes)
    copy = local_copy(model, versions=[version] if version else [], write_back=True)
    with copy as folder, one_change_at_a_time(folder):
        versions, state, name = numbered_versions(folder), read_promotions(folder), as_given(folder)
        if version:
            require_valid(versions, version, "VERSION")
        if version and alias is None and not is_trial:
            _make_default(folder, version, state)
        elif version:
            trial = Trial(version=version, share=share or 0, shadow=shadow) if is_trial else None
            _add(folder, versions, version, alias, trial, state)
        elif removes:
            _remove(folder, remove_alias, end_trial, state)
        pin = read_pin(folder)
    default = f"version {pin} is the default" if pin else "the newest valid version is the default"
    typer.echo(f"{name}: {default}")
    trial = state.candidate if pin and state.candidate and state.candidate.version != pin else None
    for line in release_lines(versions, pin, state.aliases, trial):
        typer.echo(f"  {line}")


def _check_arguments(
    version: int | None, alias: str | None, share: float | None, is_trial: bool, removes: bool
) -> None:
    if not version and (alias is not None or is_trial):
        raise InvalidInputError("got no VERSION; expected one with --alias, --shadow or --share")
    if version and removes:
        raise InvalidInputError("got a VERSION; expected none with --end-trial or --remove-alias")
    if alias is not None and not ALIAS_PATTERN.fullmatch(alias):
        raise InvalidInputError(
            f"--alias: got {quoted(alias)}; expected a letter, and then up to 63 letters, digits, "
            "dots, hyphens and underscores"
        )
    if share is not None and not 0 < share <= 1:
        raise InvalidInputError(
            f"--share: got {share:g}; expected a number above 0 and up to 1, such as 0.1 for 10%"
        )


def _make_default(model: Path, version: int, state: Promotions) -> None:
    try:
        pin = read_pin(model)
    except BundleError:  # this command is one way to repair it
        pin = 0
    state.note_default(pin, version)
    if state.candidate and state.candidate.version <= version:
        state.candidate = None
    # The pin is first. A server ignores a candidate that is the default, so it sees one change.
    write_pin(model, version)
    write_promotions(model, state)


def _add(
    model: Path,
    versions: dict[int, Path],
    version: int,
    alias: str | None,
    trial: Trial | None,
    state: Promotions,
) -> None:
    """It also pins the default where it is, so that the next version waits."""
    pin = read_pin(model)
    default = pin or next(valid_defaults(versions, 0, state))
    if trial and version == default:
        raise InvalidInputError(
            f"version {version} is the default already; expected another one to try beside it. "
            f"First choose the one that should answer, with `conceptserve promote {model} VERSION`"
        )
    if alias:
        state.aliases[alias] = version
        if len(state.aliases) > MAX_ALIASES:
            raise InvalidInputError(
                f"--alias: {model} has its limit of {MAX_ALIASES}; use --remove-alias first"
            )
    state.candidate = trial or state.candidate
    if not pin:
        state.note_default(0, default)
        write_pin(model, default)
    write_promotions(model, state)


def _remove(model: Path, alias: str | None, end_trial: bool, state: Promotions) -> None:
    if alias is not None and not state.aliases.pop(alias, None):
        has = f"has {listed(state.aliases, alias)}" if state.aliases else "has no aliases"
        raise InvalidInputError(f"--remove-alias: got {quoted(alias)}; {model} {has}")
    if end_trial:
        state.candidate = None
    write_promotions(model, state)
