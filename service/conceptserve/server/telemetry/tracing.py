"""Whether the OTEL_* variables ask for traces. OpenTelemetry is imported only if they do."""

import logging
import os
from typing import TYPE_CHECKING

from conceptserve.errors import InvalidInputError, listed, quoted

if TYPE_CHECKING:
    from conceptserve.server.telemetry.spans import Tracer

_EXPORTERS = ("otlp", "console", "none")
_PROTOCOLS = ("grpc", "http/protobuf")
_GRPC_PORT = ":4317"

log = logging.getLogger(__name__)


def start_tracing() -> "Tracer | None":
    """It only logs a mistake, since a platform may set these variables for every program."""
    try:
        if not (exporters := requested_exporters()):
            return None
        from conceptserve.server.telemetry.spans import Tracer

        propagators = _names(_variable("OTEL_PROPAGATORS") or "tracecontext")
        tracer = Tracer(exporters, [] if "none" in propagators else propagators)
    except ImportError as error:
        log.error(
            "serving without traces: the OTEL_* variables ask for them, but %s can't be imported. "
            "Run pip install 'conceptserve[traces]', or set OTEL_SDK_DISABLED=true",
            error.name,
        )
    except Exception as error:  # the SDK's errors for a bad variable share no narrower base
        log.error("serving without traces: %s. Correct the OTEL_* variables", error)
    else:
        log.info("exporting traces by %s", " and ".join(exporters))
        return tracer
    return None


def requested_exporters() -> list[str]:
    """Each is "console" or an OTLP protocol. The SDK itself reads their other settings."""
    endpoint = _otlp_variable("ENDPOINT")[1]
    names = _names(_variable("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none"))
    if "none" in names or _variable("OTEL_SDK_DISABLED") == "true":
        return []
    for name in names:
        _check("OTEL_TRACES_EXPORTER", name, _EXPORTERS)
    return [_protocol(endpoint) if name == "otlp" else name for name in names]


def _protocol(endpoint: str) -> str:
    """SDKs differ in their default, so an endpoint on gRPC's standard port may come without one."""
    variable, protocol = _otlp_variable("PROTOCOL")
    if not protocol:
        return "grpc" if endpoint.rstrip("/").endswith(_GRPC_PORT) else "http/protobuf"
    _check(variable, protocol, _PROTOCOLS)
    return protocol


def _otlp_variable(suffix: str) -> tuple[str, str]:
    """The name and value of the one for traces if it is set, or else of the general one."""
    own, general = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}", f"OTEL_EXPORTER_OTLP_{suffix}"
    name = own if _variable(own) else general
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _names(value: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in value.split(",") if name.strip()))


def _check(variable: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InvalidInputError(
            f"{variable}: got {quoted(value)}; expected one of {listed(allowed)}"
        )
