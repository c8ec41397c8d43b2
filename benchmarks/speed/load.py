"""One load generator for every server: libcurl, which speaks both HTTP/1.1 and gRPC's HTTP/2.

It takes far less of the shared cores than a gRPC client in Python would. Each distinct reply is
kept, and checked once the clock has stopped.
"""

import select
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import pycurl

_WARM_UP = 0.15  # of the time, before it


@dataclass(frozen=True)
class Endpoint:
    url: str
    bodies: list[bytes] | list[list[bytes]]  # a list is the messages of one stream
    check: Callable[[int, Any], None]  # raises unless this is the right reply to that body
    grpc: bool = True
    headers: list[str] = field(default_factory=list)
    rows: int = 1  # in each body


@dataclass(frozen=True)
class Pace:
    per_second: float
    median_ms: float


def drive(endpoint: Endpoint, callers: int, seconds: float) -> Pace:
    """Each caller sends its next body as soon as the last is answered."""
    bodies = [_framed(body) if endpoint.grpc else body for body in endpoint.bodies]
    turns, replies, times = count(), set(), []
    # Several connections, since one stays with one of a server's workers.
    groups = [pycurl.CurlMulti() for _ in range(min(callers, 8) if endpoint.grpc else 1)]
    handles = [_handle(endpoint) for _ in range(callers)]
    start = perf_counter() + _WARM_UP * seconds
    end = start + seconds

    def send(group: pycurl.CurlMulti, handle: pycurl.Curl) -> None:
        handle.turn, handle.sent = next(turns) % len(bodies), perf_counter()
        handle.setopt(pycurl.POSTFIELDS, bodies[handle.turn])
        group.add_handle(handle)

    for index, handle in enumerate(handles):
        send(groups[index % len(groups)], handle)
    busy = callers
    while busy:
        progressed = False
        for group in groups:
            group.perform()
            _, done, failed = group.info_read()
            if failed:
                raise ConnectionError(f"{endpoint.url}: {failed[0][2]}")
            for handle in done:
                progressed = True
                times.append((handle.sent, now := perf_counter()))
                replies.add((handle.turn, b"".join(handle.chunks)))
                handle.chunks.clear()
                group.remove_handle(handle)
                if now < end:
                    send(group, handle)
                else:
                    busy -= 1
        if not progressed:
            sockets = [group.fdset() for group in groups]
            select.select(*([fd for each in sockets for fd in each[i]] for i in range(3)), 0.01)
    for closable in (*handles, *groups):
        closable.close()

    for turn, reply in replies:  # a failed gRPC call has no message, and so fails here too
        if isinstance(endpoint.bodies[turn], list):
            endpoint.check(turn, _messages(reply))
        else:
            endpoint.check(turn, reply[5:] if endpoint.grpc else reply)
    sent, answered = np.array(times).T
    # A call that straddles an end of the period counts for its share inside.
    inside = (answered.clip(start, end) - sent.clip(start, end)) / (answered - sent)
    median = np.median((answered - sent)[answered > start])
    return Pace(endpoint.rows * inside.sum() / seconds, 1000 * median)


def _framed(message: bytes | list[bytes]) -> bytes:
    if isinstance(message, list):
        return b"".join(map(_framed, message))
    return b"\0" + len(message).to_bytes(4, "big") + message


def _messages(reply: bytes) -> list[bytes]:
    messages, start = [], 0
    while start < len(reply):
        end = start + 5 + int.from_bytes(reply[start + 1 : start + 5], "big")
        messages.append(reply[start + 5 : end])
        start = end
    return messages


def _handle(endpoint: Endpoint) -> pycurl.Curl:
    handle, headers = pycurl.Curl(), ["Expect:", *endpoint.headers]
    if endpoint.grpc:
        headers += ["content-type: application/grpc", "te: trailers"]
        handle.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE)
        handle.setopt(pycurl.PIPEWAIT, 1)
    handle.chunks = []
    handle.setopt(pycurl.URL, endpoint.url)
    handle.setopt(pycurl.PROXY, "")
    handle.setopt(pycurl.TIMEOUT, 120)
    handle.setopt(pycurl.HTTPHEADER, headers)
    handle.setopt(pycurl.WRITEFUNCTION, handle.chunks.append)
    return handle
