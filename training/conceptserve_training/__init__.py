"""Training and export. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conceptserve_training.checks import check_family
    from conceptserve_training.family import Evidence, Family, Stage
    from conceptserve_training.pipeline import export, train

__all__ = ["Evidence", "Family", "Stage", "check_family", "export", "train"]

_HOMES = {"check_family": "checks", "export": "pipeline", "train": "pipeline"}


def __getattr__(name: str) -> object:
    # On first use, so that `conceptserve evaluate` can read data sets without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'family')}"), name)
