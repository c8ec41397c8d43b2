"""Choosing between CUDA and the CPU, and saying why."""

import ctypes
import logging
import sys
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

from conceptserve.errors import DeviceError, InvalidInputError, listed, quoted

Device = Literal["cpu", "cuda"]
DeviceChoice = Literal["auto", "cuda", "cpu"]
T = TypeVar("T")

log = logging.getLogger(__name__)


def on_device(choice: DeviceChoice, load: Callable[[Device], T]) -> T:
    """Calls `load` with the chosen device. Only "auto" falls back to the CPU."""
    if choice not in get_args(DeviceChoice):
        expected = listed(get_args(DeviceChoice))
        raise InvalidInputError(f"device: got {quoted(choice)}; expected one of {expected}")
    if choice != "cpu":
        try:
            require_cuda_driver()
            loaded = load("cuda")
        except DeviceError as error:
            if choice == "cuda":
                raise DeviceError(f"can't use CUDA: {error}") from error
            log.info("device: cpu, since %s", error)
        else:
            log.info("device: cuda")
            return loaded
    return load("cpu")


def require_cuda_driver() -> None:
    """Asks the driver for a GPU, which costs far less than loading the CUDA provider to see."""
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        raise DeviceError(f"no NVIDIA driver was found ({library} doesn't load)") from None
    if status := driver.cuInit(0):  # fails if there is no device, too
        reason = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(reason))
        raise DeviceError(
            f"the NVIDIA driver reports error {status}: {(reason.value or b'unknown').decode()}"
        )
