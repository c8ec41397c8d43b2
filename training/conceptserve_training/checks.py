"""The checks that every family must pass, whether it is built in or a user's own."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, RELEVANCES
from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import ConceptServeError
from conceptserve.predictor import Predictor
from conceptserve_training import progress
from conceptserve_training.api import export, train
from conceptserve_training.data.dataset import Dataset
from conceptserve_training.data.sources import read_source
from conceptserve_training.family import Family
from conceptserve_training.inputs import toy_data
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.inputs.registry import KINDS
from conceptserve_training.loop.checkpoint import Checkpoint, read_checkpoint
from conceptserve_training.loop.preparation import prepare
from conceptserve_training.loop.resuming import ResumeFile, Snapshot
from conceptserve_training.loop.trainer import ChanceError, fit

_MIN_ACCURACY = 0.9  # on test data, where guessing gets a third


def check_family(family: type[Family], settings: Mapping[str, object] | None = None) -> None:
    """Trains the family twice on a small, easy task for each kind of input that it takes.

    Raises a ConceptServeError that names the first of these checks to fail: ONNX matches PyTorch
    and the terms add up; an input gets the same answer alone and in any batch; the model learns;
    a seed gives the same weights, even if the run is interrupted; and it trains on a batch of one.
    """
    for kind in family.input_kinds:
        with tempfile.TemporaryDirectory() as scratch:
            _check(family, kind, dict(settings or {}), Path(scratch))


def _check(family: type[Family], kind: str, settings: dict[str, object], folder: Path) -> None:
    @contextmanager
    def check(title: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a family's own code may raise anything
            raise ConceptServeError(
                f"{family.name} on {kind} data fails the check that {title}: {error}"
            ) from error

    data = toy_data.write(kind, folder, with_concepts=family.needs_concept_labels)
    needed = KINDS[kind].toy_settings(folder).items()
    settings = {k: value for k, value in needed if k in family.recipe_type.model_fields} | settings
    if family.needs_concept_labels:
        settings = {"concepts": toy_data.CONCEPTS} | settings
    with check("it trains, ONNX matches PyTorch, and the terms add up"):
        try:
            path = train(
                family, data, settings=settings, device="cpu", out=folder, checkpoints=folder
            )
        except ChanceError:  # the check that it learns reports this below
            path = export(
                next(folder.glob("*.safetensors")), out=folder, device="cpu", family=family
            )
    bundle = open_bundle(path)
    checkpoint = next(folder.glob("*.safetensors"))
    recipe = family.recipe_type.from_settings(read_checkpoint(checkpoint).recipe)
    model, dataset = prepare(family, recipe, read_source(data, recipe=recipe))

    with check("an input gets the same answer alone and in any batch"):
        _compare_batches(Predictor(bundle, "cpu", max_batch=32), dataset.splits["test"].inputs[:32])
    with check("it learns"):
        if (accuracy := bundle.manifest.metrics["test_accuracy"]) < _MIN_ACCURACY:
            raise ValueError(
                f"its accuracy is {accuracy:.0%}; expected {_MIN_ACCURACY:.0%} or more"
            )
    with check("a resumed run gives the same model"):
        resumed, feed = _fit_with_interruptions(model, dataset, folder, read_checkpoint(checkpoint))
    if name := _first_difference(resumed, checkpoint):
        with check("a seed gives the same model again"):
            model, _ = prepare(family, model.recipe, read_source(data, recipe=recipe))
            model.load_pretrained()
            fit(model, Feed(model, dataset, model.recipe))
            if name := _first_difference(model, checkpoint):
                raise ValueError(f"{name} differs; draw random numbers from torch or `recipe.seed`")
        with check("a resumed run gives the same model"):
            raise ValueError("keep what training changes in buffers, or in `training_state`")
    with check("it trains on a batch of one"):
        if any(stage.epochs and not stage.draw for stage in resumed.stages()):
            losses = resumed.train().requires_grad_().losses(feed.batch(torch.tensor([0])))
            if broken := [name for name, loss in losses.items() if not loss.isfinite()]:
                raise ValueError(f"the loss {broken[0]!r} is not finite")


def _compare_batches(predictor: Predictor, inputs: np.ndarray) -> None:
    def answers(rows: np.ndarray) -> dict[str, np.ndarray]:
        outputs = predictor.compute(inputs[rows])
        terms = outputs[RELEVANCES] * outputs[ACTIVATIONS][:, None]
        return {"logits": outputs[LOGITS], "terms": terms}

    everything = np.arange(len(inputs))
    together = answers(everything)
    for rows in (*everything[:, None], everything[::-3]):
        for name in ("logits", "terms"):
            gap = np.abs(answers(rows)[name] - together[name][rows]).max()
            if not gap <= 1e-4 * max(1, np.abs(together[name]).max()):
                raise ValueError(f"its {name} move by {gap:.2g} in a batch of {len(rows)}")


def _first_difference(model: Family, checkpoint: Path) -> str | None:
    stored = load_file(checkpoint)
    return next((k for k, t in model.state_dict().items() if not t.cpu().equal(stored[k])), None)


class _InterruptionError(Exception):
    pass


class _InterruptingResumeFile(ResumeFile):
    """Interrupts the run after every stage, and at a few steps in between."""

    calls = 0

    def save(self, snapshot: Callable[[], Snapshot], now: bool = False) -> None:
        self.calls += 1
        if self.calls in (3, 17, 100, 1000) or snapshot().position.step == 0:
            super().save(snapshot, now=True)
            raise _InterruptionError


def _fit_with_interruptions(
    model: Family, dataset: Dataset, folder: Path, run: Checkpoint
) -> tuple[Family, Feed]:
    """After each interruption it builds a new model and resumes, as a new process would."""
    resume_file, device = _InterruptingResumeFile(folder, run, resume=True), model.device
    while True:
        model.load_pretrained()
        feed = Feed(model, dataset, model.recipe)
        try:
            with progress.silenced(True):
                fit(model, feed, resume_file)
        except _InterruptionError:
            model = type(model)(model.task, model.recipe).to(device)
        else:
            return model, feed
