"""The processes that torchrun starts. Each holds all of the data and does a share of the work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from conceptserve_training import progress

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # the others wait while the first exports


@dataclass(frozen=True)
class Ranks:
    """Every rank must call each method in the same order. Alone, none of them does any work."""

    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gathered(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """What `make` gives on the first rank, where alone it is called."""
        box: list[Any] = [make() if self.leads else None]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0)
        value: T = box[0]
        return value

    def each(self, function: Callable[[T], Tensor], items: Sequence[T]) -> Iterator[Tensor]:
        """As `map`, with the ranks taking turns. Shared results come on the CPU."""
        if self.count == 1:
            yield from map(function, items)
            return
        for start in range(self.rank, len(items) + self.rank, self.count):
            own = [function(item).cpu() for item in items[start : start + 1]]
            yield from (result for results in self.gathered(own) for result in results)

    def share(self, indices: Tensor) -> "Share":
        if len(indices) < self.count:  # too few to go round, so each takes them all
            return Share(ALONE, indices, 0, len(indices))
        *earlier, own = indices.tensor_split(self.count)[: self.rank + 1]
        return Share(self, own, sum(map(len, earlier)), len(indices))


ALONE = Ranks()


@dataclass(frozen=True)
class Share:
    """One rank's part of a batch."""

    ranks: Ranks
    indices: Tensor
    start: int  # its place in the batch
    total: int

    @property
    def weight(self) -> float:
        """With it, the mean of the ranks' losses is the whole batch's."""
        return self.ranks.count * len(self.indices) / self.total

    def own(self, rows: Tensor) -> Tensor:
        """Its part of something that has a row for each example of the whole batch."""
        return rows[self.start : self.start + len(self.indices)]

    def whole(self, rows: Tensor) -> Tensor:
        """All ranks' rows in the batch's order, for a loss that compares examples.

        Each rank then computes the same loss, and its gradient through its own rows alone.
        """
        if self.ranks.count == 1:
            return rows
        parts = [part.to(rows) for part in self.ranks.gathered(rows.detach().cpu())]
        gain = self.ranks.count / self.weight  # undoes the mean over ranks, and the weight
        parts[self.ranks.rank] = rows.detach() + gain * (rows - rows.detach())
        return torch.cat(parts)


@contextmanager
def joining(device: torch.device) -> Iterator[Ranks]:
    """Joins torchrun's group, if there is one. Only its first rank prints progress."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield ALONE
        return
    is_ours = not dist.is_initialized()
    if is_ours:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_PATIENCE)
    ranks = Ranks(dist.get_rank(), dist.get_world_size())
    try:
        with progress.hushed(not ranks.leads):
            yield ranks
    finally:
        if is_ours:
            dist.destroy_process_group()
