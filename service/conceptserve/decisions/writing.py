"""Appending to the decision log on a background thread, so that a slow disk delays no call."""

import io
import json
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_MAX_PENDING_BYTES = 64 * 2**20
_FLUSH_SECONDS = 0.1
_CLOSE_SECONDS = 10

log = logging.getLogger(__name__)


class DecisionLog:
    """Thread-safe. Records are numbered, so a lost one leaves a gap.

    The file is reopened for each write, so it can be rotated by renaming it.
    """

    def __init__(self, path: Path, count: Callable[[str, int], None]) -> None:
        """`count` is told how many records were "written" or "lost"."""
        self._path, self._count = path, count
        self._open().close()  # so that a bad path fails at startup
        self._writer, self._sequence = os.urandom(8).hex(), 0
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._failing = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        count("written", 0)
        count("lost", 0)
        self._thread = threading.Thread(target=self._work, name="decisions", daemon=True)
        self._thread.start()

    def add(self, decision: Mapping[str, object]) -> None:
        with self._lock:
            self._sequence += 1
            if self._pending_bytes > _MAX_PENDING_BYTES:
                self._count("lost", 1)
                self._note_failure("the disk is too slow")
                return
            place = {"writer": self._writer, "sequence": self._sequence}
            record = {"format_version": 1, **place, **decision}
            self._pending.append(json.dumps(record, separators=(",", ":")).encode() + b"\n")
            self._pending_bytes += len(self._pending[-1])

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS)

    def _open(self) -> io.FileIO:
        # Only the owner may read it, since an explanation reveals much about its input.
        return io.FileIO(self._path, "a+", opener=lambda path, flags: os.open(path, flags, 0o600))

    def _work(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            lines, self._pending, self._pending_bytes = self._pending, [], 0
        if not lines:
            return
        try:
            with self._open() as file:
                _append(file, b"".join(lines))
        except OSError as error:
            self._count("lost", len(lines))
            self._note_failure(error.strerror)
        else:
            self._count("written", len(lines))
            if self._failing:
                self._failing = False
                log.warning("the decision log %s is being written again", self._path)

    def _note_failure(self, reason: str | None) -> None:
        if not self._failing:
            self._failing = True
            log.error("decisions are being lost; can't write to %s: %s", self._path, reason)


def _append(file: io.FileIO, data: bytes) -> None:
    """Writes all of `data`. If that fails, it removes the partial write where it can."""
    if sys.platform != "win32":
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)  # excludes other workers until the file is closed
    status = os.fstat(file.fileno())
    regular = stat.S_ISREG(status.st_mode)
    if regular and status.st_size:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":  # a crash cut the last line short
            data = b"\n" + data
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
        if regular:
            os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(status.st_size)
        raise
