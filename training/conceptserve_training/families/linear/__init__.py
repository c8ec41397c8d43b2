"""Linear models: on a table's columns, or on a text's words and word pairs."""

from conceptserve_training.families.linear.columns import Linear
from conceptserve_training.families.linear.recipe import LinearRecipe

__all__ = ["Linear", "LinearRecipe"]
