"""The SQLite file beside a decision log, which finds a decision by its id and keeps its outcome.

The log itself can't do that, since it is rotated, compressed and shipped away.
"""

import json
import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from conceptserve.decisions.finding import Found, find_decision
from conceptserve.decisions.outcomes import ANSWER_FIELDS, Answer, Answerer
from conceptserve.results import FeedbackReceipt

_BUSY_SECONDS = 10
_CATCH_UP = 10_000  # the most extra decisions that one write forgets, after the window has shrunk
_OWN_FILES = re.compile(r"feedback-.+\.sqlite(-wal|-shm)?")
_SCHEMA = """
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS versions (
    id INTEGER PRIMARY KEY, model TEXT, version INTEGER, sha256 TEXT, answerer TEXT,
    outcomes INTEGER DEFAULT 0, correct INTEGER DEFAULT 0,
    absolute_error REAL DEFAULT 0, squared_error REAL DEFAULT 0,
    UNIQUE (model, version, sha256));
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY, version_id INTEGER, request_id TEXT, position INTEGER,
    input_sha256 TEXT, answer TEXT, outcome TEXT, outcome_time TEXT, correct INTEGER, error REAL);
CREATE INDEX IF NOT EXISTS by_request ON decisions (request_id, position);
CREATE INDEX IF NOT EXISTS with_outcome ON decisions (version_id) WHERE outcome IS NOT NULL;
CREATE TABLE IF NOT EXISTS forgotten AS SELECT 0 AS up_to;
COMMIT;
"""
# One statement for all the rows: `executemany` would wait for the interpreter's lock after each.
_ADD = """
INSERT INTO decisions (version_id, request_id, position, input_sha256, answer)
SELECT ?, json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
    json_extract(value, '$[3]')
FROM json_each(?)
"""
_ADD_TO_TOTALS = """
UPDATE versions SET outcomes = outcomes + ?, correct = correct + ?,
    absolute_error = absolute_error + ?, squared_error = squared_error + ?
WHERE id = ?
"""
_SUM_ERRORS_AGAIN = """
UPDATE versions SET (absolute_error, squared_error) = (
    SELECT total(abs(error)), total(error * error) FROM decisions
    WHERE version_id = versions.id AND outcome IS NOT NULL)
WHERE id = ? AND squared_error < ?
"""
_TOTALS = """
SELECT model, version, sha256, json_extract(answerer, '$.task') = 'regression',
    outcomes, correct, absolute_error, squared_error
FROM versions ORDER BY id
"""
_OUTCOMES = """
SELECT model, version, sha256, input_sha256, outcome
FROM decisions INDEXED BY with_outcome JOIN versions ON versions.id = version_id
WHERE outcome IS NOT NULL ORDER BY decisions.id
"""

Entry = tuple[str, int, str, list[Answer]]  # request id, index, input's hash, [answer]


class Totals(NamedTuple):
    """Of one bundle's outcomes. Several may have had the same version number."""

    model: str
    version: int
    sha256: str
    is_regression: bool
    outcomes: int
    correct: int
    absolute_error: float
    squared_error: float


class KnownOutcome(NamedTuple):
    model: str
    version: int
    model_sha256: str
    input_sha256: str
    outcome: Answer


def ledger_path(log: Path) -> Path:
    """Its name doesn't start or end as the log's does, so a pattern for rotated logs misses it."""
    return log.with_name(f"feedback-{log.name}.sqlite")


def is_ledger_file(path: Path) -> bool:
    return bool(_OWN_FILES.fullmatch(path.name))


def entry_of(decision: Mapping[str, Any], answerer: Answerer) -> Entry:
    answer = decision[ANSWER_FIELDS[answerer.task]]
    return decision["request_id"], decision["index"] or 0, decision["input_sha256"], [answer]


def read_outcomes(path: Path) -> list[KnownOutcome]:
    """In the order of their decisions. It changes nothing, so the folder may be read-only."""

    def read(options: str) -> list[KnownOutcome]:
        uri = f"{path.absolute().as_uri()}?{options}"
        with closing(sqlite3.connect(uri, _BUSY_SECONDS, uri=True)) as database:
            rows = database.execute(_OUTCOMES)
            return [KnownOutcome._make((*row[:-1], json.loads(row[-1]))) for row in rows]

    try:
        return read("mode=rw")  # unlike "ro", this removes its journal afterwards
    except sqlite3.OperationalError:
        if Path(f"{path}-wal").exists():
            raise
        return read("immutable=1")  # no server has it open, and this needs no journal


