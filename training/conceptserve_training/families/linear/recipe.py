"""The settings of a linear model."""

from pydantic import Field

from conceptserve.bundle.manifest import optional
from conceptserve_training.recipe import Recipe


class LinearRecipe(Recipe):
    sparsity: float | None = Field(default=None, ge=0)
    max_weights: int | None = Field(default=None, ge=1)
    max_words: int = optional(4000, ge=1)  # of a text model; a pair of words counts as one
