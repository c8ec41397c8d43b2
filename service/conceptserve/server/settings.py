"""What an operator may set. `conceptserve serve` makes its flags and variables from this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.devices import DeviceChoice
from conceptserve.runtime.gpu.options import NAMES


def _flag(default: object, help: str, **limits: object) -> Any:
    return field(default=default, metadata={"help": help, **limits})


def _port(default: int, help: str) -> Any:
    return _flag(default, f"The port for {help}; 0 takes a free one.", min=0, max=65535)


@dataclass(frozen=True, kw_only=True)
class Settings:
    directory: Path = _flag(
        Path("exported"),
        "Models, one model, or one bundle: a path, or an s3://, gs:// or az:// URL.",
    )
    model_name: str = _flag("", "Serve only this model, or a single model under this name.")
    host: str = _flag("127.0.0.1", "The address to listen on.")
    http: bool = _flag(True, "Whether to serve JSON and the explorer page.")
    http_port: int = _port(8000, "JSON and the explorer")
    allowed_hosts: str = _flag("", "Host names to accept besides localhost.", metavar="A,B")
    grpc_port: int = _port(8001, "gRPC")
    metrics_port: int = _port(8002, "/metrics, /healthz and /readyz")
    device: DeviceChoice = _flag("auto", "auto chooses for each model, and logs its choice.")
    gpu_options: str = _flag("all", f"all, none, or some of {', '.join(NAMES)}.", metavar="A,B")
    engine_cache: Path | None = _flag(
        None, "The folder for TensorRT's engines; by default ~/.cache/conceptserve/tensorrt."
    )
    workers: int = _flag(1, "Processes that share the ports and the cores.", min=1, max=256)
    max_batch: int | None = _flag(
        None, "The most inputs in one run. The default depends on the input and device.", min=1
    )
    threads: int | None = _flag(
        None, "CPU threads for each model; by default all for images, and 1 for tables.", min=1
    )
    poll_seconds: float = _flag(1, "How often to look for new versions.", min=0.01)
    store_poll_seconds: float = _flag(5, "How often to list an object store.", min=0.01)
    store_versions: int = _flag(
        10, "Copy this many of a model's newest versions, and any pinned or aliased.", min=1
    )
    store_cache: Path | None = _flag(
        None, "Keep the store's copy here, so that a server can start during an outage."
    )
    max_versions: int = _flag(3, "The most versions of a model in memory.", min=1)
    # gRPC's own limit of 4 is smaller than a photo from a phone.
    max_request_mb: int = _flag(64, "The largest request, in MiB.", min=1, max=2047)
    max_queue_requests: int = _flag(1024, "The most calls that a model holds at once.", min=1)
    max_queue_mb: int = _flag(256, "The most MiB of requests that a model holds at once.", min=1)
    max_queue_seconds: float = _flag(10, "Refuse a call that would wait longer.", min=0.001)
    stall_seconds: float = _flag(60, "Fail /healthz if one batch takes longer.", min=1)
    drain_seconds: float = _flag(0, "After SIGTERM, accept calls for this long.", min=0)
    max_connection_seconds: int | None = _flag(
        None, "Make clients reconnect this often.", min=1, max=10**6
    )
    tls_cert: Path | None = _flag(None, "A PEM certificate chain.")
    tls_key: Path | None = _flag(None, "Its PEM private key.")
    tls_client_ca: Path | None = _flag(None, "Require client certificates signed by these.")
    token_file: Path | None = _flag(None, "Require one of these bearer tokens, one per line.")
    decision_log: Path | None = _flag(None, "Append each prediction to this JSON Lines file.")
    feedback_window: int | None = _flag(
        None,
        "How many of the latest decisions can take feedback, at 150 bytes of disk each. By "
        "default 20 million, or none if the log is in a network folder; 0 turns feedback off.",
        min=0,
        max=10**12,
    )
    log_format: Literal["auto", "json", "text"] = _flag(
        "auto", "auto is text on a terminal, and otherwise JSON."
    )
    log_level: Literal["debug", "info", "warning", "error"] = _flag(
        "info", "info has a line for each call."
    )
    store: str = ""  # not a flag: the argument, if it is a URL. Its copy becomes `directory`.
    only: tuple[str, ...] = ()  # not a flag: if given, other models in the directory are ignored

    @property
    def cores(self) -> int:
        """One worker's share."""
        return max(usable_cores() // self.workers, 1)
