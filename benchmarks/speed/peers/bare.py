"""A grpc.aio server with nothing but the model: no validation, limits, metrics or log."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import uvloop
from labeller import Labeller

model, pool = Labeller(), ThreadPoolExecutor(int(os.environ["CORES"]))


async def label(body: bytes, _) -> bytes:
    if model.takes_images:
        found = await asyncio.get_running_loop().run_in_executor(pool, model.label_file, body)
    else:
        found = model.labels(np.frombuffer(body, np.float32)[None])
    return found.tobytes()


async def empty(body: bytes, _) -> bytes:
    return b"ok"


async def main() -> None:
    server = grpc.aio.server()
    handlers = {
        "Label": grpc.unary_unary_rpc_method_handler(label),
        "Empty": grpc.unary_unary_rpc_method_handler(empty),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    await server.start()
    await server.wait_for_termination()


uvloop.run(main())
