import numpy as np
import pytest

from conceptserve import ConceptServeError
from conceptserve_training import Stage, check_family
from conceptserve_training.families import FAMILIES
from in_process import HidesATerm, Plain

# To save time.
SHORT = {
    "cbm": {"epochs": 30},
    "gam": {"folds": 2, "learning_rate": 0.2},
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


class DependsOnItsBatch(Plain):
    def evidence(self, x):
        return super().evidence(x + 1e-3 * x.mean(0))


class LearnsNothing(Plain):
    def stages(self):
        return [Stage(name="fit", hook=lambda feed: self.head.weight.data.zero_() is None)]


class IgnoresTheSeed(Plain):
    def __init__(self, task, recipe):
        super().__init__(task, recipe)
        self.head.bias.data += np.random.default_rng().random()


class HasUnsavedState(Plain):
    steps = 0

    def losses(self, batch):
        self.steps += 1
        return {"classification": super().losses(batch)["classification"] * (1 + self.steps % 4)}


class NeedsSeveralExamples(Plain):
    def losses(self, batch):
        return super().losses(batch) | {"spread": 1 / batch.x.var(0, correction=0).sum()}


@pytest.mark.parametrize(
    ("family", "check"),
    [
        (HidesATerm, "it trains, ONNX matches PyTorch, and the terms add up"),
        (DependsOnItsBatch, "an input gets the same answer alone and in any batch"),
        (LearnsNothing, "it learns"),
        (IgnoresTheSeed, "a seed gives the same model again"),
        (HasUnsavedState, "a resumed run gives the same model"),
        (NeedsSeveralExamples, "it trains on a batch of one"),
    ],
)
def test_each_check_can_fail(family, check):
    with pytest.raises(ConceptServeError, match=f"own on table data fails the check that {check}"):
        check_family(family)
