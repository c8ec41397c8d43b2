"""The training loop, which is the same for every family."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conceptserve.errors import ConceptServeError
from conceptserve_training import progress
from conceptserve_training.data.dataset import Split
from conceptserve_training.evaluation.curves import Epoch
from conceptserve_training.family import Family, Stage
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop import devices
from conceptserve_training.loop.checkpoint import load_state
from conceptserve_training.loop.optimizer import StageOptimizer
from conceptserve_training.loop.resuming import Position, ResumeFile, Snapshot
from conceptserve_training.targets.target import HeldOut

_MIN_VAL_EXAMPLES = 30  # with fewer, even a good model may fail to beat guessing clearly
_STEPS_PER_LOSS_CHECK = 20  # not every step, since reading a loss makes the CPU wait for the GPU


def fit(model: Family, feed: Feed, resume_file: ResumeFile | None = None) -> list[Epoch]:
    """Runs the model's stages, then calibrates it. Never reads the test split."""
    return _Run(model, feed, resume_file).finish()


class ChanceError(ConceptServeError):
    """The model does no better than guessing."""


def held_out(model: Family, feed: Feed) -> HeldOut:
    """The logits before calibration: cross-validated ones, or else the validation split's."""
    names: list[Split] = ["train", "val"]
    if (logits := model.out_of_fold()) is None:
        logits, names = feed.collect("val", model), ["val"]
    splits = [feed.dataset.splits[name] for name in names]
    weights = [split.weights for split in splits if split.weights is not None]
    labels = np.concatenate([split.labels for split in splits])
    return HeldOut(logits.cpu().numpy(), labels, np.concatenate(weights) if weights else None)


def require_learning(model: Family, feed: Feed, checkpoint: Path) -> None:
    logits, labels, weights = held_out(model, feed)
    calibrated = HeldOut(logits / float(model.temperature), labels, weights)
    message = model.target.chance_warning(calibrated, feed.dataset.splits["train"].labels)
    if not message:
        return
    if len(labels) >= _MIN_VAL_EXAMPLES:
        raise ChanceError(f"{message} To export it anyway, run: conceptserve export {checkpoint}")
    score, _ = model.target.validate(torch.from_numpy(logits), torch.from_numpy(labels))
    progress.warn(
        f"There are too few validation examples ({len(labels)}) to tell whether the model, with "
        f"{model.target.score_in_words(score)}, beats guessing. Add examples until there are "
        f"{_MIN_VAL_EXAMPLES}, or score it on other data with `conceptserve evaluate`."
    )


