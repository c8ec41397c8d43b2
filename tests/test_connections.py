"""Connections that send nothing or read nothing, and the metrics port's Host check."""

import json
import resource
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from conceptserve import Client
from conceptserve.errors import ForbiddenError
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry import monitoring
from conceptserve.server.transports import grpc_options, grpc_unread, open_files
from conceptserve.server.transports.hosts import metrics_host_check
from conceptserve.server.transports.http import connections
from conceptserve.v1 import prediction_pb2 as pb
from raw_sockets import (
    HTTP2_GREETING,
    answer_pings_until_closed,
    connect,
    grpc_call,
    host_and_port,
    read_until_closed,
)
from servers import eventually, fetch, held, probe, serving

BATCH = "/conceptserve.v1.PredictionService/PredictBatch"


@pytest.fixture(params=["plain", "tls"])
def tls(request, tmp_path):
    """The server's settings, and the client's context."""
    if request.param == "plain":
        return {}, None
    authority, context, file = trustme.CA(), ssl.create_default_context(), tmp_path / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    authority.configure_trust(context)
    return {"tls_cert": file, "tls_key": file}, context


def post(path, body):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def test_the_soft_limit_on_files_is_raised_and_the_ports_stay_within_it():
    program = (
        "import resource as r; from conceptserve.server.transports.open_files import *;"
        "r.setrlimit(r.RLIMIT_NOFILE, (300, 1024)); raise_file_limit();"
        "print(r.getrlimit(r.RLIMIT_NOFILE)[0], max_connections())"
    )
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 1024
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1024", b"384"]


def test_the_longest_idle_connection_makes_room_for_a_new_one(directory, monkeypatch, tls):
    monkeypatch.setattr(open_files, "MAX_CONNECTIONS", 16)
    monkeypatch.setattr(monitoring, "_MAX_CONNECTIONS", 16)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.2)
    with serving(directory, **tls[0]) as server, ExitStack() as stack:
        ports = server.http, server.metrics
        idle = [[stack.enter_context(connect(port)) for _ in range(20)] for port in ports]
        assert fetch(server, "/v1/models", tls=tls[1]).status == probe(server, "healthz") == 200
        for group in idle:
            assert [read_until_closed(one) for one in group[:5]] == [b""] * 5
            with pytest.raises(BlockingIOError):
                group[-1].setblocking(False), group[-1].recv(1)


def test_a_connection_in_a_call_is_never_closed(directory, garment, monkeypatch):
    monkeypatch.setattr(open_files, "MAX_CONNECTIONS", 16)
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.05)
    with serving(directory) as server, ExitStack() as stack:
        with held(monkeypatch, "fashion") as batches:
            busy = stack.enter_context(connect(server.http))
            busy.sendall(post("/v1/models/fashion:predict", garment))
            eventually(lambda: batches)
            # Only now, so that the busy connection has had time to send its request.
            monkeypatch.setattr(connections, "_FIRST_REQUEST_SECONDS", 1)
            for idle in [stack.enter_context(connect(server.http)) for _ in range(20)]:
                read_until_closed(idle)
        assert busy.recv(12) == b"HTTP/1.1 200"


def test_grpc_refuses_connections_over_its_limit(directory, monkeypatch):
    monkeypatch.setattr(open_files, "MAX_CONNECTIONS", 16)
    with serving(directory) as server, ExitStack() as stack:

        def is_greeted():
            (one := stack.enter_context(connect(server.grpc))).sendall(HTTP2_GREETING)
            try:
                return bool(one.recv(1))
            except ConnectionError:
                return False

        assert [is_greeted() for _ in range(17)] == [True] * 16 + [False]
        stack.close()
        eventually(is_greeted)


@pytest.mark.parametrize("sent", [b"", b"P"])
def test_every_port_closes_a_connection_with_no_whole_request(directory, monkeypatch, tls, sent):
    monkeypatch.setattr(connections, "_FIRST_REQUEST_SECONDS", 0.1)
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(grpc_options, "_HANDSHAKE_SECONDS", 0.1)
    monkeypatch.setattr(monitoring, "_CONNECTION_SECONDS", 0.1)
    with serving(directory, **tls[0]) as server:
        for address in (server.http, server.grpc, server.metrics):
            with connect(address) as connection:
                connection.sendall(sent)
                assert b"200" not in read_until_closed(connection)


