"""The prototypical part network: for objects, or with a normal class, for defects."""

from conceptserve_training.families.protopnet.objects import ProtoPNet
from conceptserve_training.families.protopnet.recipe import ProtoPNetRecipe

__all__ = ["ProtoPNet", "ProtoPNetRecipe"]
