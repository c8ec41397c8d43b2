"""The gradient steps of one stage, in one process or several."""

import math
import zlib
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conceptserve.errors import ConceptServeError
from conceptserve_training.distributed import SINGLE_PROCESS, Share
from conceptserve_training.family import Family, Stage
from conceptserve_training.inputs.feed import Batch, Feed

_WARM_UP = 0.05  # the share of a stage over which the learning rate rises


class StageOptimizer:
    """AdamW on the stage's parameters. Several ranks take the same steps as a single one would."""

    def __init__(self, model: Family, feed: Feed, stage: Stage, moments: dict[str, Tensor]) -> None:
        self._feed, self._stage, self._seed = feed, stage, model.recipe.seed
        self._steps = stage.epochs * feed.steps(stage.batch_size)
        model.requires_grad_(False)
        self._parameters, groups = dict(model.named_parameters()), []
        for prefix, rate in stage.learning_rates.items():
            own = [p for k, p in self._parameters.items() if f"{k}.".startswith(f"{prefix}.")]
            if not own:
                raise ConceptServeError(
                    f"stage {stage.name!r} trains {prefix!r}, which has no parameters"
                )
            groups.append({"params": [p.requires_grad_() for p in own], "peak": rate})
        self._optimizer = torch.optim.AdamW(groups, weight_decay=stage.weight_decay, fused=True)
        for key, moment in moments.items():
            name, _, kind = key.rpartition("/")
            parameter = self._parameters[name]
            # The fused step needs each moment to have the same memory layout as its parameter.
            like = parameter.new_empty(()) if kind == "step" else torch.empty_like(parameter)
            self._optimizer.state[parameter][kind] = like.copy_(moment)

        self._objective: nn.Module = _Objective(model, stage)
        if feed.ranks.count > 1:  # wrapped for each stage, as it ignores parameters unfrozen later
            self._objective = DistributedDataParallel(self._objective, find_unused_parameters=True)

    def step(self, number: int, indices: Tensor) -> dict[str, Tensor]:
        """Takes one step, and returns the weighted losses on this rank's share of the batch."""
        ranks = self._feed.ranks
        share = ranks.share(self._stage.draw() if self._stage.draw else indices)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * _rate(number, self._steps)
        self._optimizer.zero_grad()
        losses = self._backward(share, number)
        if self._stage.tunes_encoder:  # one large step can undo a transformer's pretraining
            nn.utils.clip_grad_norm_(self._parameters.values(), 1)
        self._optimizer.step()
        if ranks.count > 1:  # ranks with larger shares may have drawn more random numbers
            torch.set_rng_state(ranks.broadcast(torch.get_rng_state))
        return dict(zip(self._stage.loss_weights, losses, strict=True))

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": moment
            for name, parameter in self._parameters.items()
            for kind, moment in self._optimizer.state.get(parameter, {}).items()
        }

    def _backward(self, share: Share, step: int) -> Tensor:
        """Long texts are taken in pieces, whose gradients add up. A drawn batch stays whole."""
        whole, objective, losses = share.indices, self._objective, []
        pieces = [whole] if self._stage.draw else self._feed.pieces("train", whole)
        parallel = objective if isinstance(objective, DistributedDataParallel) else None
        for piece in pieces:
            # The ranks exchange gradients only once, as they may have different numbers of pieces.
            with parallel.no_sync() if parallel and piece is not pieces[-1] else nullcontext():
                own = share if len(pieces) == 1 else SINGLE_PROCESS.share(piece)
                loss = objective(self._batch(own, step)) * (len(piece) / len(whole))
                (share.weight * loss.sum()).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(0)

    def _batch(self, share: Share, step: int) -> Batch:
        if (ranks := self._feed.ranks).count == 1:
            return self._feed.batch(share.indices)
        with torch.random.fork_rng(devices=[]):  # so that the ranks augment differently
            seed = zlib.crc32(f"{self._seed} {self._stage.name} {step} {ranks.rank}".encode())
            torch.default_generator.manual_seed(seed)
            return self._feed.batch(share.indices, share)


class _Objective(nn.Module):
    """The loss as a module, since DistributedDataParallel must see any double backward in it."""

    def __init__(self, model: Family, stage: Stage) -> None:
        super().__init__()
        self.model, self._weights = model, stage.loss_weights

    def forward(self, batch: Batch) -> Tensor:
        losses = self.model.losses(batch)
        return torch.stack([weight * losses[name] for name, weight in self._weights.items()])


def _rate(step: int, steps: int) -> float:
    """The learning rate's factor: a short linear warm-up, then a cosine decay to zero."""
    return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)
