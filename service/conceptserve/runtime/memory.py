"""Handing a replaced model's memory back to the system."""

import ctypes
import gc
import sys


def release_freed_memory() -> None:
    gc.collect()  # a failed request's traceback can hold a model in a cycle
    # glibc keeps what is freed, in a separate pool for each thread that allocated it.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
