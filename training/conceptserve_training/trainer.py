"""The training loop, for every family."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from conceptserve.errors import ConceptServeError
from conceptserve_training import devices, progress
from conceptserve_training.calibration import fit_temperature
from conceptserve_training.checkpoint import load_state
from conceptserve_training.curves import Epoch
from conceptserve_training.data.feed import Feed
from conceptserve_training.descent import Descent
from conceptserve_training.family import Family, Stage
from conceptserve_training.journal import Entry, Journal, Position
from conceptserve_training.scoring import accuracy_and_loss

_UNREAD_STEPS = 20  # reading a loss makes the CPU wait for the GPU


def fit(model: Family, feed: Feed, journal: Journal | None = None) -> list[Epoch]:
    """Runs the model's stages, then calibrates it. Never reads the test split."""
    return _Run(model, feed, journal).finish()


class _Run:
    """All that decides the rest of training is in `_entry`, so any step can be the last."""

    def __init__(self, model: Family, feed: Feed, journal: Journal | None) -> None:
        self._model, self._feed, self._ranks = model, feed, feed.ranks
        self._stages, self._journal = model.stages(), journal if feed.ranks.leads else None
        self._at = Position()
        self._descent: Descent | None = None
        self._order = torch.empty(0)  # of the examples in this epoch
        self._best: dict[str, Tensor] = {}
        self._moments: dict[str, Tensor] = {}  # for the optimizer, when resuming
        self._unread: list[dict[str, Tensor]] = []
        if entry := self._ranks.from_leader(lambda: journal.read() if journal else None):
            self._restore(entry)

    def finish(self) -> list[Epoch]:
        model, feed = self._model.eval(), self._feed
        for stage in self._stages[self._at.stage :]:
            steps = stage.epochs * feed.steps(stage.batch_size)
            if stage.hook or steps:
                with progress.bar(stage.name, steps or None) as bar:
                    note = None if self._at.step else self._run_hook(stage)
                    if steps:
                        self._descend(stage, bar)
                    accuracy, _ = self._validate(stage)
                    bar.last_note = f"validation accuracy {accuracy:.1%}"
                    bar.last_note += f"; {note}" if note else ""
            self._at = Position(stage=self._at.stage + 1, curves=self._at.curves)
            self._save(now=self._at.stage == len(self._stages))
        model.requires_grad_(False)
        model.temperature.fill_(fit_temperature(feed.collect("val", model), feed.labels("val")))
        return self._at.curves

    def _run_hook(self, stage: Stage) -> str | None:
        if stage.hook is None:
            return None
        note = stage.hook(self._feed)
        for buffer in self._model.buffers():  # as it would be read back, and so round alike
            buffer.data = buffer.contiguous()
        self._agree_on(self._model.state_dict())
        return note

    def _descend(self, stage: Stage, bar: progress.Bar) -> None:
        model, at, each = self._model, self._at, self._feed.steps(stage.batch_size)
        self._descent = descent = Descent(model, self._feed, stage, self._moments)
        bar.advance(at.step)
        is_mixed = devices.has_bfloat16(model.device) and getattr(
            model.recipe, "mixed_precision", False
        )
        with devices.mixed_precision(model, model.device) if is_mixed else nullcontext():
            for epoch in range(at.step // each + 1, stage.epochs + 1):
                if at.step % each == 0:
                    self._order = torch.randperm(len(self._feed.labels("train")))
                model.train()
                # Batches of even size: a small last one would take a full step on little evidence.
                for indices in self._order.tensor_split(each)[at.step % each :]:
                    self._unread.append(descent.step(at.step, indices))
                    at.step += 1
                    bar.advance()
                    if len(self._unread) == _UNREAD_STEPS:
                        self._read_losses()
                    if at.step % each:
                        self._save()
                model.eval()
                self._end_epoch(stage, epoch, each, bar)
                self._save()
        if self._best:
            model.load_state_dict(self._best)
        model.requires_grad_(False)
        self._descent, self._best, self._moments = None, {}, {}

    def _end_epoch(self, stage: Stage, epoch: int, steps: int, bar: progress.Bar) -> None:
        at = self._at
        self._read_losses()
        self._agree_on(dict(self._model.named_buffers()))  # each rank has its own batch statistics
        accuracy, loss = self._validate(stage)
        if not math.isfinite(loss):
            raise self._divergence("validation", loss)
        at.curves.append(
            Epoch(
                stage=stage.name,
                epoch=epoch,
                train_loss=at.loss / steps,
                val_loss=loss,
                val_accuracy=accuracy,
            )
        )
        at.loss = 0
        bar.note(f"epoch {epoch}/{stage.epochs}, validation {accuracy:.1%}, loss {loss:.3f}")
        if stage.keep_best and (at.best is None or (accuracy, -loss) > at.best):
            at.best = (accuracy, -loss)
            self._best = {name: value.clone() for name, value in self._model.state_dict().items()}

    def _read_losses(self) -> None:
        for losses in self._unread:
            for name, loss in losses.items():
                if not math.isfinite(value := float(loss)):
                    raise self._divergence(name, value)
                self._at.loss += value
        self._unread.clear()

    def _divergence(self, name: str, value: float) -> ConceptServeError:
        if self._journal:  # it would only lead here again
            self._journal.discard()
        stage = self._stages[self._at.stage]
        rate = getattr(self._model.recipe, "learning_rate", None)
        such_as = f", as with --set learning_rate={rate / 10:g}" if rate else ""
        return ConceptServeError(
            f"the {name} loss became {value} by step {self._at.step} of {stage.name!r}; lower the "
            f"learning rate{such_as}, and any backbone_rate or loss weight that you have raised"
        )

    def _validate(self, stage: Stage) -> tuple[float, float]:
        feed = self._feed
        if stage.validate:
            figures = stage.validate(feed)
        else:
            figures = accuracy_and_loss(feed.collect("val", self._model), feed.labels("val"))
        return self._ranks.from_leader(lambda: figures)

    def _agree_on(self, tensors: dict[str, Tensor]) -> None:
        """Machines may round differently, and must go on from the same weights."""
        if self._ranks.count > 1:
            leaders = self._ranks.from_leader(lambda: {k: t.cpu() for k, t in tensors.items()})
            load_state(self._model, leaders, strict=False)

    def _save(self, now: bool = False) -> None:
        if self._journal:
            self._journal.keep(self._entry, now)

    def _entry(self) -> Entry:
        self._read_losses()
        tensors = {
            "model": self._model.state_dict(),
            "family": self._model.training_state(),
            "best": self._best,
            "moments": self._descent.moments() if self._descent else {},
            "epoch": {"order": self._order},
            "random": devices.random_state(self._model.device),
        }
        return Entry(self._at, tensors)

    def _restore(self, entry: Entry) -> None:
        model, (self._at, tensors) = self._model, entry
        load_state(model, tensors["model"])
        if own := tensors["family"]:
            model.restore_training_state({name: t.to(model.device) for name, t in own.items()})
        self._best, self._moments = tensors["best"], tensors["moments"]
        self._order = tensors["epoch"]["order"]
        devices.restore_random_state(tensors["random"], model.device)
