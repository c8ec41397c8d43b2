"""Splits a client's `predict_batch` into calls that a server can answer quickly."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message
from grpc import StatusCode

from conceptserve.errors import ConceptServeError, InvalidInputError, LimitError
from conceptserve.explain.options import Options
from conceptserve.inputs.raw import Input, column_names, each_input, is_data_frame, pandas_index
from conceptserve.protocol.reading import read_outcome
from conceptserve.protocol.requests import input_message, option_fields, request_message
from conceptserve.protocol.table_reading import read_table
from conceptserve.protocol.table_requests import column_message
from conceptserve.results import Outcome, Prediction, Predictions
from conceptserve.v1 import prediction_pb2 as pb

_MAX_ROWS, _MAX_IMAGES, _MAX_BYTES = 1024, 64, 8 * 2**20  # in one call
_MAX_TEXTS, _MAX_TEXT_BYTES = 256, 2**17  # a byte of text takes far longer than one of an image


class Part(NamedTuple):
    start: int
    inputs: Any  # a list of messages, or some rows of a DataFrame
    columns: Sequence[pb.TableColumn] = ()  # of those rows


class SplitBatch:
    """Iterate over `parts` on one thread. Any thread may send a part and report its outcome.

    Inputs are read lazily. One that can't be sent, such as a missing file, doesn't fail the others.
    A DataFrame goes by column, unless the options or the server don't allow that.
    """

    def __init__(
        self,
        model: str,
        version: int,
        inputs: Iterable[Input],
        options: Options,
        request_id: str,
        text_column: str | None,
    ) -> None:
        self._shared = {"model": model, **option_fields(options)}
        searches = options.get("counterfactual") or options.get("suggestions")
        self._by_column = is_data_frame(inputs) and not searches and text_column is None
        self._text_column = text_column
        self._inputs: Any = inputs if self._by_column else each_input(inputs, text_column)
        self._version, self._request_id, self._index = version, request_id, pandas_index(inputs)
        self._outcomes: dict[int, Outcome] = {}
        self._count = 0
        self._answered = False
        self.is_settled = False  # until then, send one part at a time
        self._failure: ConceptServeError | None = None

    def parts(self) -> Iterator[Part]:
        if not self._by_column:
            yield from self._input_parts(self._inputs, 0)
            return
        self._count = len(self._inputs)
        for start in range(0, max(self._count, 1), _MAX_ROWS):
            if not self._failure:
                yield from self._frame_parts(self._inputs.iloc[start : start + _MAX_ROWS], start)

    def call(self, part: Part) -> tuple[str, Message, str]:
        """The method for a part, its request, and its request id."""
        # A later call's id ends in its first index, so a logged decision can be traced to an input.
        given, fields = self._request_id, {"version": self._version, **self._shared}
        suffix = f"+{part.start}" if given and part.start else ""
        request_id = given[: 128 - len(suffix)] + suffix if suffix else given
        if part.columns:
            table = request_message(pb.PredictTableRequest, columns=part.columns, **fields)
            return "PredictTable", table, request_id
        batch = request_message(pb.PredictBatchRequest, inputs=part.inputs, **fields)
        return "PredictBatch", batch, request_id

    def succeeded(self, part: Part, reply: Any) -> None:
        self._answered = True
        outcomes = read_table(reply) if part.columns else map(read_outcome, reply.results)
        for index, outcome in enumerate(outcomes, part.start):
            if isinstance(outcome, Prediction):
                if not self.is_settled:
                    self._settle(outcome, part.start)
            else:
                outcome.args = (re.sub(r"^inputs\[\d+\]", f"inputs[{index}]", str(outcome)),)
            self._outcomes.setdefault(index, outcome)

    def failed(self, part: Part, error: ConceptServeError) -> list[Part]:
        """Returns other parts to send instead, if any.

        It raises only if no call has succeeded yet, so that no answers are thrown away.
        """
        start, inputs, columns = part
        if columns and error.code == StatusCode.UNIMPLEMENTED:  # an older server
            self._by_column = False
            return list(self._frame_parts(inputs, start))
        is_too_large = isinstance(error, LimitError) and not str(error).startswith("version:")
        if is_too_large and (half := len(inputs) // 2):
            if columns:
                first, second = inputs.iloc[:half], inputs.iloc[half:]
                return [*self._frame_parts(first, start), *self._frame_parts(second, start + half)]
            return [Part(start, inputs[:half]), Part(start + half, inputs[half:])]
        if is_too_large:
            self._outcomes.setdefault(start, error)
        elif self._answered:
            self._failure = error
        else:
            raise error
        return []

    def outcomes(self) -> Predictions:
        unsent = self._failure or ConceptServeError("the server gave no result for this input")
        return Predictions((self._outcomes.get(i, unsent) for i in range(self._count)), self._index)

    def _settle(self, first: Prediction, start: int) -> None:
        """One version answers the whole job, even if its alias moves or goes, and under one id."""
        self._shared["model"], self._version = first.model, first.version
        if not start:
            self._request_id = self._request_id or first.request_id
        self.is_settled = True

    def _frame_parts(self, frame: Any, start: int) -> Iterator[Part]:
        named = dict(zip(column_names(frame.columns), frame.items(), strict=True)).items()
        try:
            columns = [column_message(name, one) for name, (_, one) in named if self._by_column]
        except (ValueError, OverflowError):  # a cell that can't be sent must fail only its own row
            columns = []
        if columns:
            yield Part(start, frame, columns)
        else:
            yield from self._input_parts(each_input(frame), start)

    def _input_parts(self, inputs: Iterable[Input], start: int) -> Iterator[Part]:
        part, size = Part(start, []), 0
        for index, value in enumerate(inputs, start):
            self._count = max(self._count, index + 1)
            if self._failure:
                continue
            try:
                message = input_message(value, self._text_column)
            except InvalidInputError as error:
                self._outcomes[index] = error
                message = pb.Input()  # a placeholder, so that the indexes still match
            limit, room = _limits(message)
            size += (message_size := message.ByteSize())
            if len(part.inputs) >= limit or (part.inputs and size > room):
                yield part
                part, size = Part(index, []), message_size
            part.inputs.append(message)
        if not self._failure:
            yield part


def _limits(message: pb.Input) -> tuple[int, int]:
    """The most inputs and bytes in a call that has this input."""
    if (form := message.WhichOneof("kind")) == "text":
        return _MAX_TEXTS, _MAX_TEXT_BYTES
    return _MAX_IMAGES if form in ("image", "pixels") else _MAX_ROWS, _MAX_BYTES
