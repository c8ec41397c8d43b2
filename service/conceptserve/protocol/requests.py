"""Python values to request messages on a client, and those messages back to values on a server."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from google.protobuf import struct_pb2

from conceptserve.errors import InvalidInputError, quoted
from conceptserve.explain.options import Options, as_interventions
from conceptserve.inputs.images import encode_image, image_from_pixels
from conceptserve.inputs.raw import (
    Input,
    InputSource,
    LazyRow,
    RawInput,
    RawInputs,
    plain_cell,
    raw_input,
)
from conceptserve.protocol.limits import MAX_BATCH_INPUTS
from conceptserve.results import Intervention
from conceptserve.v1 import prediction_pb2 as pb

RequestMessage = pb.PredictRequest | pb.PredictBatchRequest
Sent = TypeVar("Sent")

_MOST_RAW_BYTES = 48 * 2**20  # more pixels go as a PNG file, to stay within a request's limit


class Request(NamedTuple):
    """A call for predictions, from any transport."""

    model: str
    version: int
    inputs: InputSource
    options: Options
    is_batch: bool
    tensor_bytes: int = 0  # the size of the graph's own outputs, if any are wanted
    max_inputs: int = MAX_BATCH_INPUTS


def request_message(kind: Callable[..., Sent], **fields: Any) -> Sent:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        given = {k: v for k, v in fields.items() if k in ("model", "version", "concept_id")}
        raise InvalidInputError(
            f"got {quoted(given)}; expected the model as text, and whole numbers from 0 up"
        ) from error


def option_fields(options: Options) -> dict[str, Any]:
    """The `options` and `interventions` fields of a request message."""
    rest: dict[str, Any] = dict(options)
    given = rest.pop("interventions", None)
    try:
        messages = [] if given is None else list(map(intervention_message, as_interventions(given)))
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            f"interventions: got {quoted(given)}; expected a dict of values by concept name, or a "
            "list of Intervention, each with either a value or an activation"
        ) from error
    try:
        return {"options": pb.ExplainOptions(**rest), "interventions": messages}
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"options: got {quoted(rest)}; expected top_k and suggestions (counts), label and "
            "against (class names), counterfactual, omit_similarity_maps, or interventions"
        ) from error


def intervention_message(given: Intervention) -> pb.Intervention:
    message = pb.Intervention()
    setattr(
        message, "concept_name" if isinstance(given.concept, str) else "concept_id", given.concept
    )
    if given.activation is None:
        (holder := struct_pb2.ListValue()).append(plain_cell(given.value))
        message.value.CopyFrom(holder.values[0])
    elif given.value is None:
        message.activation = given.activation
    else:
        raise ValueError("it has both a value and an activation")
    return message


def input_message(given: Input | RawInput, text_column: str | None = None) -> pb.Input:
    form, value = raw_input(given, text_column)
    if form == "pixels":
        data, (height, width, channels) = value
        if len(data) > _MOST_RAW_BYTES:
            pixels = np.frombuffer(data, np.uint8).reshape(height, width, channels)
            return pb.Input(image=encode_image(image_from_pixels(pixels)))
        return pb.Input(pixels=pb.Pixels(height=height, width=width, channels=channels, data=data))
    if form == "features":
        return pb.Input(features=pb.Features(values=value.tolist()))
    if form == "image":
        return pb.Input(image=value)
    try:
        if form == "text":
            return pb.Input(text=value)
        (message := pb.Input()).row.SetInParent()
        message.row.update(value)
        return message
    except ValueError as error:
        raise InvalidInputError(f"input: got {quoted(value)}; expected valid Unicode") from error


def read_request(message: RequestMessage) -> Request:
    options: Options = {}
    if message.HasField("options") or message.interventions:
        options = read_options(message.options, message.interventions)
    if isinstance(message, pb.PredictRequest):
        return Request(message.model, message.version, _Messages([message.input]), options, False)
    return Request(message.model, message.version, _Messages(message.inputs), options, True)


def read_options(options: pb.ExplainOptions, interventions: Sequence[pb.Intervention]) -> Options:
    found = cast(Options, {field.name: value for field, value in options.ListFields()})
    if interventions:
        found["interventions"] = list(map(read_intervention, interventions))
    return found


def read_intervention(sent: pb.Intervention) -> Intervention:
    concept = sent.concept_id if sent.HasField("concept_id") else sent.concept_name
    if sent.HasField("activation"):
        return Intervention(concept, activation=sent.activation)
    return Intervention(concept, value=read_cell(sent.value))


def read_input(message: pb.Input) -> RawInput:
    form = message.WhichOneof("kind") or ""
    if form == "row":
        return RawInput(form, _Row(message.row))
    if form == "features":
        return RawInput(form, message.features.values[:])
    if form == "pixels":
        sent = message.pixels
        return RawInput(form, (sent.data, (sent.height, sent.width, sent.channels)))
    return RawInput(form, getattr(message, form, None))


class _Row(LazyRow):
    def __init__(self, row: struct_pb2.Struct) -> None:
        self._cells, self._find = row.fields, row.fields.get

    def cells(self, names: Sequence[str]) -> list[object]:
        found = map(self._find, names)
        return [None if one is None else one.number_value or read_cell(one) for one in found]

    def __getitem__(self, name: str) -> object:
        if (cell := self._find(name)) is None:
            raise KeyError(name)
        return cell.number_value or read_cell(cell)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


class _Messages:
    """Reads input messages only when their turn comes, on the thread that decodes them."""

    def __init__(self, messages: Sequence[pb.Input]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, part: slice) -> RawInputs:
        messages = self._messages[part]
        if len(messages) > 1 and messages[0].features.values:
            rows = [message.features.values[:] for message in messages]
            if len(set(map(len, rows))) == 1:
                return np.array(rows, np.float32)
        return list(map(read_input, messages))


def read_cell(value: struct_pb2.Value) -> Any:
    kind = value.WhichOneof("kind")
    if kind in ("struct_value", "list_value"):  # never valid, so its contents aren't needed
        return {} if kind == "struct_value" else []
    return None if kind in (None, "null_value") else getattr(value, kind)
