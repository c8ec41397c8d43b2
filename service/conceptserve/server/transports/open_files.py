"""Sharing the process's file descriptors between the ports, so that none can starve the others."""

import sys
from contextlib import suppress

MAX_CONNECTIONS = 10_000  # on each of the HTTP and gRPC ports, in one process
_FEWEST_CONNECTIONS = 16
_RESERVED_FILES = 256  # for the metrics port, bundles, logs and a GPU's driver

if sys.platform != "win32":
    import resource


def raise_file_limit() -> None:
    """Raises the soft limit, which is often 1,024, as far as the ports need and the system lets."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_CONNECTIONS + _RESERVED_FILES
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError, OSError):  # macOS may allow fewer than its hard limit says
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def max_connections() -> int:
    """How many connections the HTTP port may hold, and the gRPC port as well."""
    if sys.platform != "win32":
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if soft != resource.RLIM_INFINITY:
            return max(min((soft - _RESERVED_FILES) // 2, MAX_CONNECTIONS), _FEWEST_CONNECTIONS)
    return MAX_CONNECTIONS
