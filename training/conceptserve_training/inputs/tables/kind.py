"""How training reads, checks and shows the rows of a table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from conceptserve.bundle.manifest import TableSpec
from conceptserve.errors import InvalidInputError, listed
from conceptserve.inputs.rows import NO_CATEGORY, RowEncoder
from conceptserve.tables.cells import as_text
from conceptserve_training import progress
from conceptserve_training.data.concepts import match_columns
from conceptserve_training.data.dataset import Dataset, Example
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.inputs.kind import InputKind, OcclusionMaps, Place
from conceptserve_training.inputs.regions import Regions
from conceptserve_training.inputs.tables.columns import profile_table
from conceptserve_training.inputs.tables.owner_settings import with_owner_settings
from conceptserve_training.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn

    from conceptserve_training.networks.trunks import Trunk

_SEEN_VALUES = 32  # of each numeric column, stored in the manifest
_DATE_ORDERS = {"ymd": "", "dmy": " (day first)", "mdy": " (month first)"}


class TableKind(InputKind[TableSpec]):
    has_columns = True
    occluded_examples = 100
    card_text: ClassVar[Mapping[str, str]] = {
        "regions": "columns",
        "gradients": ", and gradients cover only numeric columns",
        "gallery": "Below each are the training rows that activate it most.",
        "occlusion": "Each concept is listed with the columns whose removal changes it most.",
    }

    def __init__(self, spec: TableSpec) -> None:
        super().__init__(spec)
        self.column_names = tuple(column.name for column in spec.columns)
        self._encoder = RowEncoder(spec)

    @staticmethod
    def infer_spec(train: Sequence[Example], recipe: Recipe, concepts: Sequence[str]) -> TableSpec:
        names = list(train[0].cells or ())
        without = match_columns(concepts, names) + match_columns(recipe.without, names, "without")
        for setting, column in recipe.roles.items():
            without += match_columns([column], names, setting)
        match_columns(list(recipe.types), names, "types")
        return with_owner_settings(profile_table(train, without, recipe), recipe)

    def encode(self, example: Example) -> np.ndarray:
        assert not isinstance(example.content, Path | np.ndarray | str)
        return self._encoder.from_row(example.content)[0]

    def describe(self, dataset: Dataset) -> None:
        from conceptserve_training.inputs.tables.suspect_columns import warn_of_suspect_columns

        columns = self.spec.columns
        if numeric := [
            column.name for column in columns if not (column.categories or column.dates)
        ]:
            names = listed(numeric, limit=30)
            progress.say(f"{len(numeric)} of {len(columns)} columns are numbers: {names}.")
        if units := [f"{column.name!r} in {column.unit}" for column in columns if column.unit]:
            progress.say(f"Amounts: {', '.join(units[:30])}.")
        if dates := [f"{c.name!r}{_DATE_ORDERS[c.dates]}" for c in columns if c.dates]:
            progress.say(f"Dates: {', '.join(dates[:30])}.")
        if coded := [column.name for column in columns if column.codes]:
            codes = sorted({code for column in columns for code in column.codes})
            progress.say(f"Special codes in {listed(coded)}: {', '.join(map(as_text, codes))}.")
        for column in [column for column in columns if column.categories][:30]:
            names = listed(column.categories, limit=6)
            progress.say(f"{column.name!r} has the categories {names}.")
        warn_of_suspect_columns(dataset, self.spec)

    @staticmethod
    def toy_cells(
        width: int, height: int, random: np.random.Generator, stem: Path
    ) -> dict[str, object]:
        return {
            "width": round(2 * width + random.normal(), 1),
            "height": round(2 * height + random.normal(), 1),
            "colour": random.choice(["red", "green", "blue"]),
        }

    def scaling(self) -> "nn.Module":
        from conceptserve_training.networks.scaling import TableScaling

        return TableScaling(self.spec)

    def trunk(self, recipe: Recipe) -> "Trunk":
        from conceptserve_training.networks.trunks import perceptron

        if (backbone := getattr(recipe, "backbone", "auto")) != "auto":
            raise InvalidInputError(
                f"backbone: got {backbone!r}, but the data is a table; leave it out"
            )
        return perceptron(self.spec, (128, 128))

    def synthetic_inputs(self, count: int, random: np.random.Generator) -> np.ndarray:
        columns = [
            random.integers(len(column.categories), size=count)
            if column.categories
            else random.normal(column.mean, column.scale, count)
            for column in self.spec.columns
        ]
        return np.stack(columns, axis=1).astype(np.float32)

    def exemplar_fields(self, example: Example, sha256: str, place: Place) -> dict[str, object]:
        features, filled_in = self._encoder.from_row(example.cells or {})
        row = {
            name: None if index in filled_in else self._encoder.read_back(features, index)
            for index, name in enumerate(self.column_names)
        }
        return {"row": row}

    def served_spec(self, train: DiskArray, replayed: Sequence[Example]) -> TableSpec:
        """Adds real values of each numeric column, which counterfactuals then choose among."""
        columns = []
        for index, column in enumerate(self.spec.columns):
            values = np.unique(train[:, index])
            # The mean replaced missing values.
            values = np.setdiff1d(values, np.array([column.mean, *column.codes], np.float32))
            picks = np.unique(np.linspace(0, len(values) - 1, _SEEN_VALUES).round().astype(int))
            is_numeric = len(values) and not column.categories
            seen = tuple(float(str(value)) for value in values[picks]) if is_numeric else ()
            columns.append(column.model_copy(update={"seen": seen}))
        return TableSpec(columns=tuple(columns))

    def regions(self, inputs: DiskArray, side: int) -> Regions:
        """A removed column is treated as a missing value."""
        columns = self.spec.columns
        return Regions(
            index=np.arange(len(columns)),
            blank=np.array([NO_CATEGORY if c.categories else c.mean for c in columns], np.float32),
            continuous=np.array([not column.categories for column in columns]),
            units=np.array([column.scale for column in columns]),
            noise=0.05,
        )

    def summarise_occlusion(self, changes: np.ndarray) -> tuple[OcclusionMaps, dict[str, float]]:
        shares = changes.sum(0) / (changes.sum() or 1)
        return [], {self.column_names[i]: float(shares[i]) for i in (-shares).argsort()[:3]}
