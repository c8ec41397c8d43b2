"""Images as a kind of input."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import ImageSpec, Manifest
from conceptserve.inputs.colours import as_shown
from conceptserve.inputs.images import (
    decode_pixels,
    decode_with_warning,
    encode_image,
    image_from_pixels,
)
from conceptserve.inputs.kind import Decoded, InputKind, unexpected_tensors
from conceptserve.inputs.raw import InputSource, RawInput, RawInputs

_NO_COLUMN = -1  # warnings are kept by column


class ImageKind(InputKind):
    forms = ("image", "pixels")
    is_heavy = True
    has_readable_noise = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        assert isinstance(manifest.input, ImageSpec)
        self._spec = manifest.input

    def is_slow_to_decode(self, inputs: InputSource) -> bool:
        return getattr(inputs[:1][0], "form", "") == "image"

    def decode_one(self, raw: RawInput) -> Decoded:
        if raw.form == "image":
            pixels, size, warning = decode_with_warning(raw.value, self._spec)
            return Decoded(pixels, size, {_NO_COLUMN: warning} if warning else None)
        data, shape = raw.value
        return Decoded(decode_pixels(data, shape, self._spec), (shape[1], shape[0]))

    def sha256(self, raw: RawInput, tensor: np.ndarray | None = None) -> str:
        """Of the file. Pixels are hashed as their Netpbm file, which holds nothing else."""
        if raw.form == "image":
            return hashlib.sha256(raw.value).hexdigest()
        data, (height, width, channels) = raw.value
        if channels == 4:
            data = as_shown(Image.frombytes("RGBA", (width, height), data)).tobytes()
        header = f"P{5 if channels == 1 else 6}\n{width} {height}\n255\n"
        return hashlib.sha256(header.encode() + data).hexdigest()

    def count_in(self, tensors: Mapping[str, np.ndarray]) -> int:
        if len(tensors) == 1:  # under any name, since platforms make one up
            (images,) = tensors.values()
            if images.dtype == object:
                return images.size
            if images.dtype == np.uint8 and images.ndim in (3, 4) and images.shape[-1] in (1, 3, 4):
                return len(images) if images.ndim == 4 else 1
        shape = [1, *self._spec.shape]
        expected = f"one tensor: image files as BYTES, or UINT8 pixels such as {shape}"
        raise unexpected_tensors(tensors, expected)

    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> RawInputs:
        (images,) = tensors.values()
        if images.dtype == object:
            return [RawInput("image", file) for file in images.flat]
        return list(map(RawInput.of_pixels, images.reshape(-1, *images.shape[-3:])))

    def example(self, tensor: np.ndarray) -> RawInput:
        return RawInput("image", encode_image(image_from_pixels(tensor)))

    def default_max_batch(self, on_gpu: bool) -> int:
        # On a CPU, a batch of photos is no faster than each alone, and all wait for the last.
        return 64 if on_gpu else min(max(2**14 // (self._spec.height * self._spec.width), 1), 16)

    def description(self) -> dict[str, Any]:
        return {"image": self._spec.model_dump(include={"height", "width", "channels"})}
