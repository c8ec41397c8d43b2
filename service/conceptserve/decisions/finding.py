"""Finding, in a ledger, the one decision that a request id and an index mean."""

import json
import re
import sqlite3
from typing import NamedTuple

from conceptserve.decisions.outcomes import Answer, Answerer
from conceptserve.errors import InvalidInputError, NotFoundError, quoted

# The id of a stream's request, or of a later call of a split batch, ends in its first position.
_PART = re.compile(r"(.+)\+(0|[1-9][0-9]{0,9})")
_OF_MODEL = "FROM decisions CROSS JOIN versions ON versions.id = version_id WHERE model = ?"
_AT_POSITION = f"""
SELECT decisions.id, version_id, answerer, answer, outcome, decisions.correct, error, input_sha256
{_OF_MODEL} AND request_id = ? AND position = ?
ORDER BY outcome IS NULL, decisions.id DESC LIMIT 1000
"""
_LAST_POSITION = f"SELECT position {_OF_MODEL} AND request_id = ? ORDER BY position DESC LIMIT 1"
_PARTS = f"SELECT DISTINCT request_id {_OF_MODEL} AND request_id > ? AND request_id < ?"


class Found(NamedTuple):
    id: int
    version_id: int
    answerer: Answerer
    answer: Answer
    outcome: Answer | None  # the one that it has already, which the next two judged
    correct: bool | None
    error: float | None


def find_decision(
    database: sqlite3.Connection, model: str, request_id: str, index: int | None
) -> Found:
    """Of a retried request's decisions, it takes the one with an outcome, or else the last."""
    last = _last_position(database, model, request_id)
    if index is None and last:
        raise InvalidInputError(
            f"index: got none; expected an input's position, since {quoted(request_id)} was a batch"
        )
    place = (request_id, 0) if index is None else _place(database, model, request_id, index, last)
    if not (rows := database.execute(_AT_POSITION, (model, *place)).fetchall()):
        if last is not None:
            raise NotFoundError(
                f"index: got {index}, and {quoted(request_id)} has no decision there; expected the "
                "position of an input that was answered, from 0 in the whole batch"
            )
        raise NotFoundError(
            f"request_id: got {quoted(request_id)}, and this server has no such decision of "
            f"{quoted(model)}; expected the id in one of its replies. If each replica has its own "
            "decision log, send the outcome to the one that answered"
        )
    if len({row[-1] for row in rows}) > 1:
        raise InvalidInputError(
            f"request_id: got {quoted(request_id)}, which was used for different inputs; expected "
            "an id that means one decision. Give each request an id of its own"
        )
    own_id, version_id, answerer, answer, outcome, correct, error, _ = rows[0]
    known = Answerer(**json.loads(answerer)), json.loads(answer)[0], json.loads(outcome or "null")
    return Found(own_id, version_id, *known, correct, error)


def _place(
    database: sqlite3.Connection, model: str, request_id: str, index: int, last: int | None
) -> tuple[str, int]:
    """The call that had this input of a whole batch or stream, and its position in that call."""
    if part := _PART.fullmatch(request_id):
        # Without its first call, it counts as a later one only if no index could mean both.
        is_plainly_later = last is not None and last < int(part[2]) <= index <= int(part[2]) + last
        if is_plainly_later or _last_position(database, model, part[1]) is not None:
            return request_id, index - int(part[2])
    if last is not None and index <= last:
        return request_id, index
    if _last_position(database, model, own := f"{request_id}+{index}") is not None:
        return own, 0
    later = database.execute(_PARTS, (model, f"{request_id}+", f"{request_id},"))
    parts = filter(None, (_PART.fullmatch(call) for (call,) in later))
    starts = [int(one[2]) for one in parts if one[1] == request_id and int(one[2]) <= index]
    return (f"{request_id}+{max(starts)}", index - max(starts)) if starts else (request_id, index)


def _last_position(database: sqlite3.Connection, model: str, request_id: str) -> int | None:
    found = database.execute(_LAST_POSITION, (model, request_id)).fetchone()
    return found[0] if found else None
