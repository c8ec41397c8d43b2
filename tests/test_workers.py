"""Several processes on one port, and the cores that they share."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conceptserve import Client, ConceptServeError
from conceptserve.runtime import cores
from conceptserve.server.ports import bind_socket, reserve_port
from servers import COMMAND, eventually, metric, probe, serve_command, serving

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


def children(process):
    listed = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return set(map(int, listed.split()))


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@on_linux
def test_workers_share_calls_count_them_once_and_are_replaced(directory, penguin_rows, tmp_path):
    decisions = tmp_path / "decisions.jsonl"
    flags = ["--workers", "2", "--log-level", "info", "--decision-log", decisions]
    with (
        serve_command(directory, *flags) as (process, server, _),
        Client(server.grpc, connections=24) as client,
    ):
        for row in penguin_rows[:48]:
            client.predict("penguins", row)
        # A scrape uses a worker's previous report if the worker is slow to answer.
        eventually(lambda: metric(server, "requests_total", model="penguins", code="OK") == 48)
        assert metric(server, "request_duration_seconds_bucket", model="penguins", le="+Inf") == 48
        assert eventually(lambda: metric(server, "model_info", model="penguins")) == 1
        assert (metric(server, "workers"), metric(server, "ready")) == (2, 1)
        eventually(lambda: decisions.read_text().count("\n") == 48)

        victim, survivor = children(process)
        os.kill(victim, signal.SIGKILL)
        for row in penguin_rows[:48]:  # the client tries again on another connection
            client.predict("penguins", row)
        assert (probe(server, "readyz"), probe(server, "healthz")) == (200, 200)
        eventually(lambda: metric(server, "worker_restarts_total") == 1)
        eventually(lambda: metric(server, "workers") == 2)
        assert metric(server, "requests_total", model="penguins", code="OK") == 96
        workers = children(process)
        assert (len(workers), survivor in workers, victim in workers) == (2, True, False)

        process.terminate()
        lines = [json.loads(line) for line in process.stderr]
        assert process.wait(60) == 0
    assert all(map(is_gone, workers))
    assert any("died of signal 9" in line["message"] for line in lines)
    records = [json.loads(line) for line in decisions.read_text().splitlines()]
    assert len(records) == 96
    assert len({record["writer"] for record in records[:48]}) == 2


@on_linux
def test_a_second_server_cant_share_the_port_and_workers_exit_with_the_supervisor(directory):
    with serve_command(directory, "--workers", "2") as (process, server, _):
        for workers in ("1", "2"):
            ports = ["--no-http", "--grpc-port", server.grpc.split(":")[1], "--metrics-port", "0"]
            command = [COMMAND, "serve", directory, "--workers", workers, *ports]
            second = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert second.returncode == 1
            assert f"can't listen on {server.grpc}" in second.stderr
        workers = children(process)
        process.kill()
        eventually(lambda: all(map(is_gone, workers)))


@on_linux
def test_a_port_is_held_while_its_workers_load():
    with reserve_port("127.0.0.1", 0, "--grpc-port") as port:
        with pytest.raises(ConceptServeError, match="can't listen"):
            reserve_port("127.0.0.1", port, "--http-port").__enter__()
        with bind_socket("127.0.0.1", port, "", shared=True) as worker:
            worker.listen()


def test_a_request_for_an_unknown_newer_version_triggers_a_scan(directory, penguin_rows):
    with serving(directory, poll_seconds=3600) as server, Client(server.grpc) as client:
        shutil.copytree(directory / "penguins/1", directory / "penguins/2")
        assert client.predict("penguins", penguin_rows[0], version=2).version == 2


@on_linux
def test_workers_that_cant_start_end_the_server_with_the_reason(directory):
    for file in directory.glob("*/*/model.onnx"):
        file.write_bytes(b"")
    with pytest.raises(AssertionError, match="error: no model could be loaded"):
        serve_command(directory, "--workers", "2").__enter__()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, [3]),
        (
            "4:memory:/x\n3:cpu,cpuacct:/docker/abc",
            {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [0.5],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_are_read_from_both_kinds_of_control_group(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.cpu_quotas(tmp_path)) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 8), ([0.2], 1), ([16, 2.5], 3)])
def test_the_cores_are_the_fewer_of_the_mask_and_the_quota(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cores, "cpu_quotas", lambda _: quotas)
    assert cores.usable_cores() == expected
