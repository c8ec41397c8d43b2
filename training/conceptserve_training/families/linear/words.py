"""Logistic or linear regression on which words, and which pairs of words, a text has.

A text has few of them, so its explanation is short without an L1 penalty. The L2 penalty is lower
for rarer words, as TF-IDF would make it. A first fit chooses the words, and a second their weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from conceptserve.bundle.manifest import ConceptSpec, TextSpec
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.texts import TextReader
from conceptserve_training.data.dataset import Grounding, Split
from conceptserve_training.families.linear.recipe import LinearRecipe
from conceptserve_training.family import Evidence, Family, Stage, Task
from conceptserve_training.fitting.ridge import best_ridge_fit
from conceptserve_training.grounding import EXEMPLARS_PER_CONCEPT
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.networks.surprise import Surprise

_UNKNOWN = 1  # in the input: the tokenizer's id 0
_CANDIDATES = 5  # as a multiple of `max_words`
_MIN_TEXTS = 2


class WordLinear(Family):
    name = "linear"
    input_kinds = ("text",)
    has_probe = False  # it would be this model again
    recipe_type = LinearRecipe
    recipe: LinearRecipe

    # Ascending. A word's key is its number in the input, and a pair's is first × base + second.
    keys: Tensor
    weights: Tensor  # classes × keys
    bias: Tensor

    def __init__(self, task: Task, recipe: LinearRecipe) -> None:
        if recipe.sparsity is not None or recipe.max_weights:
            raise InvalidInputError(
                "got sparsity or max_weights with text; expected a table with those. For a smaller "
                "model, use --set max_words=N"
            )
        super().__init__(task, recipe)
        assert isinstance(task.spec, TextSpec)
        self._tokenizer = TextReader(task.spec).tokenizer
        self._base = self._tokenizer.get_vocab_size() + 1
        self.register_buffer("keys", torch.tensor([_UNKNOWN]))
        self.register_buffer("weights", torch.zeros(len(task.classes), 1))
        self.register_buffer("bias", torch.zeros(len(task.classes)))
        self.surprise = Surprise(task.spec)

    def evidence(self, x: Tensor) -> Evidence:
        words, count = x.flatten(1).long(), len(self.keys)
        before = torch.cat([0 * words[:, :1], words], 1)[:, :-1]  # CUDA can't pad whole numbers
        pairs = before * self._base + words
        slots = self._slots(torch.cat([words, pairs], 1))
        # A maximum over these finds the first place where each key ends. Zero means nowhere.
        end = 2**20
        places = end - torch.arange(words.shape[1], device=x.device).repeat(2).float()
        found = places.new_zeros(words.shape[0], count + 1)
        found = found.scatter_reduce(1, slots, places.expand(slots.shape), "amax")[:, :count]
        last = (end - found).long()
        first = torch.where(found > 0, last - (self.keys >= self._base).long(), end + 1)
        return Evidence(
            activations=(found > 0).float(),
            relevances=self.weights[None],
            bias=self.bias,
            token_spans=torch.stack([first, last], 2),
            novelty=self.surprise(x),
        )

    def stages(self) -> Sequence[Stage]:
        return [Stage(name="fit", hook=self.fit)]

    def fit(self, feed: Feed) -> str:
        self.surprise.fit(feed.dataset.splits["train"].inputs)
        train, val = self._keys_by_text(feed, "train"), self._keys_by_text(feed, "val")
        keys, texts = np.unique(np.concatenate(train), return_counts=True)
        kept = (-texts).argsort(kind="stable")[: _CANDIDATES * self.recipe.max_words]
        kept = np.sort(kept[texts[kept] >= _MIN_TEXTS])
        while True:
            keys, texts = keys[kept], texts[kept]
            rarity = 1 + np.log(len(train) / texts)
            weights, bias = best_ridge_fit(
                [
                    _presence(own, keys) @ sparse.diags(rarity / rarity.mean())
                    for own in (train, val)
                ],
                [feed.labels("train"), feed.labels("val")],
                [feed.weights("train"), feed.weights("val")],
                self.target,
            )
            weights = weights * (rarity / rarity.mean())
            if len(keys) <= self.recipe.max_words:
                break
            effects = np.abs(weights).max(0) * np.sqrt(texts)
            kept = np.sort((-effects).argsort(kind="stable")[: self.recipe.max_words])
        self.keys = self.keys.new_tensor(keys)
        self.weights = self.target.centred(self.bias.new_tensor(weights))
        self.bias = self.target.centred(self.bias.new_tensor(bias))
        pairs = int((keys >= self._base).sum())
        return f"{len(keys) - pairs} words and {pairs} pairs"

    def describe_concepts(self, count: int) -> list[ConceptSpec]:
        numbers = (divmod(key, self._base) for key in self.keys.tolist())
        names = (
            " ".join(str(self._tokenizer.id_to_token(n - 1)) for n in own if n) for own in numbers
        )
        return [ConceptSpec(name=name, measure="presence", lowest=0, highest=1) for name in names]

    def ground(self, feed: Feed) -> list[list[Grounding]]:
        """Training texts that have each, from all over the data, which may be sorted by class."""
        has = _presence(self._keys_by_text(feed, "train"), self.keys.cpu().numpy()).tocsc()
        return [
            [Grounding(example=int(row), activation=1.0) for row in _spread(rows)]
            for rows in np.split(has.indices, has.indptr[1:-1])
        ]

    def _slots(self, wanted: Tensor) -> Tensor:
        """Each one's index among the keys, or their count. ONNX has no binary search of its own."""
        count = len(self.keys)
        low = torch.zeros_like(wanted)
        for power in reversed(range(count.bit_length())):
            trial = (low + 2**power).clamp(max=count - 1)
            low = torch.where(self.keys[trial] > wanted, low, trial)
        return torch.where(self.keys[low] == wanted, low, count)

    def _keys_by_text(self, feed: Feed, split: Split) -> list[np.ndarray]:
        found = []
        for block in feed.dataset.splits[split].inputs.blocks():
            words = block.ravel().astype(np.int64)
            is_known = words > _UNKNOWN
            pairs = (words[:-1] * self._base + words[1:])[is_known[:-1] & is_known[1:]]
            found.append(np.unique(np.concatenate([words[is_known], pairs])))
        return found


def _presence(by_text: Sequence[np.ndarray], keys: np.ndarray) -> Any:
    """A sparse matrix of texts × keys."""
    rows = np.repeat(np.arange(len(by_text)), list(map(len, by_text)))
    kept = np.isin(own := np.concatenate(by_text), keys)
    places = rows[kept], keys.searchsorted(own[kept])
    return sparse.csr_array((np.ones(kept.sum()), places), (len(by_text), len(keys)))


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows.take(np.unique(np.linspace(0, len(rows) - 1, EXEMPLARS_PER_CONCEPT).astype(int)))
