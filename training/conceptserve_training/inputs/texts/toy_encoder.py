"""A tiny transformer with random weights, so that the checks of a family need no download."""

import string
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel, BertTokenizer


def write_toy_encoder(folder: Path, words: Iterable[str]) -> Path:
    """It knows these words, and spells out any others."""
    letters = string.ascii_lowercase + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *letters, *(f"##{one}" for one in letters), *string.punctuation, *words]
    ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    config = BertConfig(
        vocab_size=len(ids),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=34,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = BertModel(config)
    model.embeddings.word_embeddings.weight.data *= 10  # so that a word outweighs its position
    folder.mkdir(parents=True, exist_ok=True)
    config.to_json_file(folder / "config.json")  # `save_pretrained` writes only on the first rank
    save_file(model.state_dict(), folder / "model.safetensors")
    BertTokenizer(vocab=ids).save_pretrained(folder)
    return folder
