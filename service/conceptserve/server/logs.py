"""The server's log: JSON lines, or plain ones for a person, written without holding up a call."""

import json
import logging
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from conceptserve.server.settings import Settings

_BACKLOG = 10_000
_WHOLE_WRITE = 4096  # a pipe keeps this many bytes together, whatever other workers write
_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


@contextmanager
def logging_to_stderr(settings: Settings, lost: Callable[[], None]) -> Iterator[None]:
    handler, root = _BackgroundHandler(lost), logging.getLogger()
    form = settings.log_format
    plain = form == "text" or (form == "auto" and sys.stderr.isatty())
    handler.setFormatter(_TextFormatter() if plain else _JsonFormatter())
    root.addHandler(handler)
    # Ours alone: at debug level, other libraries log parts of the input.
    logging.getLogger("conceptserve").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.finish()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        entry |= {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        line, fields = super().formatMessage(record), vars(record)
        if "seconds" in fields:
            line += f" in {1000 * fields['seconds']:.1f} ms"
        return f"{line} [{fields['request_id']}]" if "request_id" in fields else line


class _BackgroundHandler(logging.Handler):
    """If whatever reads stderr stalls, lines are dropped and counted, and serving goes on."""

    def __init__(self, lost: Callable[[], None]) -> None:
        super().__init__()
        self._lost = lost
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(self.format(record) + "\n")
        else:
            self._lost()

    def finish(self) -> None:
        self._finishing.set()
        self._lines.put("")
        self._thread.join(2)

    def _write(self) -> None:
        # Not sys.stderr, whose lock a stalled write would still hold when Python exits.
        with open(sys.stderr.fileno(), "w", errors="backslashreplace", closefd=False) as stream:
            while not (self._finishing.is_set() and self._lines.empty()):
                lines = [self._lines.get()]
                lines += [self._lines.get() for _ in range(self._lines.qsize())]
                with suppress(OSError):
                    size = 0
                    for line in lines:
                        if (size := size + len(line)) > _WHOLE_WRITE:
                            stream.flush()
                            size = len(line)
                        stream.write(line)
                    stream.flush()
                self._finishing.wait(0.02)  # under load, one wake-up for many lines
