"""How training reads, checks and shows texts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from conceptserve.bundle.manifest import TextSpec
from conceptserve.errors import InvalidInputError
from conceptserve.inputs.texts import TextReader
from conceptserve.padding import stacked
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Example
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.kind import InputKind, OcclusionMaps, Place, TokenSpan
from conceptserve_training.inputs.regions import Regions
from conceptserve_training.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn

    from conceptserve_training.networks.trunks import Trunk

_SAMPLE = 2000  # texts, from which the mean length is estimated
_CONTEXT = 150  # characters of an exemplar on either side of its passage
_TOY_FILLERS = ("the", "a", "line", "was", "drawn", "here", "on", "paper")
_TOY_WORDS = ("narrow", "wide", "flat", "short", "tall")


class TextKind(InputKind[TextSpec]):
    has_columns = False
    occluded_examples = 3
    card_text: ClassVar[Mapping[str, str]] = {}

    def __init__(self, spec: TextSpec) -> None:
        super().__init__(spec)
        self.reader = TextReader(spec)

    @staticmethod
    def infer_spec(train: Sequence[Example], recipe: Recipe, concepts: Sequence[str]) -> TextSpec:
        """A family with a backbone gets that model's tokens, and any other gets whole words."""
        from conceptserve_training.inputs.texts.tokenizing import encoder_spec, words_spec
        from conceptserve_training.networks.backbones import BackboneRecipe

        texts = list(map(text_of, train))
        spec = encoder_spec(recipe) if isinstance(recipe, BackboneRecipe) else words_spec(texts)
        sample = [text[: spec.max_characters] for text in texts[:: max(len(texts) // _SAMPLE, 1)]]
        found = TextReader(spec).tokenizer.encode_batch(sample)
        mean = np.mean([len(first) + sum(map(len, first.overflowing)) for first in found])
        return spec.model_copy(
            update={"column": recipe.text or "", "mean_tokens": max(round(float(mean), 1), 1.0)}
        )

    def encode(self, example: Example) -> np.ndarray:
        return self.reader.read(text_of(example)).tensor

    def describe(self, dataset: Dataset) -> None:
        windows = np.array([block.shape[1] for block in dataset.splits["train"].inputs.blocks()])
        long = f" {(windows > 1).sum()} are read in windows of {self.spec.window}."
        long *= bool((windows > 1).any())
        progress.say(f"Texts of {self.spec.mean_tokens:.0f} tokens on average.{long}")

    @staticmethod
    def toy_cells(
        width: int, height: int, random: np.random.Generator, stem: Path
    ) -> dict[str, object]:
        words = random.choice(_TOY_FILLERS, random.integers(2, 8)).tolist()
        place = random.integers(len(words))
        words[place:place] = [_TOY_WORDS[width > 0], _TOY_WORDS[2 + height // 3]]
        return {"text": " ".join(words * random.choice([1, 1, 1, 7]))}  # some need several windows

    @staticmethod
    def toy_settings(folder: Path) -> dict[str, object]:
        from conceptserve_training.inputs.texts.toy_encoder import write_toy_encoder

        encoder = write_toy_encoder(folder / "encoder", _TOY_FILLERS + _TOY_WORDS)
        return {"text": "text", "backbone": str(encoder)}

    def scaling(self) -> "nn.Module":
        from torch import nn

        return nn.Identity()

    def trunk(self, recipe: Recipe) -> "Trunk":
        from conceptserve_training.networks.backbones import BackboneRecipe
        from conceptserve_training.networks.text_encoder import TextTrunk

        if not isinstance(recipe, BackboneRecipe):
            raise InvalidInputError(
                "this family has no text encoder to build a black box on; leave out --baseline, "
                "or train a cbm or a protopnet with it"
            )
        return TextTrunk(self.spec, recipe)

    def synthetic_inputs(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Random tokens. The last input fills several windows, if the model has such short ones."""
        tokenizer, lengths = self.reader.tokenizer, [*range(3, count + 2), 300]
        ids = (random.integers(tokenizer.get_vocab_size(), size=length) for length in lengths)
        texts = (f"a {tokenizer.decode(own.tolist())}" for own in ids)
        return stacked([self.reader.read(text).tensor for text in texts])

    def exemplar_fields(self, example: Example, sha256: str, place: Place) -> dict[str, object]:
        text = text_of(example)
        span = self.reader.read(text).passage(*place) if isinstance(place, TokenSpan) else None
        start, end = span or (0, _CONTEXT)
        first, last = max(start - _CONTEXT, 0), end + _CONTEXT
        before, after = "…" * (first > 0), "…" * (last < len(text))
        shift = len(before) - first
        return {
            "text": before + text[first:last] + after,
            "span": (start + shift, end + shift) if span else None,
        }

    def served_spec(self, train: DiskArray, replayed: Sequence[Example]) -> TextSpec:
        samples = tuple(map(text_of, replayed))
        return self.spec.model_copy(update={"samples": samples, "encoder": {}})

    def regions(self, inputs: DiskArray, side: int) -> Regions:
        raise NotImplementedError

    def summarise_occlusion(self, changes: np.ndarray) -> tuple[OcclusionMaps, dict[str, float]]:
        raise NotImplementedError


def text_of(example: Example) -> str:
    assert isinstance(example.content, str)
    return example.content
