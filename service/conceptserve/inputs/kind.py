"""The interface of a kind of input, and the batch that it decodes inputs into."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ColumnSpec, Manifest
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.inputs.raw import InputSource, RawInput, RawInputs
from conceptserve.inputs.texts import TokenizedText
from conceptserve.padding import joined, stacked


class Decoded(NamedTuple):
    """One input as the graph takes it."""

    tensor: np.ndarray
    size: tuple[int, int] | None = None  # of the caller's upright image: width, height
    warnings: Mapping[int, str] | None = None  # by the column whose value was filled in
    text: TokenizedText | None = None


class Batch(NamedTuple):
    """Decoded inputs. An input that failed has an error in place of a row."""

    tensor: np.ndarray  # rows × the shape of one input
    sizes: Mapping[int, tuple[int, int]] = {}  # by row
    warnings: Mapping[int, Mapping[int, str]] = {}  # by row
    errors: Mapping[int, Exception] = {}  # by position among the inputs
    sha256s: Sequence[str] = ()  # of each row's input, if they were asked for
    texts: Sequence[TokenizedText] = ()  # for each row, if the inputs were texts

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of all of them, without their errors and hashes."""
        if len(batches) == 1:
            return batches[0]
        sizes, warnings, start = {}, {}, 0
        for batch in batches:
            for row, size in batch.sizes.items():
                sizes[start + row] = size
            for row, own in batch.warnings.items():
                warnings[start + row] = own
            start += len(batch.tensor)
        tensor = joined([batch.tensor for batch in batches])
        return cls(tensor, sizes, warnings, texts=[one for batch in batches for one in batch.texts])


class InputKind(ABC):
    """What differs between kinds of input, for one model. Immutable, so any thread may use it."""

    forms: ClassVar[tuple[str, ...]]  # of the `RawInput`s that it reads
    is_heavy: ClassVar[bool]  # whether a run takes long enough to gain from several cores
    has_readable_noise: ClassVar[bool]  # whether a random input is still a useful example
    columns: Sequence[ColumnSpec] = ()  # that a concept may read, and a person may edit

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def decode(self, inputs: RawInputs, first: int | None = 0, hashed: bool = False) -> Batch:
        """`first` is the inputs' offset in a batch call, or None for the input of a single call."""
        together = self.decode_together(inputs)
        if together and together[1].all() and not hashed:
            return Batch(together[0])
        tensors: dict[int, np.ndarray] = {}  # by position
        sizes, warnings, errors, texts = {}, {}, dict[int, Exception](), []
        for position in (~together[1]).nonzero()[0].tolist() if together else range(len(inputs)):
            raw, row = _input_at(inputs, position), position - len(errors)
            if isinstance(raw, Exception):
                errors[position] = raw
                continue
            try:
                tensors[position], size, own_warnings, text = self._decode_any(raw)
            except InvalidInputError as error:
                field = "input" if first is None else f"inputs[{first + position}]"
                field += f".{raw.form}" if raw.form in self.forms else ""
                # A new error, since the traceback of this one would keep the input in memory.
                errors[position] = InvalidInputError(f"{field}: {error}")
                continue
            if size:
                sizes[row] = size
            if own_warnings:
                warnings[row] = own_warnings
            if text:
                texts.append(text)
        if together:
            for position, tensor in tensors.items():
                together[0][position] = tensor
            rows = np.delete(together[0], list(errors), 0) if errors else together[0]
        else:
            rows = stacked(list(tensors.values()))
        if not hashed:
            return Batch(rows, sizes, warnings, errors, texts=texts)
        raws = (_input_at(inputs, i) for i in range(len(inputs)) if i not in errors)
        return Batch(rows, sizes, warnings, errors, list(map(self.sha256, raws, rows)), texts)

    def decode_together(self, inputs: RawInputs) -> tuple[np.ndarray, np.ndarray] | None:
        """If it is faster: all their tensors, and a mask of those with no error or warning."""
        return None

    def is_slow_to_decode(self, inputs: InputSource) -> bool:
        """Whether each of these inputs is worth a thread of its own."""
        return False

    def batch_limit(self, max_batch: int, input_bytes: int) -> int:
        """How many inputs of about this size may share a batch."""
        return max_batch

    def _decode_any(self, raw: RawInput) -> Decoded:
        if raw.form not in self.forms:
            came, expected = repr(raw.form) if raw.form else "nothing", map(repr, self.forms)
            raise InvalidInputError(f"got {came}; this model expects {' or '.join(expected)}")
        return self.decode_one(raw)

    @abstractmethod
    def decode_one(self, raw: RawInput) -> Decoded:
        """Checks and decodes an input in one of `forms`."""

    @abstractmethod
    def sha256(self, raw: RawInput, tensor: np.ndarray | None = None) -> str:
        """The hash under which the decision log knows an input, which decodes to `tensor`."""

    @abstractmethod
    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> RawInputs:
        """Splits the Open Inference Protocol's tensors into inputs."""

    @abstractmethod
    def count_in(self, tensors: Mapping[str, np.ndarray]) -> int:
        """How many inputs `from_tensors` would give. Raises if the tensors don't fit the model."""

    @abstractmethod
    def example(self, tensor: np.ndarray) -> RawInput:
        """An input that decodes to this tensor, in the form that a person would send."""

    @abstractmethod
    def default_max_batch(self, on_gpu: bool) -> int: ...

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The `input` field of the `Model` message."""


def _input_at(inputs: RawInputs, position: int) -> Any:
    own = inputs[position]
    return RawInput("features", own) if isinstance(inputs, np.ndarray) else own


def unexpected_tensors(tensors: Mapping[str, np.ndarray], expected: str) -> InvalidInputError:
    came = ", ".join(
        f"{quoted(name)} of {'bytes' if array.dtype == object else array.dtype} {list(array.shape)}"
        for name, array in list(tensors.items())[:5]
    )
    return InvalidInputError(f"inputs: got {came or 'none'}; expected {expected}")
