"""When freed memory goes back to the system."""

import ctypes
import gc
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's options
_REUSED_BYTES = 8 * 2**20


def reuse_freed_memory() -> None:
    """Otherwise glibc returns a batch's arrays at once, and the next has to fault them in."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        set_option(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


def release_freed_memory() -> None:
    gc.collect()  # a failed request's traceback can hold a model in a cycle
    # glibc keeps what is freed, in a separate pool for each thread that allocated it.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