class _Run:
    """`_snapshot` holds all that the rest of training depends on, so a run can stop at any step."""

    def __init__(self, model: Family, feed: Feed, resume_file: ResumeFile | None) -> None:
        self._model, self._feed, self._ranks = model, feed, feed.ranks
        self._stages = model.stages()
        self._resume_file = resume_file if feed.ranks.is_first else None
        self._position = Position()
        self._optimizer: StageOptimizer | None = None
        self._order = torch.empty(0)  # of the examples in this epoch
        self._best: dict[str, Tensor] = {}
        self._moments: dict[str, Tensor] = {}  # for the optimizer, when resuming
        self._unread: list[dict[str, Tensor]] = []
        if snapshot := self._ranks.broadcast(lambda: resume_file.read() if resume_file else None):
            self._restore(snapshot)

    def finish(self) -> list[Epoch]:
        model, feed = self._model.eval(), self._feed
        for stage in self._stages[self._position.stage :]:
            steps = stage.epochs * feed.steps(stage.batch_size)
            if stage.hook or steps:
                with progress.bar(stage.name, steps or None) as bar:
                    with feed.uncached() if stage.tunes_encoder else nullcontext():
                        hook = None if self._position.step else stage.hook
                        note = self._run_hook(hook) if hook else None
                        if steps:
                            self._run_epochs(stage, bar)
                    bar.last_note = f"validation {self._in_words(stage, self._validate(stage)[0])}"
                    bar.last_note += f"; {note}" if note else ""
            self._position = Position(stage=self._position.stage + 1, curves=self._position.curves)
            self._save(now=self._position.stage == len(self._stages))
        model.requires_grad_(False)
        model.temperature.fill_(model.target.temperature(held_out(model, feed)))
        return self._position.curves

    def _run_hook(self, hook: Callable[[Feed], str | None]) -> str | None:
        note = hook(self._feed)
        # A resumed run loads contiguous buffers, and the memory layout affects rounding.
        for buffer in self._model.buffers():
            buffer.data = buffer.contiguous()
        self._synchronise(self._model.state_dict())
        return note

    def _run_epochs(self, stage: Stage, bar: progress.Bar) -> None:
        model, position, each = self._model, self._position, self._feed.steps(stage.batch_size)
        self._optimizer = optimizer = StageOptimizer(model, self._feed, stage, self._moments)
        bar.advance(position.step)
        with devices.mixed_precision(model):
            for epoch in range(position.step // each + 1, stage.epochs + 1):
                if position.step % each == 0:
                    self._order = self._feed.shuffled(each)
                model.train()
                # Batches are of equal size, since a small last one would make a noisy step.
                batches = self._order.tensor_split(each)[position.step % each :]
                for index, indices in enumerate(batches):
                    for ahead in () if stage.draw else batches[index : index + 2]:
                        self._feed.expect_batch(self._ranks.share(ahead).indices)
                    self._unread.append(optimizer.step(position.step, indices))
                    position.step += 1
                    bar.advance()
                    if len(self._unread) == _STEPS_PER_LOSS_CHECK:
                        self._read_losses()
                    if position.step % each:
                        self._save()
                model.eval()
                self._end_epoch(stage, epoch, each, bar)
                self._save()
        if self._best:
            model.load_state_dict(self._best)
        model.requires_grad_(False)
        self._optimizer, self._best, self._moments = None, {}, {}

    def _end_epoch(self, stage: Stage, epoch: int, steps: int, bar: progress.Bar) -> None:
        position = self._position
        self._read_losses()
        self._synchronise(dict(self._model.named_buffers()))  # batch statistics differ by rank
        score, loss = self._validate(stage)
        if not math.isfinite(loss):
            raise self._divergence("validation", loss)
        position.curves.append(
            Epoch(
                stage=stage.name,
                epoch=epoch,
                train_loss=position.loss / steps,
                val_loss=loss,
                val_accuracy=score,
            )
        )
        position.loss = 0
        bar.note(f"epoch {epoch}/{stage.epochs}, {self._in_words(stage, score)}, loss {loss:.3f}")
        # Only the loss takes the examples' weights into account.
        quality = (score if self._feed.weights("val") is None else 0, -loss)
        if stage.keep_best and (position.best is None or quality > position.best):
            position.best = quality
            self._best = {name: value.clone() for name, value in self._model.state_dict().items()}

    def _read_losses(self) -> None:
        for losses in self._unread:
            for name, loss in losses.items():
                if not math.isfinite(value := float(loss)):
                    raise self._divergence(name, value)
                self._position.loss += value
        self._unread.clear()

    def _divergence(self, name: str, value: float) -> ConceptServeError:
        if self._resume_file:  # resuming would diverge in the same way
            self._resume_file.discard()
        stage = self._stages[self._position.stage]
        rate = getattr(self._model.recipe, "learning_rate", None)
        such_as = f", as with --set learning_rate={rate / 10:g}" if rate else ""
        return ConceptServeError(
            f"the {name} loss became {value} by step {self._position.step} of {stage.name!r}; "
            f"lower the learning rate{such_as}, and any backbone_rate or loss weight you raised"
        )

    def _validate(self, stage: Stage) -> tuple[float, float]:
        feed = self._feed
        if stage.validate:
            figures = stage.validate(feed)
        else:
            logits, labels, weights = held_out(self._model, feed)
            shares = None if weights is None else torch.from_numpy(weights)
            figures = self._model.validation(
                torch.from_numpy(logits), torch.from_numpy(labels), shares
            )
        return self._ranks.broadcast(lambda: figures)

    def _in_words(self, stage: Stage, score: float) -> str:
        """A stage that leaves the labels out is judged by its own accuracy."""
        if stage.validate and "classification" not in stage.loss_weights:
            return f"accuracy {score:.1%}"
        return self._model.target.score_in_words(score)

    def _synchronise(self, tensors: dict[str, Tensor]) -> None:
        """Gives every rank the first one's values, since machines may round differently."""
        if self._ranks.count > 1:
            first = self._ranks.broadcast(lambda: {k: t.cpu() for k, t in tensors.items()})
            load_state(self._model, first, strict=False)

    def _save(self, now: bool = False) -> None:
        if self._resume_file:
            self._resume_file.save(self._snapshot, now)

    def _snapshot(self) -> Snapshot:
        self._read_losses()
        tensors = {
            "model": self._model.state_dict(),
            "family": self._model.training_state(),
            "best": self._best,
            "moments": self._optimizer.moments() if self._optimizer else {},
            "epoch": {"order": self._order},
            "random": devices.random_state(self._model.device),
        }
        return Snapshot(self._position, tensors)

    def _restore(self, snapshot: Snapshot) -> None:
        model, (self._position, tensors) = self._model, snapshot
        load_state(model, tensors["model"])
        if own := tensors["family"]:
            model.restore_training_state({name: t.to(model.device) for name, t in own.items()})
        self._best, self._moments = tensors["best"], tensors["moments"]
        self._order = tensors["epoch"]["order"]
        devices.restore_random_state(tensors["random"], model.device)
