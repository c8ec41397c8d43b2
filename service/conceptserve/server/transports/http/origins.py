"""Keeping other sites' pages from using the server through a visitor's browser."""

from collections.abc import Mapping

from conceptserve.errors import ForbiddenError
from conceptserve.server.settings import Settings
from conceptserve.server.transports.hosts import HostChecker


class OriginChecker:
    def __init__(self, settings: Settings) -> None:
        self._hosts = HostChecker(settings)

    def check(self, headers: Mapping[str, str], opens_the_page: bool) -> None:
        """Only browsers send Origin and Sec-Fetch-Site, and a page can't forge them."""
        self._hosts.check(host := headers.get("Host", "").lower())
        site, origin = headers.get("Sec-Fetch-Site"), headers.get("Origin")
        if site:
            # Other sites may link to the page.
            is_own = site in ("same-origin", "none") or opens_the_page
        else:
            is_own = origin is None or origin.lower().partition("://")[2] == host
        if not is_own:
            raise ForbiddenError(
                "got a request from another site's page; expected one from the explorer, or from "
                "a program"
            )
