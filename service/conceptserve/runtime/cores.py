"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The affinity mask, cut down to a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, cpu_quotas(Path("/")))])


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
