"""mosec, with raw bytes in and out, batching for rows, and no validation."""

import os

import mosec
import numpy as np
from labeller import Labeller


class Worker(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = Labeller()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()

    def forward(self, data):
        if self.model.takes_images:
            return self.model.label_file(data)
        rows = np.frombuffer(b"".join(data), np.float32).reshape(len(data), -1)
        return list(self.model.labels(rows))


if __name__ == "__main__":
    server = mosec.Server()
    if Labeller().takes_images:
        server.append_worker(Worker, num=int(os.environ["CORES"]))
    else:
        server.append_worker(Worker, max_batch_size=16, max_wait_time=1)
    server.run()
