"""What every peer serves: the file in MODEL, as the index of the likeliest class and no more.

ONNX Runtime runs the whole graph whichever outputs are asked for, so they also compute our maps,
top terms and novelty. They neither copy nor send them.
"""

import io
import os

import numpy as np
import onnxruntime as ort
from PIL import Image


class Labeller:
    def __init__(self) -> None:
        # For photos the peers run one of these on each core, which beats sharing the cores.
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = ort.InferenceSession(os.environ["MODEL"], options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0]
        self.takes_images = self._input.name == "image"

    def labels(self, batch: np.ndarray) -> np.ndarray:
        return self._session.run(["logits"], {self._input.name: batch})[0].argmax(1)

    def label_file(self, data: bytes) -> np.ndarray:
        _, height, width, _ = self._input.shape
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (width, height))
        return self.labels(np.asarray(image.convert("RGB").resize((width, height)))[None])
