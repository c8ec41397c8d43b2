"""A pretrained transformer that gives a vector for each token, and the trunk built on it."""

import json
import math
import re
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from conceptserve.bundle.manifest import TextSpec
from conceptserve.errors import ConceptServeError, InvalidInputError, quoted
from conceptserve.inputs.texts import TextReader
from conceptserve_training import progress
from conceptserve_training.networks.backbones import BackboneRecipe
from conceptserve_training.networks.phrases import phrases
from conceptserve_training.networks.quiet_loading import quiet_loading
from conceptserve_training.networks.trunks import Trunk

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

# The commit that is downloaded by default, so that the same command gives the same model.
_REVISIONS = {DEFAULT_ENCODER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"}
_SENTENCE_END = re.compile(r"[Ġ▁]?[.!?。！？]+")  # some tokenizers put the space before it in front
_TOKENS_AT_ONCE = 4096  # a training step keeps the activations of about this many
_TUNING_TOKENS = 700_000  # in all epochs together: six minutes of the default encoder on two cores
_MAX_TUNING_EPOCHS, _MIN_TUNING_STEPS = 4, 100


def encoder_source(recipe: BackboneRecipe) -> str:
    """A folder, or a repository's name with any @COMMIT."""
    name = DEFAULT_ENCODER if recipe.backbone == "auto" else recipe.backbone
    return recipe.backbone_weights or name


def from_pretrained(kind: Any, source: str, **options: Any) -> Any:
    """Loads one part of a model with a class of transformers. No code of the model's is run."""
    name, _, revision = (source, "", "") if Path(source).exists() else source.partition("@")
    try:
        with quiet_loading():
            revision = revision or _REVISIONS.get(name, "main")
            return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        reason = str(error).strip().partition("\n")[0]
        raise ConceptServeError(
            f"can't load the text model {quoted(source)} ({reason}); expected the name of a "
            f"Hugging Face model such as {DEFAULT_ENCODER}, or a folder with its config.json, "
            "weights and tokenizer. The family linear needs no download"
        ) from error


def read_encoder(recipe: BackboneRecipe) -> tuple[dict[str, Any], Any]:
    """The encoder's configuration, and its tokenizer as transformers wraps it."""
    from transformers import AutoConfig, AutoTokenizer

    source = encoder_source(recipe)
    config = from_pretrained(AutoConfig, source)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InvalidInputError(
            f"backbone: got {quoted(source)}, a {config.model_type}; expected a text encoder such "
            f"as {DEFAULT_ENCODER}"
        )
    if not (recipe.backbone_weights or "@" in source or source in _REVISIONS):
        progress.warn(
            f"Using the latest weights of {source}, which may change. To pin them, "
            f"use --backbone {source}@COMMIT."
        )
    return json.loads(config.to_json_string()), from_pretrained(AutoTokenizer, source)


class TextEncoder(nn.Module):
    """From N × windows × tokens to N × places × (width + 2), with the windows one after another.

    After a token's vector come its id, and its sentence's number within the window, from 1. For
    padding and added tokens, all are zero.
    """

    # For each number in the input: 1 or 0.
    is_word: Tensor
    ends_sentence: Tensor

    def __init__(self, spec: TextSpec) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        settings: dict[str, Any] = dict(spec.encoder)
        config = AutoConfig.for_model(settings.pop("model_type"), **settings)
        self.net = AutoModel.from_config(config, dtype=torch.float32)
        self.net.pooler = None  # its output is never used
        self.width: int = config.hidden_size
        self._padding_id = config.pad_token_id or 0
        is_word, ends_sentence = _token_roles(spec, config.vocab_size)
        self.register_buffer("is_word", is_word, persistent=False)
        self.register_buffer("ends_sentence", ends_sentence, persistent=False)
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off. On a CPU it takes a third of a step, which more steps use better."""
        return super().train(False)

    def load_pretrained(self, source: str) -> None:
        from transformers import AutoModel

        with torch.random.fork_rng(devices=[]):
            weights = from_pretrained(AutoModel, source).state_dict()
        self.net.load_state_dict({name: weights[name] for name in self.net.state_dict()})

    def blocks(self) -> list[str]:
        """The names of the transformer's blocks, lowest first."""
        lists = [(k, m) for k, m in self.named_modules() if isinstance(m, nn.ModuleList)]
        name, blocks = max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))
        return [f"{name}.{index}" for index in range(len(blocks))]

    def forward(self, tokens: Tensor) -> Tensor:
        windows = tokens.flatten(0, 1).long()
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            parts = windows.split(max(_TOKENS_AT_ONCE // windows.shape[1], 1))
            if len(parts) > 1:  # long texts: the backward pass computes each part again
                found = [checkpoint(self._vectors, part, use_reentrant=False) for part in parts]
                return torch.cat(found).view(len(tokens), -1, self.width + 2)
        return self._vectors(windows).reshape(tokens.shape[0], -1, self.width + 2)

    def _vectors(self, windows: Tensor) -> Tensor:
        ids = torch.where(windows > 0, windows - 1, self._padding_id)
        # A window of nothing but padding attends to itself, or its softmax would be NaN.
        attended = (windows > 0) | (windows[:, :1] == 0)
        vectors = self.net(input_ids=ids, attention_mask=attended.long()).last_hidden_state
        is_word = self.is_word[windows][..., None]
        ends = self.ends_sentence[windows][..., None]
        # In "Good!!!", the marks all belong to the sentence before them.
        starts = F.pad(ends, (0, 0, 1, 0))[:, :-1] * (1 - ends)
        return torch.cat([vectors, ids[..., None].float(), 1 + starts.cumsum(1)], 2) * is_word


class TextTrunk(Trunk):
    """`frozen` gives the encoder's token vectors, and `forward` their mean, scaled to unit size."""

    frozen_is_costly = pretrained = True
    scaling: TextEncoder

    def __init__(self, spec: TextSpec, recipe: BackboneRecipe) -> None:
        encoder = TextEncoder(spec)
        super().__init__(encoder, nn.Identity(), encoder.width, default_steps=1500)
        self.phrase_width = self.width + encoder.net.get_input_embeddings().weight.shape[1]
        self._spec, self._source = spec, encoder_source(recipe)
        blocks, tuned = encoder.blocks(), recipe.tuned_blocks
        self._tuned = blocks if tuned == "all" else blocks[max(len(blocks) - tuned, 0) :]
        self._rate, self.tunes_encoder = recipe.backbone_rate, bool(self._tuned)

    def load_pretrained(self) -> None:
        self.scaling.load_pretrained(self._source)

    def rates(self, rate: float) -> dict[str, float]:
        return {f"scaling.{block}": self._rate for block in self._tuned}

    def tuning_epochs(self, examples: int, batch_size: int) -> int:
        enough = max(_MAX_TUNING_EPOCHS, _MIN_TUNING_STEPS // math.ceil(examples / batch_size))
        affordable = int(_TUNING_TOKENS / (examples * self._spec.mean_tokens))
        return max(min(enough, affordable), 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x[..., :-2].sum(1), dim=1) * math.sqrt(self.width)

    def phrases(self, x: Tensor) -> Tensor:
        return phrases(x, self.scaling.net.get_input_embeddings().weight)


def _token_roles(spec: TextSpec, count: int) -> tuple[Tensor, Tensor]:
    """For each number in the input: whether it is of the text, and whether it ends a sentence."""
    saved, tokenizer = json.loads(spec.tokenizer), TextReader(spec).tokenizer
    model, is_word, ends = saved["model"], torch.ones(count + 1), torch.zeros(count + 1)
    is_word[0] = 0
    for token in saved["added_tokens"]:
        is_unknown = token["id"] == model.get("unk_id") or token["content"] == model.get(
            "unk_token"
        )
        is_word[token["id"] + 1] = is_unknown or not token["special"]
    for token, index in tokenizer.get_vocab().items():
        if _SENTENCE_END.fullmatch(token):
            ends[index + 1] = 1
    return is_word, ends
