"""Calls as OpenTelemetry spans. Only `start_tracing` imports this, since it needs an extra."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.metadata import entry_points, version
from time import monotonic, time_ns
from typing import Any
from urllib.parse import quote

from opentelemetry import trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from conceptserve.errors import listed, quoted
from conceptserve.server.telemetry.stages import Stages

_NAME = "conceptserve"
_CLOSE_SECONDS = 2
_PATH_CHARACTERS = 256
_OPEN_INFERENCE_METHODS = frozenset(
    {"ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer"}
)
# By the semantic conventions, the other codes are the caller's doing and leave the status unset.
_SERVER_FAULTS = frozenset(
    {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}
)

log = logging.getLogger(__name__)


class Tracer:
    """Exports on the SDK's threads, which drop spans while their queue is full."""

    def __init__(self, exporters: Sequence[str], propagators: Sequence[str]) -> None:
        self._propagator = _propagator(propagators)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer(_NAME, version(_NAME))
        # It would log a line for each call that has a malformed tracestate.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def begin(self, protocol: str, method: str, headers: Mapping[str, str]) -> "CallTrace":
        name, attributes = method, {}
        if protocol == "grpc":
            service = "conceptserve.v1.PredictionService"
            if method in _OPEN_INFERENCE_METHODS:
                service = "inference.GRPCInferenceService"
            name = f"{service}/{method}"
            attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        parent = self._propagator.extract(headers)
        return CallTrace(self._tracer, name, parent, attributes)

    def close(self) -> None:
        """Sends the remaining spans. The SDK alone would wait 30 s for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)
        if closing.is_alive():
            log.warning("dropped the last spans, which weren't sent in %d s", _CLOSE_SECONDS)


class CallTrace:
    """A call's server span. Its stages become child spans when it ends. For the event loop."""

    def __init__(
        self, tracer: trace.Tracer, name: str, parent: Any, attributes: Mapping[str, str]
    ) -> None:
        self._tracer, self._is_grpc = tracer, bool(attributes)
        self._began, self._began_ns = monotonic(), time_ns()
        self._span = tracer.start_span(
            name, parent, trace.SpanKind.SERVER, attributes, start_time=self._began_ns
        )
        self.id = trace.format_trace_id(self._span.get_span_context().trace_id)
        self.stages = Stages() if self._span.is_recording() else None

    def describe_http(self, verb: str, route: str, path: str, scheme: str) -> None:
        self._span.update_name(f"{verb} {route}")
        self._span.set_attributes(
            {
                "http.request.method": verb,
                "http.route": route,
                "url.path": quote(path[:_PATH_CHARACTERS], "/:@", errors="replace"),
                "url.scheme": scheme,
            }
        )

    def end(self, code: str, http_status: int, own: Mapping[str, str | int]) -> None:
        """`own` are attributes outside the conventions. No message is kept: it may quote inputs."""
        if not self.stages:
            return
        span, now = self._span, monotonic()
        attributes = {f"{_NAME}.{key}": value for key, value in own.items()}
        if self._is_grpc:
            attributes["rpc.status_code"] = code
        elif http_status:  # a caller that has left gets none
            attributes["http.response.status_code"] = http_status
        if code in _SERVER_FAULTS if self._is_grpc else http_status >= 500:
            attributes["error.type"] = code if self._is_grpc else str(http_status)
            span.set_status(trace.StatusCode.ERROR)
        span.set_attributes(attributes)
        parent = trace.set_span_in_context(span)
        for name, stage in self.stages.until(now).items():
            details: dict[str, float] = {}
            if stage.batch_size:
                details[f"{_NAME}.batch_size"] = stage.batch_size
            if stage.jobs > 1:
                details |= {f"{_NAME}.jobs": stage.jobs, f"{_NAME}.busy_seconds": stage.seconds}
            start, end = self._epoch_ns(stage.start), self._epoch_ns(min(stage.end, now))
            self._tracer.start_span(name, parent, attributes=details, start_time=start).end(end)
        span.end(self._epoch_ns(now))

    def _epoch_ns(self, moment: float) -> int:
        return self._began_ns + round(1e9 * (moment - self._began))


def _resource() -> Resource:
    """What the variables say overrides these defaults. The process tells workers apart."""
    defaults: dict[str, str | int] = {"service.version": version(_NAME), "process.pid": os.getpid()}
    resource = Resource(defaults).merge(Resource.create())
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: _NAME}))
    return resource


def _propagator(names: Sequence[str]) -> CompositePropagator:
    """OpenTelemetry's own loader fails on one that isn't installed, and would end all tracing."""
    installed = entry_points(group="opentelemetry_propagator")
    for name in names:
        if name not in installed.names:
            log.warning(
                "OTEL_PROPAGATORS: ignoring %s; expected one of %s. Install its package to use it",
                quoted(name),
                listed(sorted(installed.names)),
            )
    return CompositePropagator([installed[one].load()() for one in names if one in installed.names])


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    module = import_module(f"opentelemetry.exporter.otlp.proto.{name[:4]}.trace_exporter")
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter
