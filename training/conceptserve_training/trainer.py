"""The training loop, for every family."""

import math

import torch

from conceptserve.errors import ConceptServeError
from conceptserve_training import progress
from conceptserve_training.calibration import fit_temperature
from conceptserve_training.data.feed import Feed
from conceptserve_training.family import Family, Stage
from conceptserve_training.scoring import accuracy_and_loss

_WARM_UP = 0.05  # the share of a stage over which the learning rate rises


def fit(model: Family, feed: Feed) -> None:
    """Runs the model's stages, then calibrates it. Never reads the test split."""
    model.eval()
    for stage in model.stages():
        steps = stage.epochs * feed.steps(stage.batch_size)
        if not stage.hook and not steps:
            continue
        with progress.bar(stage.name, steps or None) as bar:
            note = stage.hook(feed) if stage.hook else None
            if steps:
                _descend(model, feed, stage, steps, bar)
            accuracy, _ = _validate(model, feed, stage)
            bar.last_note = f"validation accuracy {accuracy:.1%}" + (f"; {note}" if note else "")
    model.temperature.fill_(fit_temperature(feed.collect("val", model), feed.labels("val")))


def _descend(model: Family, feed: Feed, stage: Stage, steps: int, bar: progress.Bar) -> None:
    model.requires_grad_(False)
    groups = []
    for prefix, rate in stage.learning_rates.items():
        parameters = [
            p for name, p in model.named_parameters() if f"{name}.".startswith(f"{prefix}.")
        ]
        if not parameters:
            raise ConceptServeError(
                f"stage {stage.name!r} trains {prefix!r}, which has no parameters"
            )
        groups.append({"params": [p.requires_grad_() for p in parameters], "lr": rate})
    optimizer = torch.optim.AdamW(groups, weight_decay=stage.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))

    best_score, best_state = (-math.inf, -math.inf), None
    for epoch in range(1, stage.epochs + 1):
        model.train()
        for indices in feed.shuffled(stage.batch_size):
            losses = model.losses(feed.batch(stage.draw() if stage.draw else indices))
            loss = torch.stack([w * losses[name] for name, w in stage.loss_weights.items()]).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.advance()
        model.eval()

        accuracy, val_loss = _validate(model, feed, stage)
        if not math.isfinite(val_loss):
            raise ConceptServeError(
                f"the loss became {val_loss} in epoch {epoch} of {stage.name!r}; "
                "lower the learning rate with --set learning_rate=..."
            )
        bar.note(f"epoch {epoch}/{stage.epochs}, validation {accuracy:.1%}, loss {val_loss:.3f}")
        if stage.keep_best and (accuracy, -val_loss) > best_score:
            best_score = (accuracy, -val_loss)
            best_state = {name: value.clone() for name, value in model.state_dict().items()}
    if best_state:
        model.load_state_dict(best_state)
    model.requires_grad_(False)


def _rate(step: int, steps: int) -> float:
    """A short linear rise, then a half cosine down to zero."""
    return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)


def _validate(model: Family, feed: Feed, stage: Stage) -> tuple[float, float]:
    if stage.validate:
        return stage.validate(feed)
    return accuracy_and_loss(feed.collect("val", model), feed.labels("val"))
