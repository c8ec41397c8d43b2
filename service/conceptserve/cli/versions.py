"""conceptserve models, and conceptserve rollback"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from conceptserve.bundle.promotions import (
    Promotions,
    one_change_at_a_time,
    read_promotions,
    write_promotions,
)
from conceptserve.bundle.versions import read_pin, write_pin
from conceptserve.cli import remote
from conceptserve.cli.model_folder import (
    numbered_versions,
    release_lines,
    require_valid,
    valid_defaults,
)
from conceptserve.cli.training import AsJson
from conceptserve.errors import BundleError, InvalidInputError, listed

_EARLIER_VERSIONS = 2  # that are fetched from an object store, to find one that is valid
_SUMMARY = (
    "name",
    "version",
    "family",
    "device",
    "metrics",
    "sha256",
    "versions",
    "pinned_version",
    "aliases",
    "candidate",
)


@remote.with_connection_flags
def models(connection: remote.Connection, as_json: AsJson = False) -> None:
    """List a server's models and rejected versions.

    \b
    Example:
      conceptserve models --server 127.0.0.1:8001
    """
    with connection.client() as client:
        served, rejections = client.list_models(), client.list_rejections()
    if as_json:
        report = {
            "models": [{key: getattr(model, key) for key in _SUMMARY} for model in served],
            "rejections": [dataclasses.asdict(rejection) for rejection in rejections],
        }
        typer.echo(json.dumps(report, default=dataclasses.asdict))
        return
    width = max(len(model.name) for model in served)
    for model in served:
        pinned = f", pinned at {model.pinned_version}" if model.pinned_version else ""
        typer.echo(
            f"{model.name:{width}}  version {model.version}{pinned}  {model.family} on "
            f"{model.device}  (has {listed(reversed(model.versions))})"
        )
        rejected = {one.version for one in rejections if one.model == model.name}
        versions = [version for version in model.versions if version not in rejected]
        for line in release_lines(versions, model.pinned_version, model.aliases, model.candidate):
            typer.echo(f"{'':{width}}  {line}")
    for rejection in rejections:
        which = f" version {rejection.version}" if rejection.version else ""
        typer.echo(f"rejected: {rejection.model}{which}: {rejection.message}")


def rollback(
    model: Annotated[Path, typer.Argument(help="A model's folder, such as exported/NAME.")],
    to: Annotated[
        int | None, typer.Option(min=1, help="The version; by default, the previous one.")
    ] = None,
    release: Annotated[
        bool, typer.Option("--release", help="Remove the pin, so that the newest goes live.")
    ] = False,
) -> None:
    """Pin an earlier version as the default.

    Every server that watches the folder switches to it. It passes over the versions that a
    promotion skipped, and ends any trial. If a candidate has a share of the requests, ending that
    is all it does, unless you give --to.

    \b
    Examples:
      conceptserve rollback exported/flowers
      conceptserve rollback exported/flowers --release
    """
    from conceptserve.stores.copies import as_given, local_copy

    if release and to:
        raise InvalidInputError("got --to and --release; expected one of them")
    earlier = 0 if to or release else _EARLIER_VERSIONS
    copy = local_copy(model, versions=[to] if to else [], earlier=earlier, write_back=True)
    with copy as folder, one_change_at_a_time(folder):
        name, (pin, ended) = as_given(folder), _roll_back(folder, to, release)
    if ended:
        typer.echo(f"The trial of version {ended} has ended.")
    if pin:
        typer.echo(
            f"{name} is pinned at version {pin}. Promote a version to replace it, or run with "
            "--release to remove the pin."
        )
    else:
        typer.echo(f"{name} is not pinned: its newest valid version is the default.")


def _roll_back(model: Path, to: int | None, release: bool) -> tuple[int, int]:
    """Returns the new pin and the version whose trial it ended, each 0 if there is none."""
    versions, state, pin = numbered_versions(model), Promotions(), 0
    try:
        state = read_promotions(model)
        pin = read_pin(model)
    except BundleError as error:
        if not (to or release):  # these need neither file, and may be urgent
            raise
        typer.echo(f"warning: {error}", err=True)
    before, trial = state.model_copy(), state.candidate
    if to:
        require_valid(versions, to, "--to")
    elif not release and trial and trial.share and trial.version != pin > 0:
        to = pin
    elif not release:
        earlier = valid_defaults(versions, pin, state)
        current, to = next(earlier, None), next(earlier, None)
        if to is None:
            which = f" before version {current}" if current else ""
            fix = f"; `conceptserve promote {model} --end-trial` ends its trial" if trial else ""
            raise InvalidInputError(f"{model} has no valid version{which} to roll back to{fix}")
    write_pin(model, to or 0)
    state.candidate = None
    state.note_default(pin, to or 0)
    if state != before:
        write_promotions(model, state)
    return to or 0, trial.version if trial else 0
