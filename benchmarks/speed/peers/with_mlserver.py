"""MLServer, over its gRPC protocol, with the model in the server's own process."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import uvloop
from labeller import Labeller
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self) -> bool:
        self.labeller, self.pool = Labeller(), ThreadPoolExecutor(int(os.environ["CORES"]))
        return True

    async def predict(self, payload):
        if self.labeller.takes_images:
            run = asyncio.get_running_loop().run_in_executor
            labels = await run(self.pool, self.labeller.label_file, payload.inputs[0].data[0])
        else:
            labels = self.labeller.labels(NumpyCodec.decode_input(payload.inputs[0]))
        output = NumpyCodec.encode_output("label", labels)
        return InferenceResponse(model_name=self.name, outputs=[output])


async def main() -> None:
    port = int(os.environ["PORT"])
    ports = {"grpc_port": port, "http_port": port + 1, "metrics_port": port + 2}
    settings = Settings(host="127.0.0.1", parallel_workers=0, debug=False, **ports)
    await MLServer(settings).start([ModelSettings(name="model", implementation=Model)])


if __name__ == "__main__":
    uvloop.run(main())
