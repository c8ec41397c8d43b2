"""The server's log, as JSON lines or plain text. A background thread writes it."""

import json
import logging
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from conceptserve.server.settings import Settings

Entry = tuple[float, str, Mapping[str, Any]]  # the time, the message, and more fields

_MAX_QUEUED_LINES = 10_000
_ATOMIC_WRITE_BYTES = 4096  # up to this size, workers' writes to a pipe don't interleave
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_to_json = json.JSONEncoder(default=str, check_circular=False).encode


@contextmanager
def logging_to_stderr(settings: Settings, lost: Callable[[], None]) -> Iterator[None]:
    form, root = settings.log_format, logging.getLogger()
    plain = form == "text" or (form == "auto" and sys.stderr.isatty())
    root.addHandler(handler := _BackgroundHandler(_text_line if plain else _json_line, lost))
    # Only for our own logger, since at debug level other libraries log parts of the input.
    logging.getLogger("conceptserve").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.finish()


def log_together(logger: logging.Logger, entries: Sequence[Entry]) -> None:
    """Logs entries at info level. With our own handler, it skips the cost of a LogRecord each."""
    match logging.getLogger().handlers:
        case [_BackgroundHandler() as handler]:
            handler.add("info", entries)
        case _:
            for _, message, fields in entries:
                logger.info("%s", message, extra=fields)


def _json_line(level: str, entry: Entry) -> str:
    created, message, fields = entry
    time = f"{_utc_second(int(created))}.{int(created % 1 * 1000):03}+00:00"
    return _to_json({"time": time, "level": level, "message": message, **fields})


@lru_cache(2)
def _utc_second(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%S}"


def _text_line(level: str, entry: Entry) -> str:
    created, message, fields = entry
    time = datetime.fromtimestamp(created).isoformat(" ", "milliseconds")
    line = f"{time} {level.upper()} {message}"
    if "seconds" in fields:
        line += f" in {1000 * fields['seconds']:.1f} ms"
    if "request_id" in fields:
        line += f" [{fields['request_id']}]"
    if "trace_id" in fields:
        line += f" trace {fields['trace_id']}"
    return f"{line}\n{fields['traceback']}" if "traceback" in fields else line


class _BackgroundHandler(logging.Handler):
    """If the reader of stderr stalls, lines are dropped and counted, and serving continues."""

    def __init__(self, line: Callable[[str, Entry], str], lost: Callable[[], None]) -> None:
        super().__init__()
        self._line, self._lost = line, lost
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(*record.exc_info)).rstrip()
        self.add(record.levelname.lower(), [(record.created, record.getMessage(), fields)])

    def add(self, level: str, entries: Sequence[Entry]) -> None:
        room = max(_MAX_QUEUED_LINES - self._lines.qsize(), 0)
        for entry in entries[:room]:
            self._lines.put(self._line(level, entry) + "\n")
        for _ in entries[room:]:
            self._lost()

    def finish(self) -> None:
        self._finishing.set()
        self._lines.put("")
        self._thread.join(2)

    def _write(self) -> None:
        # Open the descriptor again: a stalled write would hold sys.stderr's lock when Python exits.
        with open(sys.stderr.fileno(), "w", errors="backslashreplace", closefd=False) as stream:
            while not (self._finishing.is_set() and self._lines.empty()):
                lines, size = [self._lines.get()], 0
                lines += [self._lines.get() for _ in range(self._lines.qsize())]
                with suppress(OSError):
                    for line in lines:
                        if (size := size + len(line)) > _ATOMIC_WRITE_BYTES:
                            stream.flush()
                            size = len(line)
                        stream.write(line)
                    stream.flush()
                self._finishing.wait(0.02)  # so that, under load, each wake-up writes many lines