class Ledger:
    """One connection, opened on first use. Thread-safe, and any number may share the file.

    If the file is deleted or moved, it starts a new one. Every method may raise sqlite3.Error or
    OSError.
    """

    def __init__(self, path: Path, durable: bool = False) -> None:
        """If it is `durable`, a change is on the disk when its method returns."""
        self.path, self._durable = path, durable
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._lock = threading.Lock()

    def add(
        self, entries: Mapping[Answerer, Sequence[Entry]], window: int, may_grow: bool = True
    ) -> None:
        """Forgets the decisions that have no outcome and aren't among the last `window`.

        Unless it `may_grow`, it also forgets as many as it adds, whose pages are then used again.
        """
        added = sum(map(len, entries.values()))
        with self._transaction() as database:
            for answerer, own in entries.items():
                database.execute(_ADD, (_id_of(database, answerer), json.dumps(own)))
            newest, done = database.execute(
                "SELECT (SELECT max(id) FROM decisions), up_to FROM forgotten"
            ).fetchone()
            up_to = min(newest - window, done + added + _CATCH_UP)
            if not may_grow:
                up_to = max(up_to, min(done + added, newest - added))
            if up_to > done:
                database.execute(
                    "DELETE FROM decisions WHERE id > ? AND id <= ? AND outcome IS NULL",
                    (done, up_to),
                )
                database.execute("UPDATE forgotten SET up_to = ?", (up_to,))

    def record(
        self, model: str, request_id: str, index: int | None, field: str, outcome: Answer
    ) -> FeedbackReceipt:
        """Sets a decision's outcome. `field` is the one that it came in."""
        with self._transaction() as database:
            found = find_decision(database, model, request_id, index)
            outcome = found.answerer.checked(field, outcome)
            correct, error = found.answerer.judge(found.answer, outcome)
            if outcome != found.outcome:
                _set_outcome(database, found, outcome, correct, error)
        return FeedbackReceipt(
            model=model,
            version=found.answerer.version,
            correct=correct,
            error=error,
            replaced=found.outcome not in (None, outcome),
        )

    def totals(self) -> list[Totals]:
        with self._lock:
            return [Totals(*row) for row in self._connect().execute(_TOTALS)]

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connect() as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    def _connect(self) -> sqlite3.Connection:
        if self._connection and _inode(self.path) != self._inode:
            self._connection.close()
            self._connection = None
            if not self.path.exists():  # the old file's journal must not be taken for the new one's
                for suffix in ("shm", "wal"):
                    Path(f"{self.path}-{suffix}").unlink(missing_ok=True)
        deadline = time.monotonic() + _BUSY_SECONDS
        while self._connection is None:
            with suppress(FileExistsError):  # like the log, it is only for its owner
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            database = sqlite3.connect(
                self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                if not database.execute("PRAGMA table_info(forgotten)").fetchall():
                    database.executescript(_SCHEMA)
                database.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
            except sqlite3.Error as error:
                database.close()
                # SQLite doesn't wait if another worker is changing the journal's mode.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            else:
                self._connection, self._inode = database, _inode(self.path)
        return self._connection


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return -1


def _id_of(database: sqlite3.Connection, answerer: Answerer) -> int:
    query = "SELECT id FROM versions WHERE (model, version, sha256) = (?, ?, ?)"
    if found := database.execute(query, answerer[:3]).fetchone():
        return int(found[0])
    insert = "INSERT INTO versions (model, version, sha256, answerer) VALUES (?, ?, ?, ?)"
    return database.execute(insert, (*answerer[:3], json.dumps(answerer._asdict()))).lastrowid or 0


def _set_outcome(
    database: sqlite3.Connection,
    found: Found,
    outcome: Answer,
    correct: bool | None,
    error: float | None,
) -> None:
    database.execute(
        "UPDATE decisions SET outcome = ?, outcome_time = ?, correct = ?, error = ? WHERE id = ?",
        (json.dumps(outcome), datetime.now(UTC).isoformat(), correct, error, found.id),
    )
    new, old = error or 0.0, found.error or 0.0
    counts = found.outcome is None, bool(correct) - bool(found.correct)
    errors = abs(new) - abs(old), new**2 - old**2
    database.execute(_ADD_TO_TOTALS, (*counts, *errors, found.version_id))
    # Subtracting an error that outweighed all the others, as a typing mistake can, loses them.
    database.execute(_SUM_ERRORS_AGAIN, (found.version_id, old**2))
