"""Inputs that a bundle carries with it, for trying its model out."""

import numpy as np

from conceptserve import wire
from conceptserve.bundle.manifest import ImageSpec, InputSpec
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb


def replayed_inputs(spec: InputSpec, stored: np.ndarray) -> list[pb.Input]:
    """Validation examples, or random inputs if the bundle was exported without exemplars."""
    if isinstance(spec, ImageSpec):
        return [pb.Input(image=encode_image(image_from_pixels(pixels))) for pixels in stored]
    rows = RowEncoder(spec)
    return [
        wire.input_message({name: rows.read_back(row, i) for i, name in enumerate(rows.names)})
        for row in stored
    ]
