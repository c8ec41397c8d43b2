"""The settings of gRPC's own transport."""

from conceptserve.protocol.limits import MB
from conceptserve.server.settings import Settings
from conceptserve.server.transports.open_files import max_connections

_HANDSHAKE_SECONDS = 30
_IDLE_SECONDS = 300  # with no call or stream open; a client connects again when it needs to
_PING_SECONDS = 60  # of silence before a ping, and then for its answer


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
        ("grpc.max_allowed_incoming_connections", max_connections()),
        ("grpc.server_handshake_timeout_ms", round(1000 * _HANDSHAKE_SECONDS)),
        ("grpc.max_connection_idle_ms", round(1000 * _IDLE_SECONDS)),
        # These free the calls and replies of a client that has frozen or vanished.
        ("grpc.keepalive_time_ms", round(1000 * _PING_SECONDS)),
        ("grpc.keepalive_timeout_ms", round(1000 * _PING_SECONDS)),
        ("grpc.http2.ping_timeout_ms", round(1000 * _PING_SECONDS)),
    ]
    if seconds := settings.max_connection_seconds:
        options.append(("grpc.max_connection_age_ms", 1000 * seconds))
    return options
