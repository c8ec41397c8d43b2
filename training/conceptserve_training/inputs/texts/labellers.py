"""Scoring how well phrases describe texts, with a sentence model or an entailment model."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from conceptserve.errors import InvalidInputError, quoted
from conceptserve_training import progress
from conceptserve_training.networks.text_encoder import from_pretrained

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\s*\n\s*\n\s*")
_WINDOW = 128  # tokens; a longer sentence is scored in parts
_BATCH = 64


@torch.no_grad()
def phrase_scores(
    texts: Sequence[str], phrases: Sequence[str], labeller: str, device: str
) -> np.ndarray:
    """Texts × phrases: the score of the part of the text that fits the phrase best.

    A sentence model gives the cosine with each sentence. An entailment model reads each phrase
    beside the whole text, so it follows negation and opinion better, and is far slower.
    """
    config = from_pretrained(AutoConfig, labeller)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InvalidInputError(
            f"labeller: got {quoted(labeller)}, a {config.model_type}; expected a text encoder: a "
            "sentence model, or a cross-encoder that was trained on entailment"
        )
    labels = {str(name).casefold(): int(index) for index, name in config.id2label.items()}
    entailment = labels.get("entailment")
    kind = AutoModel if entailment is None else AutoModelForSequenceClassification
    with torch.random.fork_rng(devices=[]):
        model = from_pretrained(kind, labeller).to(device, torch.float32).eval()
    tokenizer = from_pretrained(AutoTokenizer, labeller)
    # Some models keep two positions for padding.
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512) - 2)

    def tokens(*sides: Sequence[str]) -> Any:
        options = {"padding": True, "truncation": True, "max_length": limit}
        return tokenizer(*map(list, sides), return_tensors="pt", **options).to(device)

    def embedded(parts: Sequence[str]) -> Tensor:
        batch = tokens(parts)
        vectors = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return F.normalize(vectors.sum(1))

    def entailed(parts: Sequence[str]) -> Tensor:
        logits = [model(**tokens(parts, [one] * len(parts))).logits for one in phrases]
        return torch.stack(logits, 1).log_softmax(2)[..., entailment]

    window = min(_WINDOW, limit * 3 // 4)  # which leaves room for added tokens and for a phrase
    if entailment is not None:
        return _best([_windows(text, tokenizer, window) for text in texts], entailed)
    wanted = embedded(phrases)
    sentences = (filter(str.strip, _SENTENCE_BREAK.split(text)) for text in texts)
    parts = [
        [part for one in own for part in _windows(one, tokenizer, window)] for own in sentences
    ]
    return _best(parts, lambda batch: embedded(batch) @ wanted.T)


def _windows(text: str, tokenizer: Any, size: int) -> list[str]:
    if len(text) <= size:
        return [text]
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = [0, *(start for start, _ in found["offset_mapping"][size::size])]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _best(parts: Sequence[Sequence[str]], score: Callable[[Sequence[str]], Tensor]) -> np.ndarray:
    """Each distinct part is scored once, in a batch of others of about its length."""
    distinct = sorted(dict.fromkeys(part for own in parts for part in own), key=len)
    batches = progress.batches("label the texts", len(distinct), _BATCH)
    scores = torch.cat([score(distinct[rows]).cpu() for rows in batches]).numpy()
    places = {part: index for index, part in enumerate(distinct)}
    return np.stack([scores[[places[part] for part in own]].max(0) for own in parts])
