"""A model's input and output tensors."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BIAS,
    LOGITS,
    PATCH_SIMILARITIES,
    RELEVANCES,
    InputSpec,
    Manifest,
)
from conceptserve.server.transports.oip.tensors import datatype_of

_TERMS = ("explanation", "terms")
_PADDING = {"INT64": -1, "BYTES": ""}  # after a row's last term; other types have 0


class Signature(NamedTuple):
    datatype: str
    shape: tuple[int, ...]  # with −1 for a size that varies
    column: tuple[str, ...] = ()  # its path in a BatchResult; empty for the graph's own output


_THRESHOLD = {"threshold": Signature("FP64", (-1,), ("threshold",))}
_BY_TASK: dict[str, dict[str, Signature]] = {
    "classification": {},
    "regression": {
        "value": Signature("FP64", (-1,), ("value",)),
        "interval_low": Signature("FP64", (-1,), ("interval", "low")),
        "interval_high": Signature("FP64", (-1,), ("interval", "high")),
    },
    "multilabel": {"labels": Signature("BYTES", (-1, -1), ("labels",)), **_THRESHOLD},
}
_DECISION = _THRESHOLD | {
    "explained_probability": Signature("FP64", (-1,), ("explanation", "probability")),
    "reason_names": Signature("BYTES", (-1, -1), ("reasons", "concept_name")),
    "reason_values": Signature("BYTES", (-1, -1), ("reasons", "value")),
    "reason_contributions": Signature("FP64", (-1, -1), ("reasons", "contribution")),
}


def input_signature(spec: InputSpec) -> dict[str, Signature]:
    if spec.varies_in_length:  # so callers can't fill the graph's tensor, and send its source
        return {spec.kind: Signature("BYTES", (-1,))}
    return {spec.tensor_name: Signature(datatype_of(spec.dtype), (-1, *spec.shape))}


def output_signatures(manifest: Manifest) -> dict[str, Signature]:
    classes, concepts = len(manifest.classes), len(manifest.concepts)
    outputs = {
        "label": Signature("BYTES", (-1,), ("label",)),
        "probability": Signature("FP64", (-1,), ("probability",)),
        "unfamiliar": Signature("BOOL", (-1,), ("unfamiliar",)),
        "warnings": Signature("BYTES", (-1,), ("warnings",)),
        "explained_logit": Signature("FP64", (-1,), ("explanation", "logit")),
        "explained_bias": Signature("FP64", (-1,), ("explanation", "bias")),
        "remainder": Signature("FP64", (-1,), ("explanation", "remainder")),
        "tolerance": Signature("FP64", (-1,), ("explanation", "tolerance")),
        "term_ids": Signature("INT64", (-1, -1), (*_TERMS, "concept_id")),
        "term_names": Signature("BYTES", (-1, -1), (*_TERMS, "concept_name")),
        "term_values": Signature("BYTES", (-1, -1), (*_TERMS, "value")),
        "term_contributions": Signature("FP64", (-1, -1), (*_TERMS, "contribution")),
        LOGITS: Signature("FP32", (-1, classes)),
        ACTIVATIONS: Signature("FP32", (-1, concepts)),
        RELEVANCES: Signature("FP32", (1 if manifest.fixed_relevances else -1, classes, concepts)),
        BIAS: Signature("FP32", (classes,)),
    }
    target = manifest.target
    outputs |= _BY_TASK[target.task] | (_DECISION if target.positive is not None else {})
    if grid := manifest.patch_grid:
        outputs["term_boxes"] = Signature("FP32", (-1, -1, 4), (*_TERMS, "box"))
        outputs[PATCH_SIMILARITIES] = Signature("FP32", (-1, concepts, grid.rows, grid.columns))
    if manifest.has_spans:
        outputs["term_spans"] = Signature("INT64", (-1, -1, 2), (*_TERMS, "span"))
    return outputs


def output_values(results: Sequence[BatchResult], signature: Signature) -> object:
    """Reads one output from the results' columns. No input may have failed."""
    datatype, shape, path = signature
    values = [one for result in results for one in result.values(result.column(*path), _as_tuples)]
    if len(shape) == 1:
        return list(map("\n".join, values)) if path == ("warnings",) else values
    counts = list(map(len, values))
    listed = np.arange(max(1, *counts)) < np.array(counts)[:, None]
    kind = object if datatype == "BYTES" else float
    padded = np.full((*listed.shape, *shape[2:]), _PADDING.get(datatype, 0), kind)
    items = [*chain(*values)]
    if len(shape) > 2:  # a term that has no span looks like padding
        items = [one or (_PADDING.get(datatype, 0),) * shape[2] for one in items]
    padded[listed] = np.array(items, kind).reshape(-1, *shape[2:])
    return padded


def _as_tuples(kind: type, fields: dict[str, list[Any]]) -> list[Any]:
    return list(zip(*fields.values(), strict=True))
