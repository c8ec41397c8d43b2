"""Real servers on loopback: in a thread of this process, or as the `serve` command."""

import asyncio
import json
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import AsyncExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from conceptserve.predictor import Predictor
from conceptserve.server.app import running
from conceptserve.server.execution.batching import Batcher
from conceptserve.server.settings import Settings
from conceptserve.server.spawning import FREE_PORTS, parse_ready_message

COMMAND = Path(sys.executable).with_name("conceptserve")


@contextmanager
def serving(directory, device="cpu", **settings):
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    server = running(Settings(directory=directory, device=device, **ports | settings))
    try:
        yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(server), loop).result(120)
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serve_command(*arguments, env=None):
    """Yields the process, its addresses, and what it logged before it was ready."""
    command = [COMMAND, "serve", *FREE_PORTS, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            for line in process.stderr:
                log += line
                if addresses := parse_ready_message(line):
                    yield process, addresses, log
                    return
            raise AssertionError(f"the server exited:\n{log}")
        finally:
            process.kill()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


def probe(server, path):
    try:
        with urllib.request.urlopen(f"{server.metrics}/{path}") as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def fetch(server, path, body=None, headers=None, tls=None):
    """A GET from the HTTP port or, with a body, a POST. A dict is sent as JSON."""
    address = urlsplit(server.http).netloc
    connection = HTTPSConnection(address, context=tls) if tls else HTTPConnection(address)
    with closing(connection):
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        reply = connection.getresponse()
        content = reply.read()
    reply.json = json.loads(content) if "json" in reply.headers["Content-Type"] else None
    return reply


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextmanager
def held(monkeypatch, model):
    """Pauses a model's runs until the block ends. Yields the sizes of the batches begun."""
    batches, release, compute = [], threading.Event(), Predictor.compute

    def waiting(self, tensors, *wanted):
        if self.bundle.name == model and threading.current_thread().name.startswith("model"):
            batches.append(len(tensors))
            assert release.wait(120)
        return compute(self, tensors, *wanted)

    monkeypatch.setattr(Predictor, "compute", waiting)
    try:
        yield batches
    finally:
        release.set()


def queued_jobs(monkeypatch):
    """A list that gets each job once it has been decoded and has joined a model's queue."""
    jobs, submit = [], Batcher.submit

    def noted(self, job, *more):
        future = submit(self, job, *more)
        jobs.append(job)
        return future

    monkeypatch.setattr(Batcher, "submit", noted)
    return jobs


def metric(server, name, **labels):
    """The sum of a metric's samples that have these labels, or None if there are none."""
    with urllib.request.urlopen(f"{server.metrics}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    values = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"conceptserve_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
