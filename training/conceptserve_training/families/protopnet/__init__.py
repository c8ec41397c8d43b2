"""The prototypical part network: for objects, for defects, or for phrases of a text."""

from conceptserve_training.families.protopnet.objects import ProtoPNet
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe

__all__ = ["ProtoPNet", "ProtoPNetRecipe"]
