"""Texts as a kind of input."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from conceptserve.bundle.manifest import Manifest, TextSpec
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.kind import Decoded, InputKind, unexpected_tensors
from conceptserve.inputs.raw import RawInput, RawInputs
from conceptserve.inputs.texts import TextReader

_BYTES_PER_PLACE = 512  # in a batch, so that a batch of long texts takes about as long as any other


class TextKind(InputKind):
    forms = ("text",)
    is_heavy = True
    has_readable_noise = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        assert isinstance(manifest.input, TextSpec)
        self._spec, self._reader = manifest.input, TextReader(manifest.input)

    def decode_one(self, raw: RawInput) -> Decoded:
        text = self._reader.read(raw.value)
        return Decoded(text.tensor, text=text)

    def batch_limit(self, max_batch: int, input_bytes: int) -> int:
        return max(max_batch // (1 + input_bytes // _BYTES_PER_PLACE), 1)

    def sha256(self, raw: RawInput, tensor: np.ndarray | None = None) -> str:
        """Of the text as it was sent, in UTF-8."""
        return hashlib.sha256(raw.value.encode(errors="surrogatepass")).hexdigest()

    def count_in(self, tensors: Mapping[str, np.ndarray]) -> int:
        if len(tensors) == 1:  # under any name, since platforms make one up
            (texts,) = tensors.values()
            if texts.dtype == object:
                return texts.size
        raise unexpected_tensors(tensors, "one tensor: UTF-8 texts as BYTES")

    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> RawInputs:
        (texts,) = tensors.values()
        return list(map(_from_bytes, texts.flat))

    def example(self, tensor: np.ndarray) -> RawInput:
        for sample in self._spec.samples:
            own = self._reader.read(sample).tensor
            if np.array_equal(own[own > 0], tensor[tensor > 0]):
                return RawInput("text", sample)
        return RawInput("text", self._reader.text_of(tensor))

    def default_max_batch(self, on_gpu: bool) -> int:
        return 128 if on_gpu else 32

    def description(self) -> dict[str, Any]:
        return {"text": self._spec.model_dump(include={"max_characters", "max_tokens", "column"})}


def _from_bytes(data: bytes) -> RawInput | InvalidInputError:
    try:
        return RawInput("text", data.decode())
    except UnicodeDecodeError as error:
        return InvalidInputError(
            f"input.text: got the byte {data[error.start]:#04x} at {error.start}; expected UTF-8"
        )
