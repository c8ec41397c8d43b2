"""conceptserve serve"""

import dataclasses
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from conceptserve.server.settings import Settings
from conceptserve.stores.address import address_of


def serve(**flags: Any) -> None:
    """Serve models over gRPC and HTTP.

    New versions are loaded and swapped in as they appear in the directory.

    \b
    Examples:
      conceptserve serve exported --device cuda
      conceptserve serve s3://bucket/models
    """
    place = flags.pop("directory")
    flags |= {"store": place} if address_of(place) else {"directory": Path(place)}
    settings = Settings(**flags)
    if settings.workers > 1:
        from conceptserve.server.workers.supervisor import supervise

        supervise(settings)
    else:
        from conceptserve.server.app import serve_in_this_process

        serve_in_this_process(settings)


def _parameter(setting: dataclasses.Field[Any]) -> Parameter:
    kind: Any = typer.Option
    value_type, default = setting.type, setting.default
    if setting.name == "directory":  # as text, since a Path would drop one of a URL's slashes
        kind, value_type, default = typer.Argument, str, str(default)
    flag = kind(envvar=f"CONCEPTSERVE_{setting.name.upper()}", **setting.metadata)
    annotation = Annotated[value_type, flag]  # type: ignore[valid-type]
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_PARAMETERS = [_parameter(setting) for setting in dataclasses.fields(Settings) if setting.metadata]
serve.__signature__ = Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
