"""Our own service behind pyvoy's Envoy in place of grpcio, to see what a native front end gains.

It has Predict alone, with no tokens, deadlines, limits on uploads, health checks or shutdown. So it
is the most that such a front end could gain. Run as a program this starts pyvoy, which imports it.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from conceptserve.protocol import protobuf_form
from conceptserve.protocol.protobuf_requests import parse
from conceptserve.protocol.requests import read_request
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.service import PredictionService
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import CallTracker
from conceptserve.server.telemetry.logs import logging_to_stderr
from conceptserve.server.telemetry.metrics import Metrics
from conceptserve.v1 import prediction_pb2 as pb

_START = {"status": 200, "headers": [(b"content-type", b"application/grpc")], "trailers": True}

settings = Settings(directory=Path(os.environ["MODEL"]).parent, device="cpu")
metrics, stack = Metrics(), ExitStack()
catalog, calls = Catalog(settings, metrics), CallTracker(metrics)
service = PredictionService(catalog, metrics, None, settings)


async def app(scope, receive, send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        stack.enter_context(logging_to_stderr(settings, metrics.lost_log_lines.inc))
        await catalog.load()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
        return
    request_id = dict(scope["headers"]).get(b"x-request-id", b"").decode()
    call, body = calls.begin("grpc", "Predict", request_id, None), b""
    while len(body) < 5 + int.from_bytes(body[1:5]):
        body += (await receive())["body"]
    call.size, request = len(body), read_request(parse(pb.PredictRequest, body[5:]))
    reply = await service.predict(request, call, protobuf_form.reply)
    calls.end(call, None)
    await send({"type": "http.response.start", **_START})
    await send({"type": "http.response.body", "body": b"\0" + len(reply).to_bytes(4) + reply})
    await send({"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]})


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    pyvoy = Path(sys.executable).with_name("pyvoy")
    os.execv(pyvoy, ["pyvoy", "with_pyvoy:app", "--port", os.environ["PORT"], "--lifespan"])
