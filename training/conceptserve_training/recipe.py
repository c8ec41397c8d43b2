"""Training settings. Each family adds its own to these, and every setting has a default."""

import difflib
import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from conceptserve.bundle.manifest import ImageSpec, TaskName, optional
from conceptserve.errors import InvalidInputError, listed, quoted

Augmentation = Literal["auto", "photo", "shift", "spin", "none"]
ColumnType = Literal["number", "category", "date", "dmy", "mdy"]
ByKind = Mapping[str, Mapping[str, object]]  # settings, by the kind of input

SMALL_IMAGE = 64  # pixels; a larger image is shrunk to this for a network trained from scratch
_Side = Annotated[int, Field(ge=8)]
_BUILT_IN = Path(__file__).with_name("recipes")


class Recipe(BaseModel):
    # The fields are hashed into the name of an unfinished run's file. So that earlier runs still
    # resume, never rename one, here or in a subclass, and make a new one `optional`.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
    # Changed defaults. A stored recipe that lacks one of these keys keeps the field's own default.
    for_new_runs: ClassVar[Mapping[str, object]] = {}
    for_kinds: ClassVar[ByKind] = {}  # a kind that is listed takes these defaults instead

    seed: int = Field(default=0, ge=0, lt=2**32)
    val_fraction: float = Field(default=0.15, gt=0, lt=0.5)
    test_fraction: float = Field(default=0.15, ge=0, lt=0.5)
    without: tuple[str, ...] = ()  # columns that aren't inputs
    image_size: _Side | tuple[_Side, _Side] | None = None  # a square's side, or width and height
    augmentation: Augmentation = "auto"
    cached_views: int = Field(default=1, ge=0)
    folds: int | None = optional(None, ge=0, le=20)  # of a cross-validation; 0 for none

    # How a table is read, and how its examples are split.
    sheet: str | None = optional(None)
    text: str | None = optional(None, min_length=1)  # the column that is the input
    types: dict[str, ColumnType] = optional({})
    missing: tuple[str, ...] | None = optional(None)
    group: str | None = optional(None)  # a column
    time: str | None = optional(None)  # a column
    group_copies: bool | None = optional(None)  # a new run sets it if its data has copies
    group_similar: bool | None = optional(None)  # likewise, if it has pictures of one object

    task: TaskName = optional("classification")
    positive: str | None = optional(None)
    threshold: float | None = optional(None, gt=0, lt=1)
    costs: tuple[PositiveFloat, PositiveFloat] | None = optional(None)  # a miss, a false alarm
    coverage: float = optional(0.9, ge=0.5, lt=1)
    weights: str | None = optional(None)  # a column

    # By column: what a counterfactual may change, and the words for a reason.
    fixed: tuple[str, ...] = optional(())
    directions: dict[str, Literal["up", "down"]] = optional({})
    reasons: dict[str, str] = optional({})

    @field_validator("folds")
    @classmethod
    def _has_two_folds(cls, folds: int | None) -> int | None:
        if folds == 1:
            raise PydanticCustomError("folds", "expected 2 or more, or 0 for no cross-validation")
        return folds

    @property
    def roles(self) -> dict[str, str]:
        """By setting: the columns that say how to train, and so are not inputs."""
        given = {"weights": self.weights, "group": self.group, "time": self.time}
        return {setting: column for setting, column in given.items() if column is not None}

    @property
    def given_size(self) -> tuple[int, int] | None:
        """The `image_size` as a width and a height."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    def image_spec(self, typical: ImageSpec) -> ImageSpec:
        """Chooses the model's input size for images of about the `typical` size."""
        if self.image_size is None and max(typical.height, typical.width) <= SMALL_IMAGE:
            return typical
        width, height = self.given_size or (SMALL_IMAGE, SMALL_IMAGE)
        return ImageSpec(height=height, width=width, channels=typical.channels)

    @classmethod
    def defaults_for(cls, kind: str) -> Mapping[str, object]:
        return cls.for_kinds.get(kind, cls.for_new_runs)

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(own := first.get("ctx", {}).get("error"), InvalidInputError):
                raise own from None
            key = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                near = difflib.get_close_matches(key.casefold(), cls.model_fields, n=1)
                fields = listed(cls.model_fields, limit=30)
                fix = f"did you mean {near[0]!r}?" if near else f"expected one of {fields}"
                raise InvalidInputError(f"got the setting {quoted(key)}; {fix}") from None
            expected = first["msg"].replace("Input should be", "expected")
            raise InvalidInputError(f"{key}: got {quoted(first['input'])}; {expected}") from None


class DescentRecipe(Recipe):
    """For a family with one long stage of gradient descent."""

    epochs: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=64, ge=1)
    learning_rate: float = Field(default=3e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)

    def epochs_for(self, examples: int, steps: int, most: int = 100) -> int:
        """The `epochs` setting or, if it is unset, enough epochs for about `steps` steps."""
        return self.epochs or min(math.ceil(steps * self.batch_size / examples), most)


def read_settings(file: Path) -> dict[str, object]:
    """Reads a TOML file, or the built-in recipe of that name."""
    if not file.is_file():
        built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
        if str(file) not in built_in:
            raise InvalidInputError(
                f"recipe: got {quoted(str(file))}; expected a TOML file that exists, or one of "
                f"{listed(built_in, str(file))}"
            )
        file = built_in[str(file)]
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"can't read the recipe {file} as TOML: {error}") from error
