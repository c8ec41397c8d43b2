"""An ordinary network on the model's backbone and splits, to show what explanations cost."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from conceptserve_training.data.dataset import Dataset
from conceptserve_training.distributed import SINGLE_PROCESS, Ranks
from conceptserve_training.families.protopnet.network import PrototypeNetwork
from conceptserve_training.family import Evidence, Family, Stage, TrunkFamily
from conceptserve_training.inputs.feed import Feed, Step
from conceptserve_training.loop.resuming import ResumeFile
from conceptserve_training.loop.trainer import fit
from conceptserve_training.networks.trunks import PooledBackbone
from conceptserve_training.recipe import DescentRecipe


class BlackBox(TrunkFamily):
    """A linear head directly on the trunk's features, with no concepts. It is never exported."""

    name = "black box"

    def __init__(self, model: Family) -> None:
        super().__init__(model.task, model.recipe, model.new_trunk())
        self.head = nn.Linear(self.trunk.width, len(model.task.classes))
        nn.init.zeros_(self.head.weight)
        self._descent = DescentRecipe(
            **model.recipe.model_dump(include=set(DescentRecipe.model_fields))
        )
        # Such a model keeps its backbone's patches on disk, so they need computing only once.
        self._shares_patches = isinstance(model, PrototypeNetwork)
        self._min_epochs = sum(stage.epochs for stage in model.stages())

    def encode_steps(self) -> tuple[Step, Step]:
        trunk = self.trunk
        if self._shares_patches and isinstance(trunk, PooledBackbone) and trunk.pools_once:
            return trunk.backbone.frozen, trunk.backbone.pooled
        return super().encode_steps()

    def evidence(self, x: Tensor) -> Evidence:
        return Evidence(
            activations=self.trunk(x), relevances=self.head.weight[None], bias=self.head.bias
        )

    def stages(self) -> Sequence[Stage]:
        stage = self.descent(self.name, self._descent, ["head"], classification=1)
        return [replace(stage, epochs=max(stage.epochs, self._min_epochs))]


def baseline_metrics(
    model: Family,
    dataset: Dataset,
    ranks: Ranks = SINGLE_PROCESS,
    resume_file: ResumeFile | None = None,
) -> dict[str, float]:
    """Trains the black box, and restores the random state afterwards."""
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(model.recipe.seed)
        black_box = BlackBox(model).to(model.device)
        black_box.load_pretrained()
        feed = Feed(black_box, dataset, model.recipe, ranks)
        fit(black_box, feed, resume_file)
    logits = {split: feed.collect(split, black_box) for split in feed.held_out}
    target = model.target
    return {
        f"{split}_baseline_{target.score_key}": target.validate(own, feed.labels(split))[0]
        for split, own in logits.items()
    }
