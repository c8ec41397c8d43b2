"""When a traced call was in each stage of its work."""

import threading
from dataclasses import dataclass, replace
from typing import Literal

StageName = Literal["decode", "queue", "run", "explain", "encode"]


@dataclass(slots=True)
class Stage:
    """From when the call's first job entered a stage until its last job left. Monotonic times."""

    start: float
    end: float
    seconds: float = 0  # for which at least one job was in it
    jobs: int = 0
    inside: int = 0  # the jobs that are in it now
    batch_size: int = 0  # the most inputs in a run, with those of other calls

    def advance(self, now: float) -> None:
        if self.inside:
            self.seconds += max(now - self.end, 0)
        self.end = max(self.end, now)


class Stages:
    """One record for each stage, however many jobs the call has. Thread-safe."""

    def __init__(self) -> None:
        self._stages: dict[StageName, Stage] = {}
        self._current: dict[int, Stage] = {}  # by job
        self._lock = threading.Lock()

    def enter(self, job: int, name: StageName | None, now: float, batch_size: int = 0) -> None:
        """Moves a job out of its stage, and into the next unless `name` is None."""
        with self._lock:
            if left := self._current.pop(job, None):
                left.advance(now)
                left.inside -= 1
            if name:
                stage = self._current[job] = self._stages.setdefault(name, Stage(now, now))
                stage.advance(now)
                stage.inside += 1
                stage.jobs += 1
                stage.batch_size = max(stage.batch_size, batch_size)

    def until(self, now: float) -> dict[StageName, Stage]:
        """A copy, in which a stage that the call never left ends now."""
        with self._lock:
            stages = {name: replace(stage) for name, stage in self._stages.items()}
        for stage in stages.values():
            if stage.inside:
                stage.advance(now)
        return stages
