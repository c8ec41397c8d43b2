"""Table rows as a kind of input."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from conceptserve.bundle.manifest import SHAPES_FILE, Manifest, TableSpec
from conceptserve.inputs.kind import Decoded, InputKind, unexpected_tensors
from conceptserve.inputs.raw import FrameRows, RawInput, RawInputs, raw_input
from conceptserve.inputs.rows import RowEncoder

_FEWEST_BY_COLUMN = 16  # rows


class TableKind(InputKind):
    forms = ("row", "features")
    is_heavy = False
    has_readable_noise = True

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        assert isinstance(manifest.input, TableSpec)
        self.columns = manifest.input.columns
        self._rows = RowEncoder(manifest.input, has_neutral_blanks=SHAPES_FILE in manifest.files)

    def decode_together(self, inputs: RawInputs) -> tuple[np.ndarray, np.ndarray] | None:
        if isinstance(inputs, np.ndarray):
            return self._rows.from_array(inputs) if inputs.shape[1] == len(self.columns) else None
        if isinstance(inputs, FrameRows):
            return self._rows.from_columns(inputs.columns, len(inputs))
        if len(inputs) > 1 and getattr(inputs[0], "form", "") == "features":
            rows = [one.value for one in inputs if type(one) is RawInput and one.form == "features"]
            if len(rows) == len(inputs) and set(map(len, rows)) == {len(self.columns)}:
                return self._rows.from_array(np.array(rows, np.float64))
        if len(inputs) < _FEWEST_BY_COLUMN:
            return None
        return self._rows.from_rows(
            [one.value if type(one) is RawInput and one.form == "row" else {} for one in inputs]
        )

    def decode_one(self, raw: RawInput) -> Decoded:
        if raw.form == "features":
            return Decoded(self._rows.from_features(raw.value))
        features, warnings = self._rows.from_row(raw.value)
        return Decoded(features, None, warnings)

    def sha256(self, raw: RawInput, tensor: np.ndarray | None = None) -> str:
        """Of the features, so that a row's spelling and the order of its columns don't matter."""
        features = self.decode_one(raw).tensor if tensor is None else tensor
        return hashlib.sha256((features + 0).astype("<f4").tobytes()).hexdigest()  # -0 + 0 is 0

    def count_in(self, tensors: Mapping[str, np.ndarray]) -> int:
        sizes, width = {array.size for array in tensors.values()}, len(self.columns)
        if (table := self._whole_table(tensors)) is not None:
            if table.ndim not in (1, 2) or table.shape[-1] != width:
                expected = f"N × {width} values, or one tensor for each column"
                raise unexpected_tensors(tensors, expected)
            return table.size // width
        if len(sizes) != 1:
            expected = "one tensor of features, or one of N values for each column"
            raise unexpected_tensors(tensors, expected)
        return sizes.pop()

    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> RawInputs:
        if (table := self._whole_table(tensors)) is not None:
            table = table.reshape(-1, len(self.columns))
            if table.dtype != object:
                return table
            tensors = dict(zip(self._rows.names, table.T, strict=True))
        columns = (map(_decoded_text, array.ravel().tolist()) for array in tensors.values())
        rows = zip(*columns, strict=True)
        return [raw_input(dict(zip(tensors, cells, strict=True))) for cells in rows]

    def example(self, tensor: np.ndarray) -> RawInput:
        names = enumerate(self._rows.names)
        return RawInput("row", {name: self._rows.read_back(tensor, i) for i, name in names})

    def default_max_batch(self, on_gpu: bool) -> int:
        return 1024 if len(self.manifest.classes) * len(self.manifest.concepts) <= 4096 else 256

    def description(self) -> dict[str, Any]:
        columns = [column.model_dump(include={"name", "categories"}) for column in self.columns]
        return {"table": {"columns": columns}}

    def _whole_table(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """A single tensor may have any name, since platforms make one up."""
        is_whole = len(tensors) == 1 and list(tensors) != self._rows.names
        return next(iter(tensors.values())) if is_whole else None


def _decoded_text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
