"""A black box on a model's own backbone and split, to show what its explanations cost."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from conceptserve_training.data.feed import Feed
from conceptserve_training.data.splits import Dataset
from conceptserve_training.devices import random_state, restore_random_state
from conceptserve_training.family import Evidence, Family, Stage, TrunkFamily
from conceptserve_training.journal import Journal
from conceptserve_training.ranks import ALONE, Ranks
from conceptserve_training.recipe import DescentRecipe
from conceptserve_training.scoring import accuracy
from conceptserve_training.trainer import fit


class BlackBox(TrunkFamily):
    """A linear head on features that mean nothing by themselves. It is never exported."""

    name = "black box"

    def __init__(self, model: Family) -> None:
        super().__init__(model.task, model.recipe, model.new_trunk())
        self.head = nn.Linear(self.trunk.width, len(model.task.classes))
        nn.init.zeros_(self.head.weight)
        self._descent = DescentRecipe(
            **model.recipe.model_dump(include=set(DescentRecipe.model_fields))
        )
        self._fewest_epochs = sum(stage.epochs for stage in model.stages())

    def evidence(self, x: Tensor) -> Evidence:
        return Evidence(
            activations=self.trunk(x), relevances=self.head.weight[None], bias=self.head.bias
        )

    def stages(self) -> Sequence[Stage]:
        stage = self.descent(self.name, self._descent, ["head"], classification=1)
        return [replace(stage, epochs=max(stage.epochs, self._fewest_epochs))]


def baseline_metrics(
    model: Family, dataset: Dataset, ranks: Ranks = ALONE, journal: Journal | None = None
) -> dict[str, float]:
    """Trains the black box, and leaves the random state as it was."""
    before = random_state(model.device)
    try:
        torch.manual_seed(model.recipe.seed)
        black_box = BlackBox(model).to(model.device)
        black_box.load_pretrained()
        feed = Feed(black_box, dataset, model.recipe, ranks)
        fit(black_box, feed, journal)
        return {
            f"{split}_baseline_accuracy": accuracy(
                feed.collect(split, black_box), feed.labels(split)
            )
            for split in feed.held_out
        }
    finally:
        restore_random_state(before, model.device)
