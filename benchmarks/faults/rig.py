"""What the scenarios share: a model's versions, servers, and callers that check each reply."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path

import numpy as np

import conceptserve
from conceptserve.bundle.reading import open_bundle
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.server.spawning import parse_ready_message
from conceptserve.v1 import prediction_pb2 as pb

MODEL = "model"
SERVICE = "/conceptserve.v1.PredictionService/"
_SAMPLES = 32


class Rig:
    """Version 1 of the model in a fresh directory, some inputs, and their right answers."""

    def __init__(self, bundle: Path, folder: Path, images: Path | None = None):
        self.bundle, self.folder = open_bundle(bundle), folder
        self.directory = folder / "models"
        self.publish(1)
        spec = self.bundle.manifest.input
        stored = self.bundle.replay()[spec.tensor_name]
        if images:
            files = sorted(images.rglob("*.jpg"))
            self.inputs = [file.read_bytes() for file in files[:: len(files) // _SAMPLES or 1]]
        elif spec.kind == "image":
            rolled = (np.roll(x, shift, 1) for x in stored for shift in range(_SAMPLES // 3))
            self.inputs = [encode_image(image_from_pixels(x)) for x in rolled]
        else:
            step = np.array([0 if c.categories else c.scale / 10 for c in spec.columns])
            self.inputs = [x + shift * step for x in stored for shift in range(_SAMPLES // 3)]
        self._expected = conceptserve.load(bundle, device="cpu").predict_batch(self.inputs)
        self._logs = count()

    def draft(self, version: int) -> Path:
        """A copy whose every class and concept name ends in its version."""
        path = shutil.copytree(self.bundle.path, self.folder / f"draft-{version}")
        manifest = json.loads((path / "manifest.json").read_text())
        manifest["classes"] = [f"{name}@{version}" for name in manifest["classes"]]
        for concept in manifest["concepts"]:
            concept["name"] += f"@{version}"
        (path / "manifest.json").write_text(json.dumps(manifest))
        return path

    def place(self, version: int) -> Path:
        (self.directory / MODEL).mkdir(parents=True, exist_ok=True)
        return self.directory / MODEL / str(version)

    def publish(self, version: int) -> None:
        self.draft(version).rename(self.place(version))

    def is_right(self, index: int, prediction: conceptserve.Prediction) -> bool:
        """Whether this is the input's right answer, entirely from the version that it names."""
        expected, mark = self._expected[index % len(self.inputs)], f"@{prediction.version}"
        logits = [[score.logit for score in p.classes] for p in (prediction, expected)]
        return (
            prediction.label == prediction.explanation.label == expected.label + mark
            and all(term.concept_name.endswith(mark) for term in prediction.explanation.terms)
            and np.allclose(*logits, atol=1e-3)
        )

    async def call(self, client: conceptserve.AsyncClient, index: int) -> str:
        """Returns "right", "wrong", or the status of the failure."""
        try:
            prediction = await client.predict(MODEL, self.inputs[index % len(self.inputs)])
        except conceptserve.ConceptServeError as error:
            return error.code.name
        return "right" if self.is_right(index, prediction) else "wrong"

    @asynccontextmanager
    async def load(self, address: str, callers: int, **options):
        """Keeps callers busy, and yields the running count of their outcomes."""
        outcomes, indices, going = Counter(), count(), True

        async def caller():
            while going:
                outcomes[await self.call(client, next(indices))] += 1

        async with conceptserve.AsyncClient(address, **options) as client:
            tasks = [asyncio.create_task(caller()) for _ in range(callers)]
            try:
                yield outcomes
            finally:
                going = False
                await asyncio.gather(*tasks)

    @contextmanager
    def server(self, *flags: str, port: int = 0):
        server = Server(self.directory, self.folder / f"{next(self._logs)}.log", port, flags)
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.process.kill()
            server.process.wait()


class Server:
    def __init__(self, directory: Path, log: Path, port: int, flags: tuple[str, ...]):
        program = Path(sys.executable).with_name("conceptserve")
        ports = ["--http-port", "0", "--grpc-port", str(port), "--metrics-port", "0"]
        self._log = log
        with log.open("w") as stderr:
            command = [program, "serve", directory, "--device", "cpu", *ports, *flags]
            self.process = subprocess.Popen(command, stderr=stderr)

    def wait_until_ready(self) -> None:
        while not (ready := parse_ready_message(self._log.read_text())):
            if self.process.poll() is not None:
                raise RuntimeError(f"the server exited:\n{self._log.read_text()}")
            time.sleep(0.05)
        self.address, self._url = ready.grpc, ready.metrics

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self._url + path, timeout=30) as reply:
            return reply.read().decode()

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 / 1e6, 1)

    def log(self) -> list[dict]:
        with self._log.open() as lines:
            return [json.loads(line) for line in lines]

    def has_answered(self) -> bool:
        return '"OK"' in self._log.read_text()

    async def stop(self) -> int:
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, 120)


def request_bytes(message: pb.Input, model: str = MODEL) -> bytes:
    return pb.PredictRequest(model=model, input=message).SerializeToString()


async def until(condition, seconds: float = 120) -> None:
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)
