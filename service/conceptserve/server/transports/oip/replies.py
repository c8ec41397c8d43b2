"""An inference's outputs as a reply, in the gRPC form or the REST form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from conceptserve.batch_result import BatchResult
from conceptserve.predictor import Predictor
from conceptserve.protocol.json_form import to_bytes
from conceptserve.protocol.limits import check_reply_size
from conceptserve.server.transports.oip.messages import message
from conceptserve.server.transports.oip.signature import Signature, output_values
from conceptserve.server.transports.oip.tensors import add_output, as_array, as_raw

SMALLER_REPLY = "or name the outputs that you need"

_RAW_VALUE_BYTES, _JSON_VALUE_BYTES = 4, 20


class Output(NamedTuple):
    name: str
    datatype: str
    values: object


class ReplyForm(Protocol):
    def value_bytes(self, output: str) -> int:
        """About how many bytes each value of one of the graph's outputs takes."""

    def write(self, head: dict[str, str], outputs: Iterable[Output]) -> bytes:
        """`head` has the reply's model_name, model_version and id. Any thread may call it."""


class GrpcForm:
    def value_bytes(self, output: str) -> int:
        return _RAW_VALUE_BYTES

    def write(self, head: dict[str, str], outputs: Iterable[Output]) -> bytes:
        response = message("ModelInferResponse")(**head)
        for output in outputs:
            add_output(response, *output)
        body: bytes = response.SerializeToString()
        return body


class RestForm:
    """For one reply. After `write`, `json_length` is set if binary tensors follow the JSON."""

    def __init__(self, is_binary: Callable[[str], bool]) -> None:
        self._is_binary = is_binary
        self.json_length = 0

    def value_bytes(self, output: str) -> int:
        return _RAW_VALUE_BYTES if self._is_binary(output) else _JSON_VALUE_BYTES

    def write(self, head: dict[str, str], outputs: Iterable[Output]) -> bytes:
        tensors, raws = list[dict[str, Any]](), []
        for name, datatype, values in outputs:
            array = as_array(datatype, values)
            tensors.append({"name": name, "datatype": datatype, "shape": array.shape})
            if self._is_binary(name):
                raws.append(as_raw(array))
                tensors[-1]["parameters"] = {"binary_data_size": len(raws[-1])}
            else:
                tensors[-1]["data"] = array.ravel().tolist()
        text = to_bytes({**head, "outputs": tensors})
        self.json_length = len(text) if raws else 0
        check_reply_size(len(body := b"".join([text, *raws])), SMALLER_REPLY)
        return body


def each_output(
    wanted: dict[str, Signature], results: Sequence[BatchResult], model: Predictor
) -> Iterator[Output]:
    for error in (error for result in results for error in result.errors().values()):
        raise copy(error)  # the protocol can't report an error for just one input
    for name, signature in wanted.items():
        if signature.column:
            values = output_values(results, signature)
        elif name in model.constants:
            values = model.constants[name]
        else:
            values = np.concatenate([one.tensors[name][one.rows] for one in results])
        yield Output(name, signature.datatype, values)
