"""How many cores this process may really use, and what they can do."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np


def usable_cores() -> int:
    """The affinity mask, cut down to a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, cpu_quotas(Path("/")))])


@cache
def has_vnni() -> bool:
    """Whether an x86 processor has its int8 instructions. NumPy knows only of AVX-512's."""
    with suppress(OSError):
        return bool(re.search(r"\bavx(512)?_vnni\b", Path("/proc/cpuinfo").read_text()))
    found: list[str] = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return "AVX512_ICL" in found


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores: the limit of this process's control group and of each above it, in v1 or v2."""
    for group in _groups(root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            if (group / "cpu.max").exists():
                quota, period = (group / "cpu.max").read_text().split()
            else:
                quota, period = (
                    (group / f"cpu.cfs_{n}_us").read_text() for n in ("quota", "period")
                )
            if int(quota) > 0:
                yield int(quota) / int(period)


def _groups(root: Path) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see its own group mounted at the top, under the host's name for it.
            own, top = Path(path.lstrip("/")), root / "sys/fs/cgroup" / (controllers and "cpu")
            yield from (top / part for part in (own, *own.parents))
