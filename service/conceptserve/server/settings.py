"""What an operator may set, and the limits that are fixed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.devices import DeviceChoice

MB = 2**20
MAX_BATCH_INPUTS = 4096
MAX_REPLY_BYTES = 64 * MB

LogFormat = Literal["auto", "json", "text"]
LogLevel = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `conceptserve serve`, which describes each of them."""

    directory: Path
    model_name: str = ""
    host: str = "127.0.0.1"
    http: bool = True
    http_port: int = 0
    allowed_hosts: str = ""
    grpc_port: int = 0
    metrics_port: int = 0
    device: DeviceChoice = "auto"
    workers: int = 1
    max_batch: int | None = None
    threads: int | None = None
    poll_seconds: float = 1
    max_versions: int = 3
    max_request_mb: int = 64  # gRPC's own limit of 4 is smaller than a photo from a phone
    max_queue_requests: int = 1024
    max_queue_mb: int = 256
    max_queue_seconds: float = 10
    stall_seconds: float = 60
    drain_seconds: float = 0
    max_connection_seconds: int | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    decision_log: Path | None = None
    log_format: LogFormat = "auto"
    log_level: LogLevel = "info"
    only: tuple[str, ...] = ()  # if given, other models in the directory are left alone

    @property
    def cores(self) -> int:
        """One worker's share."""
        return max(usable_cores() // self.workers, 1)
