"""Each server, running, with the requests that it takes and the check of its replies."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
from google.protobuf import json_format

import conceptserve
from benchmarks.speed.load import Endpoint, drive
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.replay import REPLAY_TOLERANCES
from conceptserve.protocol.packed import fill
from conceptserve.protocol.reading import read_prediction
from conceptserve.protocol.requests import input_message
from conceptserve.protocol.table_reading import read_table
from conceptserve.runtime.cores import usable_cores
from conceptserve.server.transports.oip.messages import message
from conceptserve.v1 import prediction_pb2 as pb

# What each peer's own environment holds, beside onnxruntime and pillow.
PEERS = {
    "triton": ["nvidia-pytriton"],
    "mosec": ["mosec"],
    "kserve": ["kserve"],
    "mlserver": ["mlserver", "uvloop==0.21.0"],
}
_SAME_ID = ["x-request-id: speed"]  # so that few replies differ
_ports = count(20_000, 10)  # the namespace is ours alone


def install_peers(folder: Path) -> None:
    for name, packages in PEERS.items():
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        pip = [folder / name / "bin/pip", "install", "--quiet", "onnxruntime", "pillow"]
        subprocess.run([*pip, *packages], check=True)


class Work:
    """A model, the inputs to send it in turn, and their right answers."""

    def __init__(
        self, bundle: Path, inputs: list[bytes] | np.ndarray, is_exact: bool = True
    ) -> None:
        """Unless it `is_exact`, a reply may differ as much as TF32 or float16 make it."""
        self._is_exact = is_exact
        self.bundle, self.inputs = open_bundle(bundle), inputs
        self.expected = conceptserve.load(bundle, device="cpu").predict_batch(inputs)
        classes = self.bundle.manifest.classes
        self.labels = np.array([classes.index(one.label) for one in self.expected])
        self.is_images = self.bundle.manifest.input.kind == "image"

    def batches(self, rows: int) -> list[np.ndarray]:
        """Indices into the inputs."""
        starts = range(0, max(len(self.inputs), 2 * rows), rows)
        return [np.arange(start, start + rows) % len(self.inputs) for start in starts]

    def check(self, index: int, reply: pb.PredictResponse) -> None:
        self._compare(index, read_prediction(reply))  # which checks the sum

    def _compare(self, index: int, got: conceptserve.Prediction) -> None:
        expected = self.expected[index]
        if not self._is_exact:
            best = expected.explanation.logit
            assert abs(got.explanation.logit - best) <= REPLAY_TOLERANCES["tf32"] * max(
                1, abs(best)
            )
            return
        assert got.label == expected.label
        terms = [[term.concept_id for term in one.explanation.terms] for one in (got, expected)]
        assert len(terms[0]) == len(terms[1]) > 0
        assert set(terms[0]) == set(terms[1])
        assert abs(got.explanation.logit - expected.explanation.logit) < 1e-3

    def ours(self, address: str, rows: int = 1, named: bool = False) -> Endpoint:
        values, name, batches = self.inputs, self.bundle.name, self.batches(rows)
        if named:
            columns = [column.name for column in self.bundle.manifest.input.columns]
            values = [dict(zip(columns, row, strict=True)) for row in values]
        inputs = list(map(input_message, values))
        requests = [
            pb.PredictBatchRequest(model=name, inputs=[inputs[i] for i in batch])
            if rows > 1
            else pb.PredictRequest(model=name, input=inputs[batch[0]])
            for batch in batches
        ]

        def check(turn: int, reply: bytes) -> None:
            if rows == 1:
                replies = [pb.PredictResponse.FromString(reply)]
            else:
                replies = [r.prediction for r in pb.PredictBatchResponse.FromString(reply).results]
            for index, one in zip(batches[turn], replies, strict=True):
                self.check(index, one)

        url = _url(address, "PredictBatch" if rows > 1 else "Predict")
        bodies = [request.SerializeToString() for request in requests]
        return Endpoint(url, bodies, check, headers=_SAME_ID, rows=rows)

    def by_column(self, address: str, rows: int) -> Endpoint:
        names = [column.name for column in self.bundle.manifest.input.columns]
        batches, bodies = self.batches(rows), []
        for batch in batches:
            request = pb.PredictTableRequest(model=self.bundle.name)
            for name, values in zip(names, self.inputs[batch].T, strict=True):
                fill(request.columns.add(name=name).floats, values)
            bodies.append(request.SerializeToString())

        def check(turn: int, reply: bytes) -> None:
            answers = read_table(pb.PredictTableResponse.FromString(reply))  # which checks the sums
            for index, one in zip(batches[turn], answers, strict=True):
                self._compare(index, one)

        return Endpoint(_url(address, "PredictTable"), bodies, check, headers=_SAME_ID, rows=rows)

    def on_streams(self, address: str, rows: int) -> Endpoint:
        """Each call is a stream of this many single rows."""
        singles, batch = self.ours(address).bodies, self.batches(rows)[0]

        def check(_: int, replies: list[bytes]) -> None:
            for index, reply in zip(batch, replies, strict=True):
                self.check(index, pb.PredictResult.FromString(reply).prediction)

        url, bodies = _url(address, "PredictStream"), [[singles[index] for index in batch]]
        return Endpoint(url, bodies, check, headers=_SAME_ID, rows=rows)

    def empty_handler(self, port: int) -> Endpoint:
        def check(_: int, reply: bytes) -> None:
            assert reply == b"ok"

        return Endpoint(f"http://127.0.0.1:{port}/Bare/Empty", self.ours("").bodies, check)

    def over_http(self, url: str) -> Endpoint:
        rows = [{"input": {"features": {"values": row.tolist()}}} for row in self.inputs]

        def check(turn: int, reply: bytes) -> None:
            self.check(turn, json_format.Parse(reply, pb.PredictResponse()))

        url, bodies = f"{url}/v1/models/{self.bundle.name}:predict", map(json.dumps, rows)
        return Endpoint(url, [body.encode() for body in bodies], check, False, _SAME_ID)

    def theirs(self, peer: str, port: int, rows: int = 1) -> Endpoint:
        batches = self.batches(rows)
        raw = [self.inputs[b[0]] if self.is_images else self.inputs[b].tobytes() for b in batches]

        def check(turn: int, reply: bytes) -> None:
            assert np.frombuffer(reply, np.int64).tolist() == self.labels[batches[turn]].tolist()

        def check_tensor(turn: int, reply: bytes) -> None:
            got = message("ModelInferResponse").FromString(reply)
            listed = np.array(got.outputs[0].contents.int64_contents, np.int64)
            check(turn, b"".join(got.raw_output_contents) or listed.tobytes())

        if peer == "pyvoy":
            return self.ours(f"127.0.0.1:{port}")
        if peer == "bare":
            return Endpoint(f"http://127.0.0.1:{port}/Bare/Label", raw, check)
        if peer == "mosec":
            return Endpoint(f"http://127.0.0.1:{port}/inference", raw, check, grpc=False)
        bodies = [self._infer_request(data, rows, peer) for data in raw]
        url = f"http://127.0.0.1:{port}/inference.GRPCInferenceService/ModelInfer"
        return Endpoint(url, bodies, check_tensor, rows=rows)

    def _infer_request(self, data: bytes, rows: int, peer: str) -> bytes:
        request = message("ModelInferRequest")(model_name="model", id="speed")
        if not self.is_images:
            request.inputs.add(name="x", datatype="FP32", shape=[rows, len(data) // 4 // rows])
            request.raw_input_contents.append(data)
        elif peer == "triton":
            request.inputs.add(name="x", datatype="BYTES", shape=[1, 1])
            request.raw_input_contents.append(len(data).to_bytes(4, "little") + data)
        else:
            tensor = request.inputs.add(name="x", datatype="BYTES", shape=[1])
            tensor.contents.bytes_contents.append(data)
        return request.SerializeToString()


def _url(address: str, method: str) -> str:
    return f"http://{address}/conceptserve.v1.PredictionService/{method}"


@contextmanager
def peer(name: str, environments: Path, work: Work) -> Iterator[int]:
    """Yields its port, once it gives right answers."""
    port, scripts = next(_ports), Path(__file__).with_name("peers")
    command = [sys.executable, scripts / ("bare.py" if name == "bare" else f"with_{name}.py")]
    if name in PEERS:
        command = [environments.absolute() / name / "bin/python", scripts / f"with_{name}.py"]
    if name == "mosec":
        command += ["--address", "127.0.0.1", "--port", str(port), "--timeout", "60000"]
    model = work.bundle.path.absolute() / "model.onnx"
    environment = os.environ | {
        "MODEL": str(model),
        "PORT": str(port),
        "CORES": str(usable_cores()),
    }
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    drive(work.theirs(name, port), 1, 0.2)
                    break
                except (ConnectionError, AssertionError, IndexError, ValueError) as error:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(Path(log.name).read_text()[:3000]) from error
                    time.sleep(0.5)
            yield port
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the workers that it started
