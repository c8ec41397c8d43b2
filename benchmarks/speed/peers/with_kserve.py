"""KServe's model server, over its gRPC protocol."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import kserve
from labeller import Labeller


class Model(kserve.Model):
    def __init__(self) -> None:
        super().__init__("model")
        self.labeller, self.pool = Labeller(), ThreadPoolExecutor(int(os.environ["CORES"]))
        self.ready = True

    async def predict(self, payload, headers=None, response_headers=None):
        batch = payload.inputs[0].as_numpy()
        if self.labeller.takes_images:
            run = asyncio.get_running_loop().run_in_executor
            labels = await run(self.pool, self.labeller.label_file, batch.ravel()[0])
        else:
            labels = self.labeller.labels(batch)
        output = kserve.InferOutput("label", [len(labels)], "INT64", labels.tolist())
        return kserve.InferResponse(payload.id, self.name, [output])


if __name__ == "__main__":
    port = int(os.environ["PORT"])
    server = kserve.ModelServer(grpc_port=port, http_port=port + 1, enable_latency_logging=False)
    server.start([Model()])
