"""How unusual a text's tokens are: the mean of minus the log of their shares in training.

Rare words are rare on any subject, and "my" and "why" are common on any. So with a pretrained
tokenizer, each token's share in training is divided by its share in the language as a whole. This
is the likelihood ratio of Ren et al. (2019), with single tokens as both models.
"""

import numpy as np
import torch
from torch import Tensor, nn

from conceptserve.bundle.manifest import TextSpec
from conceptserve.inputs.texts import TextReader
from conceptserve_training.data.disk_array import DiskArray

_FIRST_RANK = 30  # under a plain Zipf's law, the first few tokens would have too large a share


class Surprise(nn.Module):
    surprises: Tensor  # for each number in the input; 0 for padding and added tokens

    def __init__(self, spec: TextSpec) -> None:
        super().__init__()
        self._tokenizer = TextReader(spec).tokenizer
        self._is_pretrained = bool(spec.encoder)
        self.register_buffer("surprises", torch.zeros(self._tokenizer.get_vocab_size() + 1))

    def fit(self, inputs: DiskArray) -> None:
        numbers = np.concatenate([block.ravel() for block in inputs.blocks()])
        counts = np.bincount(numbers, minlength=len(self.surprises))
        model = self._tokenizer.model
        if (
            unknown := self._tokenizer.token_to_id(getattr(model, "unk_token", None) or "<unk>")
        ) is not None:
            counts[unknown + 1] = 0  # it stands for many words, and each is rare
        not_of_text = [0, *(added + 1 for added in self._tokenizer.encode("").ids)]
        if self._is_pretrained:
            counts[not_of_text] = 0
            # Witten-Bell smoothing towards the language gives all unseen tokens the highest score.
            ratios = np.log(counts / self._shares_in_language() + max(np.count_nonzero(counts), 1))
            surprises = 1 + ratios.max() - ratios
        else:
            surprises = np.log((len(numbers) + 1) / (counts + 0.5))
        surprises[not_of_text] = 0
        self.surprises = self.surprises.new_tensor(surprises)

    def forward(self, tokens: Tensor) -> Tensor:
        each = self.surprises[tokens.flatten(1).long()]
        return each.sum(1) / (each > 0).float().sum(1).clamp(min=1)

    def _shares_in_language(self) -> np.ndarray:
        """By Zipf's law. A vocabulary lists its longer tokens from the commonest to the rarest."""
        takes_a_rank = np.zeros(len(self.surprises))
        for token, index in self._tokenizer.get_vocab().items():
            takes_a_rank[index + 1] = len(token) > 1 and not token.startswith("[unused")
        shares = 1 / (_FIRST_RANK + takes_a_rank.cumsum())
        return np.asarray(shares / shares.sum())
