"""Entering decisions in the ledger, on a thread that the decision log never waits for."""

import logging
import os
import shutil
import sqlite3
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from conceptserve.decisions.ledger import Entry, Ledger, entry_of, ledger_path
from conceptserve.decisions.outcomes import Answerer

_DEFAULT_WINDOW = 20_000_000
_MAX_PENDING = 200_000
_FLUSH_SECONDS = 0.1
_CLOSE_SECONDS = 10
_MOUNTS = Path("/proc/self/mountinfo")
# Two machines that share a ledger corrupt it, and a mounted bucket uploads it all at each change.
_REMOTE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gpfs", "beegfs", "afs", "fuse"}
    | {f"fuse.{name}" for name in ("gcsfuse", "s3fs", "rclone", "sshfs", "glusterfs", "juicefs")}
)

log = logging.getLogger(__name__)


def why_no_index(decision_log: Path | None, window: int | None) -> str:
    """What keeps a server with these settings from taking feedback, and the fix; or nothing."""
    if not (path := decision_log):
        return "has no decision log; start it with --decision-log FILE"
    if window == 0:
        return "has --feedback-window 0; start it with a larger one"
    # /dev/stdout and the like count as files if the stream is redirected to one.
    if not path.is_file() or path.match("/dev/*") or path.match("fd/[0-9]*"):
        return "has a decision log that isn't a file; start it with --decision-log FILE"
    if window is None and _is_remote(path.parent):
        return (
            "has its decision log in a network folder; use a local disk, or set "
            "--feedback-window if no other machine writes that log"
        )
    return ""


class Index:
    """Thread-safe. `count` is told how many decisions were left "unindexed"."""

    def __init__(
        self, decision_log: Path, window: int | None, count: Callable[[str, int], None]
    ) -> None:
        """A decision with no outcome is forgotten after `window` later ones."""
        self.path = ledger_path(decision_log)
        self._ledger, self._window = Ledger(self.path), window or _DEFAULT_WINDOW
        self._count = count
        self._entries: defaultdict[Answerer, list[Entry]] = defaultdict(list)
        self._pending = 0
        self._failing = self._was_crowded = False
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        count("unindexed", 0)
        self._thread = threading.Thread(target=self._work, name="index", daemon=True)
        self._thread.start()

    def add(self, decision: Mapping[str, object], answerer: Answerer) -> None:
        with self._lock:
            if self._pending >= _MAX_PENDING:
                self._note_failure(1, "it is too slow")
                return
            self._entries[answerer].append(entry_of(decision, answerer))
            self._pending += 1

    def flush(self) -> None:
        """Returns once all that was added is in the ledger, or counted as unindexed."""
        with self._flushing:
            with self._lock:
                entries, self._entries = self._entries, defaultdict(list)
                pending, self._pending = self._pending, 0
            if not pending:
                return
            try:
                self._ledger.add(entries, self._window, may_grow=self._has_room())
            except (sqlite3.Error, OSError) as error:
                self._note_failure(pending, error)
            else:
                self._failing = False

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_SECONDS)

    def _work(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush()
        self.flush()
        self._ledger.close()

    def _has_room(self) -> bool:
        """The ledger leaves as much free as it takes, since rotating the log doesn't shrink it."""
        try:
            disk = shutil.disk_usage(self.path.parent)
            is_crowded = bool(disk.total) and disk.free < self.path.stat().st_size
        except OSError:
            return True
        if is_crowded and not self._was_crowded:
            self._was_crowded = True
            message = "the disk is filling, so %s forgets its oldest decisions early"
            log.warning(message, self.path)
        return not is_crowded

    def _note_failure(self, decisions: int, reason: object) -> None:
        self._count("unindexed", decisions)
        if not self._failing:
            self._failing = True
            log.error(
                "new decisions can't take feedback; can't write to %s: %s. To do without "
                "feedback, set --feedback-window 0",
                *(self.path, reason),
            )


def _is_remote(folder: Path) -> bool:
    """Only Linux says."""
    if sys.platform == "linux":
        with suppress(OSError):
            device = folder.stat().st_dev
            for line in _MOUNTS.read_text(errors="replace").splitlines():
                if line.split()[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                    return line.partition(" - ")[2].partition(" ")[0] in _REMOTE_SYSTEMS
    return False