def test_an_idle_grpc_connection_is_closed_unless_it_has_a_stream(directory, monkeypatch):
    monkeypatch.setattr(grpc_options, "_IDLE_SECONDS", 0.2)
    with serving(directory) as server, grpc.insecure_channel(server.grpc) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        for _ in range(2):
            with connect(server.grpc) as idle:
                idle.sendall(HTTP2_GREETING)
                answer_pings_until_closed(idle)
        assert watch.is_active()
        watch.cancel()


def test_an_unread_http_reply_is_dropped(directory, penguin_rows, monkeypatch, tls):
    monkeypatch.setattr(connections, "_REPLY_SECONDS", 0.1)
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.05)
    lost, forget = [], connections.Connections.connection_lost
    monkeypatch.setattr(
        connections.Connections, "connection_lost", lambda *a: lost.append(forget(*a))
    )
    body = {"inputs": [{"row": penguin_rows[0]}] * 4096, "options": {"topK": 99}}
    with serving(directory, **tls[0]) as server, ExitStack() as stack:
        connection = stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.connect(host_and_port(server.http))
        if tls[1]:
            connection = tls[1].wrap_socket(connection, server_hostname="127.0.0.1")
            stack.enter_context(connection)
        connection.sendall(post("/v1/models/penguins:predictBatch", json.dumps(body).encode()))
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: lost)
        assert not read_until_closed(connection).endswith(b"}}]}")


def large_grpc_call(garment):
    request = pb.PredictBatchRequest(model="fashion", inputs=[pb.Input(image=garment)] * 100)
    request.options.top_k = 20
    return grpc_call(BATCH, request.SerializeToString())


def test_a_grpc_reply_that_gets_no_window_is_dropped(directory, garment, monkeypatch):
    monkeypatch.setattr(grpc_unread, "_REPLY_SECONDS", 1)
    with serving(directory) as server, Client(server.grpc) as client, connect(server.grpc) as stuck:
        with grpc.insecure_channel(server.grpc) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            request = pb.PredictBatchRequest(model="fashion", inputs=[{"image": garment}] * 200)
            assert len(channel.unary_unary(BATCH)(request.SerializeToString())) > 2**16
            stuck.sendall(large_grpc_call(garment))
            assert answer_pings_until_closed(stuck) == 2**16 - 1  # the first window
            assert watch.is_active()  # on a connection that did read its large reply
            watch.cancel()
        assert client.predict("fashion", garment).label


def test_a_grpc_client_that_has_frozen_is_dropped(directory, garment, monkeypatch):
    monkeypatch.setattr(grpc_options, "_PING_SECONDS", 0.2)
    with serving(directory) as server, connect(server.grpc) as frozen:
        frozen.sendall(large_grpc_call(garment))
        assert read_until_closed(frozen)


@pytest.mark.parametrize("settings", [{}, {"allowed_hosts": "models.example"}])
def test_the_metrics_port_refuses_a_foreign_name_and_takes_any_address(directory, settings):
    expected = {"localhost:1": 200, "10.1.2.3:8002": 200, "[fd00::1]:8002": 200, None: 200}
    expected |= {"rebound.example": 403, "Models.example:8002": 200 if settings else 403}
    with serving(directory, **settings) as server:
        for host, status in expected.items():
            for path in ("/metrics", "/healthz"):
                with closing(HTTPConnection(*host_and_port(server.metrics))) as connection:
                    connection.putrequest("GET", path, skip_host=True)
                    if host:
                        connection.putheader("Host", host)
                    connection.endheaders()
                    with connection.getresponse() as reply:
                        assert reply.status == status, host
                        assert (b"--allowed-hosts" in reply.read()) == (status == 403)


def test_beyond_loopback_a_scraper_may_use_any_name():
    settings = {"allowed_hosts": "models.example"}
    metrics_host_check(Settings(host="10.1.2.3", **settings))("conceptserve:8002")
    with pytest.raises(ForbiddenError):
        metrics_host_check(Settings(**settings))("conceptserve:8002")
