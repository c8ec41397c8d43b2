"""Letting a command remove its partial files when it is told to stop."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SIGNALS = (signal.SIGTERM,) if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP interrupt the block as Ctrl-C does, and then end the process."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        # A supervisor may send the signal twice, which must not interrupt the cleaning up.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    for number in _SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        if received:
            _end_by(received[0])


def _end_by(number: int) -> None:
    """So that the parent sees the signal as the cause, as it would with no handler."""
    with suppress(OSError):
        sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    sys.exit(128 + number)  # a container's first process is not ended by its own signal
