"""A request's inputs to rows of a batch."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from google.protobuf import struct_pb2

from conceptserve.bundle.manifest import ImageSpec, InputSpec, TableSpec
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import decode_image, decode_pixels
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb


class Decoded(NamedTuple):
    tensor: np.ndarray  # without a batch axis
    image_size: tuple[int, int] = (0, 0)  # the caller's upright image: width, height
    warnings: Mapping[int, str] = MappingProxyType({})  # by the column that was filled in


class Decoder:
    """Decodes inputs for one model. Immutable, so any thread may use it."""

    def __init__(self, spec: InputSpec) -> None:
        self._spec = spec
        self.rows = RowEncoder(spec) if isinstance(spec, TableSpec) else None

    def decode(self, message: pb.Input, field_name: str) -> Decoded:
        """`field_name` is where the input stood in the request, for error messages."""
        kind, spec = message.WhichOneof("kind"), self._spec
        try:
            if kind == "features" and self.rows:
                return Decoded(self.rows.from_features(message.features.values))
            if kind == "row" and self.rows:
                cells = message.row.fields
                row = {name: cells[name].number_value or plain(cells[name]) for name in cells}
                features, warnings = self.rows.from_row(row)
                return Decoded(features, warnings=warnings)
            if kind == "image" and isinstance(spec, ImageSpec):
                return Decoded(*decode_image(message.image, spec))
            if kind == "pixels" and isinstance(spec, ImageSpec):
                sent = message.pixels
                shape = sent.height, sent.width, sent.channels
                return Decoded(decode_pixels(sent.data, shape, spec), (sent.width, sent.height))
        except InvalidInputError as error:
            raise InvalidInputError(f"{field_name}.{kind}: {error}") from error
        expected = "'row' or 'features'" if self.rows else "'image' or 'pixels'"
        raise InvalidInputError(
            f"{field_name}: got {repr(kind) if kind else 'nothing'}; this model expects {expected}"
        )

    def decode_packed(self, messages: Sequence[pb.Input]) -> list[Decoded] | None:
        """All at once, if every one is a row of valid `features`. Otherwise `decode` each."""
        if not self.rows or len(messages[0].features.values) != len(self.rows.names):
            return None
        try:
            table = np.array([message.features.values[:] for message in messages], np.float32)
        except ValueError:  # of several lengths
            return None
        return list(map(Decoded, table)) if self.rows.are_valid(table).all() else None


def plain(value: struct_pb2.Value) -> object:
    kind = value.WhichOneof("kind")
    if kind in ("struct_value", "list_value"):  # never valid, so only its outline is needed
        return {} if kind == "struct_value" else []
    return None if kind in (None, "null_value") else getattr(value, kind)
