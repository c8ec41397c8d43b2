"""What a line of the decision log holds."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from PIL import Image

from conceptserve.inputs.colours import as_shown
from conceptserve.inputs.decoding import Decoded
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.wire import Request, intervention

FORMAT_VERSION = 1


def input_sha256(message: pb.Input, decoded: Decoded | None) -> str:
    """Of an image's file, or of a row's features, so that its spelling and order don't matter."""
    if message.HasField("pixels"):  # as a Netpbm file, which holds nothing else
        sent = message.pixels
        header = f"P{5 if sent.channels == 1 else 6}\n{sent.width} {sent.height}\n255\n"
        return hashlib.sha256(header.encode() + _over_white(sent)).hexdigest()
    if decoded is None or message.HasField("image"):
        return hashlib.sha256(message.image).hexdigest()
    return hashlib.sha256((decoded.tensor + 0).astype("<f4").tobytes()).hexdigest()  # -0 is 0


def decision(
    reply: pb.PredictResponse,
    request: Request,
    model_sha256: str,
    input_sha256: str,
    index: int | None,
) -> dict[str, Any]:
    """Without similarity maps, for their size; warnings, which quote the input; and advice."""
    explanation, options = reply.explanation, request.options
    return {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": reply.request_id,
        "index": index,
        "model": reply.model,
        "version": reply.version,
        "model_sha256": model_sha256,
        "input_sha256": input_sha256,
        "options": {"top_k": options.top_k, "label": options.label, "against": options.against},
        "interventions": [vars(intervention(sent)) for sent in request.interventions],
        "original": _score(reply.original) if reply.HasField("original") else None,
        "unfamiliar": reply.unfamiliar,
        "novelty": reply.novelty,
        "label": reply.label,
        "probability": reply.probability,
        "classes": [_score(score) for score in reply.classes],
        "explanation": {
            "label": explanation.label,
            "against": explanation.against,
            "logit": explanation.logit,
            "bias": explanation.bias,
            "terms": [_term(term) for term in explanation.terms],
            "remainder": explanation.remainder,
            "tolerance": explanation.tolerance,
            "is_rule": explanation.is_rule,
        },
    }


def _over_white(sent: pb.Pixels) -> bytes:
    if sent.channels != 4:
        return sent.data
    return as_shown(Image.frombytes("RGBA", (sent.width, sent.height), sent.data)).tobytes()


def _score(score: pb.ClassScore) -> dict[str, object]:
    return {"label": score.label, "probability": score.probability, "logit": score.logit}


def _term(term: pb.Term) -> dict[str, object]:
    fields: dict[str, object] = {
        "concept_id": term.concept_id,
        "concept_name": term.concept_name,
        "group": term.group,
        "value": term.value,
        "activation": term.activation,
        "relevance": term.relevance,
        "contribution": term.contribution,
        "overridden": term.overridden,
    }
    if term.HasField("box"):
        box = term.box
        fields["box"] = {"x": box.x, "y": box.y, "width": box.width, "height": box.height}
    if term.HasField("nearest_exemplar"):
        fields["nearest_exemplar"] = term.nearest_exemplar
    return fields
