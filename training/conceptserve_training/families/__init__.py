"""The built-in families. A new one is a file here and an entry in FAMILIES."""

from conceptserve_training.families.protopnet import ProtoPNet
from conceptserve_training.families.senn import Senn
from conceptserve_training.family import Family

FAMILIES: dict[str, type[Family]] = {family.name: family for family in (ProtoPNet, Senn)}
