"""A real S3 server on loopback, behind a relay that can count and fail its requests.

Every test of a store imports the `relay` fixture, which keeps all requests on loopback.
"""

import json
import os
import shutil
import subprocess
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store
from typer.testing import CliRunner

from benchmarks.faults.ports import reserved_port
from conceptserve.bundle.versions import version_folders
from conceptserve.cli.app import app
from conceptserve.cli.demo import demo_directory
from servers import eventually

KEY_ID, SECRET = "made-up-key-id", "made-up-secret-value"
BUCKET = "models"
PENGUINS, FASHION = demo_directory() / "penguins" / "1", demo_directory() / "fashion" / "1"
DENIED = 403, f"<Error><Code>AccessDenied</Code><Key>{KEY_ID} {SECRET}</Key></Error>".encode()

_INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "conceptserve")
_WEED = shutil.which("weed") or shutil.which("weed", path=_INSTALLED / "seaweedfs" / "bin")
_PORTS = [f"{who}.port{k}" for who in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]


@contextmanager
def s3_server(folder, ports):
    """Yields the port for S3. The bucket is created by the first write."""
    if not _WEED:
        pytest.skip("needs SeaweedFS as an S3 server; .ci/install-s3-server installs it")
    user = {"name": "tests", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    command = [
        *(_WEED, "server", "-dir=.", "-s3", "-s3.config=s3.json", "-master.peers=none"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.minFreeSpace=10MiB"),
        *(f"-{name}={port}" for name, port in zip(_PORTS, ports, strict=True)),
    ]
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=file, stderr=file
        ) as process,
    ):

        def accepts_writes():
            assert process.poll() is None, log.read_text()
            try:
                return client(ports[0]).put("ready", b"1")
            except (BaseError, OSError):
                return False

        try:
            eventually(accepts_writes)
            yield ports[0]
        finally:
            process.kill()
            for port in ports:  # it also listens on these files, whatever its folder
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


def client(port, prefix=None):
    endpoint = f"http://127.0.0.1:{port}"
    return S3Store(
        BUCKET,
        prefix=prefix,
        config={"access_key_id": KEY_ID, "secret_access_key": SECRET, "region": "us-east-1"}
        | {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint},
        client_options={"allow_http": True, "proxy_url": endpoint, "proxy_excludes": "127.0.0.1"},
        retry_config={"max_retries": 0},
    )


class Relay(ThreadingHTTPServer):
    """`answer(method, path)` may give a status, a body and headers of its own, or "drop"."""

    def __init__(self, port=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.requests = port, []
        self.answer = lambda method, path: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that a test has killed needs no traceback."""


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        answer = self.server.answer(self.command, self.path)
        if answer == "drop":
            return
        if answer:
            status, content, *headers = answer
            headers.append(("Content-Length", len(content)))
        else:
            with closing(HTTPConnection("127.0.0.1", self.server.port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, content, headers = reply.status, reply.read(), reply.getheaders()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay  # noqa: N815


def point_at(relay, monkeypatch):
    """Made-up credentials and the relay's address for every cloud, so no other host is tried."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    account = {"client_email": "", "private_key": "", "private_key_id": ""}
    account |= {"gcs_base_url": relay.url, "disable_oauth": True}
    for name, value in {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": relay.url,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        "GOOGLE_BASE_URL": relay.url,
        "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
        "AZURE_STORAGE_SAS_KEY": f"sv=2024-01-01&sig={SECRET}",
        "AZURE_STORAGE_ENDPOINT": relay.url,
        # If the library ever ignored the above, its request would still end at the relay.
        "HTTP_PROXY": relay.url,
        "HTTPS_PROXY": relay.url,
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


class Prefix:
    """One test's part of the bucket. Its own requests go straight to the server."""

    def __init__(self, port, relay):
        name = uuid.uuid4().hex
        self.url, self.relay, self._client = f"s3://{BUCKET}/{name}", relay, client(port, name)

    def put(self, key, data):
        self._client.put(key, data)

    def copy(self, bundle, key):
        for file in bundle.iterdir():
            self.put(f"{key}/{file.name}", file)

    def get(self, key):
        return bytes(self._client.get(key).bytes())

    def names(self, under=None):
        return sorted(one["path"] for one in self._client.list(under).collect())

    def delete(self, *keys):
        for key in keys:
            self._client.delete(key)


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in _PORTS]
        yield stack.enter_context(s3_server(tmp_path_factory.mktemp("s3"), ports))


@pytest.fixture(autouse=True)
def relay(monkeypatch):
    with closing(Relay()) as relay:
        point_at(relay, monkeypatch)
        yield relay


@pytest.fixture
def store(s3_port, relay):
    relay.port = s3_port
    return Prefix(s3_port, relay)


def held(model):
    return sorted(int(path.name) for path in version_folders(model))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
