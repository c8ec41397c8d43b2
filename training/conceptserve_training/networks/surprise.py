"""How unusual a text's tokens are: the mean of minus the log of their shares in training."""

import numpy as np
import torch
from torch import Tensor, nn

from conceptserve.bundle.manifest import TextSpec
from conceptserve.inputs.texts import TextReader
from conceptserve_training.data.disk_array import DiskArray


class Surprise(nn.Module):
    surprises: Tensor  # for each number in the input; 0 for padding and added tokens

    def __init__(self, spec: TextSpec) -> None:
        super().__init__()
        self._tokenizer = TextReader(spec).tokenizer
        self.register_buffer("surprises", torch.zeros(self._tokenizer.get_vocab_size() + 1))

    def fit(self, inputs: DiskArray) -> None:
        numbers = np.concatenate([block.ravel() for block in inputs.blocks()])
        counts = np.bincount(numbers, minlength=len(self.surprises))
        model = self._tokenizer.model
        if (
            unknown := self._tokenizer.token_to_id(getattr(model, "unk_token", None) or "<unk>")
        ) is not None:
            counts[unknown + 1] = 0  # it stands for many words, and each is rare
        surprises = np.log((len(numbers) + 1) / (counts + 0.5))
        surprises[[0, *(added + 1 for added in self._tokenizer.encode("").ids)]] = 0
        self.surprises = self.surprises.new_tensor(surprises)

    def forward(self, tokens: Tensor) -> Tensor:
        each = self.surprises[tokens.flatten(1).long()]
        return each.sum(1) / (each > 0).float().sum(1).clamp(min=1)
