"""What a request asks for besides its inputs: its id, the outputs, and how to explain them."""

from typing import Any

from conceptserve.bundle.manifest import Manifest
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.explain.options import Options
from conceptserve.protocol.headers import REQUEST_ID_PATTERN
from conceptserve.protocol.requests import read_options
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.oip.signature import Signature, output_signatures
from conceptserve.v1 import prediction_pb2 as pb

OPTION_NAMES = {"top_k": "a count", "label": "a class", "against": "a class"}


def adopt_id(call: Call, request_id: str) -> None:
    """Call it before the version is chosen, since a trial chooses by the id."""
    if REQUEST_ID_PATTERN.fullmatch(request_id):
        call.id = request_id


def requested_outputs(request: Any, manifest: Manifest) -> dict[str, Signature]:
    outputs = output_signatures(manifest)
    for name in (output.name for output in request.outputs if output.name not in outputs):
        raise InvalidInputError(
            f"outputs: got {quoted(name)}; expected one of {listed(outputs, limit=len(outputs))}"
        )
    for output in (one for one in request.outputs if "classification" in one.parameters):
        raise InvalidInputError(
            f"outputs: got Triton's class count for {quoted(output.name)}; expected none. Ask for "
            "'label' and 'probability'"
        )
    return {output.name: outputs[output.name] for output in request.outputs} or outputs


def requested_options(request: Any) -> Options:
    """Platforms add parameters of their own, so unknown ones are ignored."""
    options = pb.ExplainOptions(omit_similarity_maps=True)
    for name, expected in OPTION_NAMES.items():
        if name in request.parameters:
            parameter = request.parameters[name]
            value = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
            try:
                setattr(options, name, int(str(value)) if name == "top_k" else str(value))
            except ValueError:
                raise InvalidInputError(
                    f"parameters.{name}: got {quoted(value)}; expected {expected}"
                ) from None
    return read_options(options, [])
