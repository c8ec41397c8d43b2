"""A text's phrases, which take the place of a picture's patches.

A phrase is a token with up to two neighbours on each side, within one sentence. Its vector has two
halves of equal length: the mean of the tokens' vectors in context, and the mean of the words' own
embeddings. Once an encoder is tuned, every token's vector says much the same about the whole text.
The second half keeps a match at the words that it is shown with.

`x` is always a TextEncoder's output, whose last channel numbers the sentences.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_REACH = 2


def phrases(x: Tensor, embeddings: Tensor) -> Tensor:
    """N × places × (2 × width): a vector of length 1 for the phrase around each place."""
    words = F.embedding(x[..., -2].long(), embeddings) * x[..., -1:].clamp(max=1)
    vectors = total = torch.cat([x[..., :-2], words], 2)
    for distance in (*range(-_REACH, 0), *range(1, _REACH + 1)):
        total = total + _shifted(vectors, distance) * _is_in_phrase(x, distance)
    return in_equal_halves(total, x.shape[2] - 2)


def in_equal_halves(vectors: Tensor, width: int) -> Tensor:
    halves = vectors[..., :width], vectors[..., width:]
    return torch.cat([F.normalize(half, dim=-1) for half in halves], -1) * math.sqrt(0.5)


def best_phrases(scores: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """From N × places × any: the highest scores of the text's phrases, and their token spans."""
    best, middle = scores.masked_fill(x[..., -1:] == 0, -1e4).max(1)

    def reach(direction: int) -> Tensor:
        counts = [_is_in_phrase(x, direction * step) for step in range(1, _REACH + 1)]
        return torch.cat(counts, 2).sum(2).gather(1, middle).long()

    return best, torch.stack([middle - reach(-1), middle + reach(1)], -1)


def _is_in_phrase(x: Tensor, distance: int) -> Tensor:
    sentences = x[..., -1:]
    return (_shifted(sentences, distance) == sentences).float()


def _shifted(values: Tensor, distance: int) -> Tensor:
    """Each place gets the values of the one this far after it, or zeros."""
    if distance > 0:
        return F.pad(values, (0, 0, 0, distance))[:, distance:]
    return F.pad(values, (0, 0, -distance, 0))[:, :distance]
