"""A PredictTableResponse to the public results. For clients."""

import dataclasses
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from conceptserve import results
from conceptserve.batch_result import BatchResult
from conceptserve.columns import Coded, Column, Deferred, Masked, Repeated, Struct
from conceptserve.errors import SumMismatchError
from conceptserve.protocol.packed import as_array
from conceptserve.protocol.reading import read_error, result_class
from conceptserve.protocol.table_form import SHARED_FIELDS
from conceptserve.v1 import prediction_pb2 as pb

_RELATIVE_TOLERANCE = 1e-9  # on a product, as in `Explanation.verify`


def read_table(reply: pb.PredictTableResponse) -> list[results.Outcome]:
    """For each row of the request, its error or a Prediction whose explanation adds up."""
    rows = range(len(reply.rows))
    failures = {one.row: read_error(one.error) for one in reply.errors}
    if not rows:
        return list(failures.values())
    columns = _struct({one.name: one for one in reply.columns}, "", pb.PredictResponse.DESCRIPTOR)
    shared = {name: getattr(reply, name) for name in SHARED_FIELDS}
    columns = Struct(columns.kind, {**columns.fields, **shared})
    answers = BatchResult(columns, rows, rows, {}).predictions()
    # A view doesn't look up a field that has a plain default.
    any(map(object.__setattr__, answers, repeat("request_id"), repeat(reply.request_id)))
    for row in _suspect_rows(columns.fields["explanation"].fields):
        try:
            answers[row].explanation.verify()
        except SumMismatchError as mismatch:
            answers[row] = mismatch
    if not failures:
        return answers
    answer = iter(answers)
    return [failures.get(row) or next(answer) for row in range(len(rows) + len(failures))]


@np.errstate(invalid="ignore", over="ignore")
def _suspect_rows(explanation: Mapping[str, Column]) -> list[int]:
    """The checks of `Explanation.verify` on all rows at once, written so that NaN fails."""
    terms, offsets = explanation["terms"].items.fields, explanation["terms"].offsets
    count, contributions = len(offsets) - 1, terms["contribution"]
    owners = np.repeat(np.arange(count), np.diff(offsets))
    totals = explanation["bias"] + np.bincount(owners, contributions, count)
    gaps = np.abs(totals + explanation["remainder"] - explanation["logit"])
    holds = (gaps <= explanation["tolerance"]) & (explanation["tolerance"] < np.inf)
    slips = np.abs(contributions - terms["activation"] * terms["relevance"])
    holds[owners[~(slips <= _RELATIVE_TOLERANCE * np.abs(contributions))]] = False
    suspects: list[int] = np.flatnonzero(~holds).tolist()
    return suspects


def _struct(sent: Mapping[str, pb.TableColumn], prefix: str, descriptor: Any) -> Struct:
    kind = result_class(descriptor)
    fields = (descriptor.fields_by_name[one.name] for one in dataclasses.fields(kind))
    return Struct(kind, {one.name: _column(sent, prefix + one.name, one) for one in fields})


def _column(sent: Mapping[str, pb.TableColumn], path: str, field: Any) -> Column:
    own = sent.get(path, pb.TableColumn())
    found: Column
    if field.message_type and any(name.startswith(f"{path}.") for name in sent):
        found = _struct(sent, f"{path}.", field.message_type)
    elif (form := own.WhichOneof("values")) == "texts":
        found = _texts(own.texts)
    elif form:
        found = as_array(getattr(own, form))
    else:
        return () if field.is_repeated else None if field.has_presence else field.default_value
    if field.is_repeated:
        found = Repeated(found, np.append(0, as_array(own.lengths).cumsum(dtype=np.intp)))
    return Masked(found, as_array(own.present)) if own.HasField("present") else found


def _texts(texts: pb.Texts) -> Column:
    if texts.HasField("indices"):
        return Coded(np.array(texts.values[:], object), as_array(texts.indices))
    values = texts.values[:]  # now, so that the results don't keep the whole reply in memory
    return Deferred(lambda: values)
