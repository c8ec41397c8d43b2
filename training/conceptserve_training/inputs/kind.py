"""The interface that each kind of input implements, so that no other module depends on the kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from conceptserve.bundle.manifest import InputSpec, PatchGrid
from conceptserve.inputs.texts import TokenizedText
from conceptserve_training.data.dataset import Dataset, Example
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.regions import Regions
from conceptserve_training.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor, nn

    from conceptserve_training.networks.trunks import Trunk

Spec = TypeVar("Spec", bound=InputSpec)
OcclusionMaps = list[list[list[float]]]  # examples × rows × columns


class Patch(NamedTuple):
    grid: PatchGrid
    cell: int


class TokenSpan(NamedTuple):
    first: int
    last: int


Place = Patch | TokenSpan | None  # where in an input a concept was found


class InputKind(ABC, Generic[Spec]):
    """One kind of input, bound to one model's spec. Subclasses are listed in `registry.KINDS`.

    `conceptserve evaluate` encodes examples on a plain install. So a subclass imports torch and
    scikit-learn only inside the methods that need them.
    """

    has_columns: ClassVar[bool]  # whether an input consists of named values that a person can read
    card_text: ClassVar[Mapping[str, str]]  # the phrases of the model card that depend on the kind
    occluded_examples: ClassVar[int] = 0  # how many the audit removes `regions` from, by concept
    # How many concepts the card shows at once, and how many in all. None shows every one.
    gallery_sizes: ClassVar[tuple[int, int] | None] = None
    default_labeller: ClassVar[str] = ""  # the model for `phrase_scores`, if this kind has one

    is_large = False  # true for photos: their features are cached, and the audit uses fewer
    column_names: tuple[str, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.exemplar_files: dict[str, bytes] = {}  # the members of exemplars.zip

    # Reading data

    @staticmethod
    @abstractmethod
    def infer_spec(train: Sequence[Example], recipe: Recipe, concepts: Sequence[str]) -> Spec:
        """Chooses the model's input. The columns that match `concepts` hold labels, not inputs."""

    @abstractmethod
    def encode(self, example: Example) -> np.ndarray:
        """Decodes an example as the server would. Raises InvalidInputError. Is thread-safe."""

    @abstractmethod
    def describe(self, dataset: Dataset) -> None:
        """Prints how the inputs were understood, and reports likely mistakes in them."""

    @staticmethod
    @abstractmethod
    def toy_cells(
        width: int, height: int, random: np.random.Generator, stem: Path
    ) -> dict[str, object]:
        """CSV cells for a noisy input that shows these two sizes. It may write a file at `stem`."""

    @staticmethod
    def toy_settings(folder: Path) -> dict[str, object]:
        """What training on toy data needs, if the recipe takes it. It may write in the folder."""
        return {}

    # Training

    @abstractmethod
    def scaling(self) -> "nn.Module":
        """The graph's first step, from raw inputs to floats."""

    @abstractmethod
    def trunk(self, recipe: Recipe) -> "Trunk":
        """The default network from an input to one vector of features."""

    def augmenter(self, recipe: Recipe, train: DiskArray) -> Callable[["Tensor"], "Tensor"] | None:
        """A function that changes a batch of raw inputs at random, if this kind has one."""
        return None

    def phrase_scores(
        self, examples: Sequence[Example], phrases: Sequence[str], labeller: str, device: str
    ) -> np.ndarray:
        """Examples × phrases, higher where a pretrained model finds that the phrase fits better.

        `labeller` names that model. A kind that has a `default_labeller` implements this.
        """
        raise NotImplementedError

    # Exporting

    @abstractmethod
    def synthetic_inputs(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Random inputs that reveal nothing about the data beyond what the manifest states."""

    @abstractmethod
    def exemplar_fields(self, example: Example, sha256: str, place: Place) -> dict[str, object]:
        """The ExemplarSpec fields that show this example. A file goes to `exemplar_files`."""

    def served_spec(self, train: DiskArray, replayed: Sequence[Example]) -> Spec:
        """The spec for the manifest, with whatever the server should know of the training data.

        `replayed` are the examples that the bundle stores to test itself, if they are real ones.
        """
        return self.spec

    # Auditing

    @property
    def audited_examples(self) -> int:
        """The most that an audit runs the model on, at its usual effort."""
        return 600 if self.is_large else 20_000

    def regions(self, inputs: DiskArray, side: int) -> Regions | None:
        """The parts of an input that the audit removes, if all inputs have the same ones.

        A grid has `side` cells each way.
        """
        return None

    def summarise_occlusion(self, changes: np.ndarray) -> tuple[OcclusionMaps, dict[str, float]]:
        """From examples × regions, either a map for each example or the top columns' shares."""
        return [], {}

    def tokenized(self, example: Example) -> TokenizedText | None:
        """What turns the model's token spans into passages, if the example is a text."""
        return None

    def picture(self, example: Example, side: int) -> tuple[Image.Image, tuple[int, int]] | None:
        """A picture of at least `side` pixels for the model card, and the input's full size."""
        return None
