"""How training reads, checks and shows texts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from conceptserve.bundle.manifest import TextSpec
from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.inputs.texts import TextReader, TokenizedText
from conceptserve.padding import stacked
from conceptserve_training import progress
from conceptserve_training.data.dataset import Dataset, Example
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.kind import InputKind, Place, TokenSpan
from conceptserve_training.inputs.texts.excerpts import end_of, start_of
from conceptserve_training.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn

    from conceptserve_training.networks.trunks import Trunk

_LABELLER_REVISION = "c9a2bfebc254878aee8c3aca9e6844d5bbb102d1"
_SAMPLE = 2000  # texts, from which the mean length is estimated
_AUDITED_TOKENS = 200_000  # which a small encoder reads in about a minute on one core
_CONTEXT = 150  # characters of an exemplar on either side of its passage
_LIST = re.compile(r"""\[(['"].*['"])?\]""", re.DOTALL)
_TOY_FILLERS = ("the", "a", "line", "was", "drawn", "here", "on", "paper")
_TOY_WORDS = ("narrow", "wide", "flat", "short", "tall")


class TextKind(InputKind[TextSpec]):
    has_columns = False
    default_labeller = "sentence-transformers/paraphrase-MiniLM-L6-v2"
    gallery_sizes = (20, 300)
    card_text: ClassVar[Mapping[str, str]] = {
        "gallery": "Each has its exemplars from training and its strongest matches among the "
        "audited texts, with their labels and with any passage highlighted.",
        "occlusion": "The gallery shows the passages behind each concept's values.",
        "no_comparison": "The terms aren't compared with LIME, SHAP or gradients, nor tested for "
        "stability. Those checks need inputs that all have the same parts and can be changed by a "
        "little, which texts don't.",
        "no_shortcuts": "There is no search for shortcuts, since it looks for marks in pictures. "
        "Look in the gallery for names, signatures and boilerplate.",
        "no_deletion": "There is no check by deletion, since this model highlights no passages.",
    }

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
        if others := dataset.splits["train"].examples[0].cells:
            progress.say(
                f"The input is the text in {self.spec.column!r}. The other columns are not inputs: "
                f"{listed(others)}."
            )
        texts = list(map(text_of, dataset.splits["train"].examples[:_SAMPLE]))
        if all(map(_LIST.fullmatch, texts)):
            progress.warn(
                f"The texts look like lists, such as {quoted(texts[0])}, and their brackets and "
                "quotes are read as text. If they are lists of words, join each with spaces first."
            )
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

    def phrase_scores(
        self, examples: Sequence[Example], phrases: Sequence[str], labeller: str, device: str
    ) -> np.ndarray:
        from conceptserve_training.inputs.texts.labellers import phrase_scores

        if labeller == self.default_labeller:
            labeller += f"@{_LABELLER_REVISION}"
        return phrase_scores(list(map(text_of, examples)), phrases, labeller, device)

    def synthetic_inputs(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Random tokens. The last input fills several windows, if the model has such short ones."""
        tokenizer, lengths = self.reader.tokenizer, [*range(3, count + 2), 300]
        ids = (random.integers(tokenizer.get_vocab_size(), size=length) for length in lengths)
        texts = (f"a {tokenizer.decode(own.tolist())}" for own in ids)
        return stacked([self.reader.read(text).tensor for text in texts])

    def exemplar_fields(self, example: Example, sha256: str, place: Place) -> dict[str, object]:
        text = text_of(example)
        span = self.reader.read(text).passage(*place) if isinstance(place, TokenSpan) else None
        start, end = span or (0, 0)
        first = start - len(end_of(text[:start], _CONTEXT))
        last = end + len(start_of(text[end:], _CONTEXT if span else 2 * _CONTEXT))
        before, after = "…" * (first > 0), "…" * (last < len(text))
        shift = len(before) - first
        return {
            "text": before + text[first:last] + after,
            "span": (start + shift, end + shift) if span else None,
        }

    def served_spec(self, train: DiskArray, replayed: Sequence[Example]) -> TextSpec:
        samples = tuple(map(text_of, replayed))
        return self.spec.model_copy(update={"samples": samples, "encoder": {}})

    @property
    def audited_examples(self) -> int:
        return int(np.clip(_AUDITED_TOKENS / max(self.spec.mean_tokens, 1), 300, 10_000))

    def tokenized(self, example: Example) -> TokenizedText:
        return self.reader.read(text_of(example))


def text_of(example: Example) -> str:
    assert isinstance(example.content, str)
    return example.content
