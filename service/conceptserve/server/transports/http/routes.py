"""What an HTTP route receives and returns, apart from the library that serves it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from conceptserve.server.telemetry.calls import Call

JSON = "application/json"


class HttpRequest(NamedTuple):
    path: dict[str, str]
    query: Mapping[str, str]
    headers: Mapping[str, str]  # whose keys ignore case
    body: bytes


class Reply(NamedTuple):
    body: bytes
    media_type: str = JSON
    status: int = 200
    headers: Mapping[str, str] = {}


@dataclass
class Route:
    verb: str
    path: str  # with {name} for a variable segment
    method: str  # its name in the log and the metrics
    answer: Callable[[HttpRequest, Call], Awaitable[Reply]]
    is_probe: bool = False  # a probe needs no token, and is neither logged nor traced

    def __post_init__(self) -> None:
        self.pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", self.path))
