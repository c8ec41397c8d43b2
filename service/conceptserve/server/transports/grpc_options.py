"""The settings of gRPC's own transport."""

from conceptserve.protocol.limits import MB
from conceptserve.server.settings import Settings


def server_options(settings: Settings) -> list[tuple[str, int]]:
    options = [
        # Share the port only with workers. Otherwise a second server would take half of the calls.
        ("grpc.so_reuseport", int(settings.workers > 1)),
        ("grpc.max_receive_message_length", settings.max_request_mb * MB),
        # BDP probing grows each stream's window to megabytes, which unread requests then fill.
        ("grpc.http2.bdp_probe", 0),
        # Above these limits, gRPC cancels calls before we can refuse them with a retry hint.
        ("grpc.server.max_pending_requests", 8192),
        ("grpc.server.max_pending_requests_hard_limit", 16384),
    ]
    if seconds := settings.max_connection_seconds:
        options.append(("grpc.max_connection_age_ms", 1000 * seconds))
    return options
