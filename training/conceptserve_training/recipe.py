"""Training settings. Each family adds its own to these, and all have defaults."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conceptserve.errors import InvalidInputError, listed, quoted


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    seed: int = Field(default=0, ge=0, lt=2**32)
    val_fraction: float = Field(default=0.15, gt=0, lt=0.5)
    test_fraction: float = Field(default=0.15, ge=0, lt=0.5)
    image_size: int | None = Field(default=None, ge=8)
    augmentation: Literal["auto", "photo", "shift", "none"] = "auto"
    cached_views: int = Field(default=1, ge=0)

    @classmethod
    def from_settings(
        cls, file: str | os.PathLike[str] | None, settings: Mapping[str, object]
    ) -> Self:
        """Settings override the TOML file, which overrides the defaults."""
        try:
            stored = tomllib.loads(Path(file).read_text(encoding="utf-8-sig")) if file else {}
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"can't read the recipe {file} as TOML: {error}") from error
        try:
            return cls.model_validate(stored | dict(settings))
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                raise InvalidInputError(
                    f"got the setting {quoted(key)}; "
                    f"expected one of this family's: {listed(cls.model_fields, key, limit=4)}"
                ) from None
            expected = first["msg"].replace("Input should be", "expected")
            raise InvalidInputError(f"{key}: got {quoted(first['input'])}; {expected}") from None
