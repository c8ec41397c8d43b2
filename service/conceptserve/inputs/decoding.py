"""A request's input to one row of a batch."""

from dataclasses import dataclass, field

import numpy as np
from google.protobuf import struct_pb2

from conceptserve.bundle.manifest import ImageSpec, InputSpec, TableSpec
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.images import decode_image
from conceptserve.inputs.rows import RowEncoder
from conceptserve.v1 import prediction_pb2 as pb


@dataclass(frozen=True, slots=True)
class Decoded:
    tensor: np.ndarray  # without a batch axis
    image_size: tuple[int, int] = (0, 0)  # the caller's upright image: width, height
    warnings: dict[int, str] = field(default_factory=dict)  # by the column that was filled in


class Decoder:
    """Decodes inputs for one model. Immutable, so any thread may use it."""

    def __init__(self, spec: InputSpec) -> None:
        self._spec = spec
        self.rows = RowEncoder(spec) if isinstance(spec, TableSpec) else None

    def decode(self, message: pb.Input, field_name: str) -> Decoded:
        """`field_name` is where the input stood in the request, for error messages."""
        kind = message.WhichOneof("kind")
        try:
            if kind == "image" and isinstance(self._spec, ImageSpec):
                return Decoded(*decode_image(message.image, self._spec))
            if kind == "features" and self.rows:
                return Decoded(self.rows.from_features(message.features.values))
            if kind == "row" and self.rows:
                row = {name: plain(value) for name, value in message.row.fields.items()}
                features, warnings = self.rows.from_row(row)
                return Decoded(features, warnings=warnings)
        except InvalidInputError as error:
            raise InvalidInputError(f"{field_name}.{kind}: {error}") from error
        expected = "'row' or 'features'" if self.rows else "'image'"
        raise InvalidInputError(
            f"{field_name}: got {repr(kind) if kind else 'nothing'}; this model expects {expected}"
        )


def plain(value: struct_pb2.Value) -> object:
    kind = value.WhichOneof("kind")
    if kind in ("struct_value", "list_value"):  # never valid, so only its outline is needed
        return {} if kind == "struct_value" else []
    return None if kind in (None, "null_value") else getattr(value, kind)
