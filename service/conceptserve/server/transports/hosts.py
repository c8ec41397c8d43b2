"""Checking a request's Host against DNS rebinding, where a site points its own name at us."""

import ipaddress
from collections.abc import Callable
from functools import lru_cache

from conceptserve.errors import ForbiddenError, quoted
from conceptserve.server.ports import is_loopback
from conceptserve.server.settings import Settings


class HostChecker:
    """Immutable, so any thread may use it."""

    def __init__(self, settings: Settings, any_address: bool = False) -> None:
        """`any_address` passes every Host that is no name, since only a name can be rebound."""
        names = (name.strip().lower() for name in settings.allowed_hosts.split(","))
        self._allowed = frozenset(_name_in(name) for name in names if name)
        self._checks_hosts = bool(self._allowed) or is_loopback(settings.host)
        self._any_address = any_address

    def check(self, host: str) -> None:
        """Raises ForbiddenError. `host` is in lower case."""
        if not self._checks_hosts or (name := _name_in(host)) in self._allowed or is_loopback(name):
            return
        if not (self._any_address and _is_no_name(name)):
            address = "an IP address" if self._any_address else "a loopback address"
            raise ForbiddenError(
                f"got the Host {quoted(host)}; expected localhost, {address}, or a name in the "
                "server's --allowed-hosts"
            )


def metrics_host_check(settings: Settings) -> Callable[[str], None]:
    """Probes and scrapes reach a pod by its address, which no setting can list.

    Beyond loopback any name passes too, since --allowed-hosts needn't list a scraper's.
    """
    if not is_loopback(settings.host):
        return lambda host: None
    return HostChecker(settings, any_address=True).check


@lru_cache(64)
def _name_in(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdecimal() else host).removeprefix("[").removesuffix("]")


def _is_no_name(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return not text  # some load balancers' probes send no Host
    return True
