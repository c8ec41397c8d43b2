import numpy as np
import pytest
import torch

from conceptserve import ConceptServeError
from conceptserve_training import Evidence, Family, Stage, check_family
from conceptserve_training.families import FAMILIES

# Only to save time: every family passes with its defaults too.
SHORT = {
    "cbm": {"epochs": 10},
    "pcn": {"epochs": 40},
    "protonet": {"episodes": 30},
    "protopnet": {"joint_epochs": 8},
    "senn": {"epochs": 15},
    "tree": {"epochs": 50},
    "whitening": {"epochs": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(family):
    check_family(FAMILIES[family], SHORT.get(family))


class Sound(Family):
    name = "own"
    input_kinds = ("table",)

    def __init__(self, task, recipe):
        super().__init__(task, recipe)
        self.head = torch.nn.Linear(len(self.scaling.features), len(task.classes))

    def evidence(self, x):
        return Evidence(activations=x, relevances=self.head.weight[None], bias=self.head.bias)

    def stages(self):
        return [Stage(name="fit", epochs=20, learning_rates={"head": 0.1})]


class HidesATerm(Sound):
    @staticmethod
    def logits(evidence):
        return Family.logits(evidence) + 0.01


class LeansOnItsBatch(Sound):
    def evidence(self, x):
        return super().evidence(x + 1e-3 * x.mean(0))


class LearnsNothing(Sound):
    def stages(self):
        return [Stage(name="fit", hook=lambda feed: self.head.weight.data.zero_() is None)]


class IgnoresTheSeed(Sound):
    def __init__(self, task, recipe):
        super().__init__(task, recipe)
        self.head.bias.data += np.random.default_rng().random()


class NeedsCompany(Sound):
    def losses(self, batch):
        return super().losses(batch) | {"spread": 1 / batch.x.var(0, correction=0).sum()}


@pytest.mark.parametrize(
    ("family", "check"),
    [
        (HidesATerm, "it trains, ONNX matches PyTorch, and the terms add up"),
        (LeansOnItsBatch, "an input gets the same answer alone and in any batch"),
        (LearnsNothing, "it learns"),
        (IgnoresTheSeed, "a seed gives the same model again"),
        (NeedsCompany, "it trains on a batch of one"),
    ],
)
def test_each_check_can_fail(family, check):
    with pytest.raises(ConceptServeError, match=f"own on table data fails the check that {check}"):
        check_family(family)
