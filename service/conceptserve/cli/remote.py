"""The options of every command that calls a server."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from conceptserve.bundle.promotions import read_promotions
from conceptserve.bundle.versions import is_bundle, is_unfinished, version_folders
from conceptserve.client.clients import DEFAULT_ADDRESS, Client
from conceptserve.client.connection import Tls
from conceptserve.errors import InvalidInputError, listed, quoted


@dataclass(frozen=True, kw_only=True)
class Connection:
    """Each field is a flag of the commands that use `with_connection_flags`."""

    server: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help=f"The gRPC address.  [default: {DEFAULT_ADDRESS}]"),
    ] = None
    token_file: Annotated[
        Path | None, typer.Option(help="A file with a bearer token. Or set CONCEPTSERVE_TOKEN.")
    ] = None
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS. Implied by any --tls-* flag.")] = (
        False
    )
    tls_ca: Annotated[Path | None, typer.Option(help="CA certificates to trust.")] = None
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate for mutual TLS.")] = None
    tls_key: Annotated[Path | None, typer.Option(help="The private key of --tls-cert.")] = None

    def client(self) -> Client:
        token, tls = self.credentials()
        return Client(self.server or DEFAULT_ADDRESS, token=token, tls=tls)

    def credentials(self) -> tuple[str | None, Tls | None]:
        token = os.environ.get("CONCEPTSERVE_TOKEN") or None
        if file := self.token_file:
            lines = map(str.strip, file.read_text("utf-8-sig", errors="replace").splitlines())
            token = next((line for line in lines if line and not line.startswith("#")), None)
            if token is None:
                raise InvalidInputError(f"--token-file: {file} is empty; expected a token")
        tls = Tls(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key)
        return token, tls if self.tls or tls != Tls() else None


def with_connection_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `Connection`, and passes them to it as `connection`."""
    flags = inspect.signature(Connection).parameters

    @wraps(command)
    def wrapper(**values: Any) -> None:
        connection = Connection(**{name: values.pop(name) for name in flags})
        command(connection=connection, **values)

    parameters = {**inspect.signature(command).parameters, **flags}
    del parameters["connection"]
    wrapper.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: one.annotation for name, one in parameters.items()}
    return wrapper


def is_path(model: str) -> bool:
    """A bare name means a served model, unless a folder of that name holds a bundle or a draft."""
    folder = Path(model)
    folders = [folder, *version_folders(folder)]
    return folder.name != model or any(map(is_bundle, folders)) or is_unfinished(folder)


def bundle_path(model: str) -> Path:
    """The path itself, or for FOLDER@ALIAS that version's folder."""
    folder, _, alias = model.rpartition("@")
    if not folder or Path(model).exists() or not version_folders(Path(folder)):
        return Path(model)
    if alias not in (aliases := read_promotions(Path(folder)).aliases):
        has = f"the aliases {listed(aliases, alias)}" if aliases else "no aliases"
        raise InvalidInputError(f"got the alias {quoted(alias)}; {folder} has {has}")
    return Path(folder, str(aliases[alias]))
