"""Clients that do what no library lets them, such as leaving a reply unread."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

DATA, HEADERS, SETTINGS, PING = 0, 1, 4, 6  # HTTP/2's frame types


def host_and_port(address):
    parts = urlsplit(address if "//" in address else f"//{address}")
    return parts.hostname, parts.port


def connect(address):
    return socket.create_connection(host_and_port(address), timeout=20)


def read_until_closed(connection):
    """Raises TimeoutError if the server keeps the connection open."""
    received = bytearray()
    with suppress(ConnectionError):
        while chunk := connection.recv(2**16):
            received += chunk
    return bytes(received)


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS) + frame(SETTINGS, flags=1)


def grpc_call(path, message):
    """The frames of a call with a message of up to 16 kB, on a new connection."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    body = len(message).to_bytes(5) + message
    return HTTP2_GREETING + frame(HEADERS, 4, 1, block) + frame(DATA, 1, 1, body)


def answer_pings_until_closed(connection):
    """Grants no flow-control window. Returns how many bytes of messages came."""
    received = 0
    with suppress(ConnectionError), connection.makefile("rb") as file:
        while head := file.read(9):
            payload = file.read(int.from_bytes(head[:3]))
            received += len(payload) * (head[3] == DATA)
            if head[3] == PING:
                connection.sendall(frame(PING, 1, 0, payload))
    return received
