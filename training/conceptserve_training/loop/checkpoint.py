"""A trained model on disk: one safetensors file, with its description as JSON in the header."""

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from conceptserve.bundle.manifest import InputSpec, Record, TargetSpec, optional
from conceptserve.drafts import draft_in, remove_abandoned
from conceptserve.errors import InvalidInputError
from conceptserve.tables.table import NO_HINTS, Hints
from conceptserve_training.data.concepts import Vocabulary
from conceptserve_training.evaluation.curves import Epoch
from conceptserve_training.families import find_family
from conceptserve_training.family import Family, Task

FORMAT_VERSIONS = (1, 2)  # 2 has a target, an input or a setting that 1 lacks
_HEADER_KEY = "conceptserve"

Header = TypeVar("Header", bound=BaseModel)


class Checkpoint(Record):
    format_version: int = 1
    name: str
    family: str
    recipe: dict[str, JsonValue]
    input: InputSpec
    classes: tuple[str, ...]
    target: TargetSpec = optional(TargetSpec())
    label_column: str | None
    data: str  # the path that the data had during training
    data_sha256: str
    examples: int  # in the training split
    vocabulary: Vocabulary | None = None
    concept_model: "Checkpoint | None" = None  # its weights are among this model's
    hints: Hints = NO_HINTS  # for reading the data
    baseline: dict[str, float] = Field(default_factory=dict)  # the black box's metrics
    cross_validation: dict[str, float] = optional({})  # its metrics
    curves: tuple[Epoch, ...] = ()


def write_checkpoint(folder: Path, checkpoint: Checkpoint, model: Family) -> Path:
    """Writes NAME-N.safetensors, with the first N that is free."""
    with draft_in(folder) as draft:
        write_tensors(draft, model.state_dict(), {_HEADER_KEY: checkpoint.model_dump_json()})
        paths = (folder / f"{checkpoint.name}-{number}.safetensors" for number in count(1))
        return next(path for path in paths if _claim(path, draft))


def _claim(path: Path, draft: Path) -> bool:
    """Gives the draft this name, unless another run has taken it."""
    try:
        path.hardlink_to(draft)  # unlike a rename, this never replaces an existing file
    except OSError:
        if os.path.lexists(path):
            return False
        draft.rename(path)  # the file system has no hard links
    return True


def write_tensors(draft: Path, tensors: Mapping[str, Tensor], header: dict[str, str]) -> None:
    """Returns once the file is on the disk, so that it is complete when it is renamed."""
    remove_abandoned(draft.parent)
    with draft.open("wb") as file:
        file.write(save({k: t.cpu().contiguous().clone() for k, t in tensors.items()}, header))
        file.flush()
        os.fsync(file.fileno())


def read_header(path: Path, key: str, header_type: type[Header], problem: str) -> Header:
    """Raises InvalidInputError, saying `problem`, unless the file has such a header."""
    try:
        with safe_open(path, "pt") as file:
            return header_type.model_validate_json((file.metadata() or {})[key])
    except (OSError, SafetensorError, KeyError, ValidationError) as error:
        raise InvalidInputError(f"{path} {problem}") from error


def read_checkpoint(path: Path) -> Checkpoint:
    problem = "is not a checkpoint; expected a .safetensors file that `conceptserve train` wrote"
    checkpoint = read_header(path, _HEADER_KEY, Checkpoint, problem)
    if checkpoint.format_version not in FORMAT_VERSIONS:
        raise InvalidInputError(
            f"{path} has format_version {checkpoint.format_version}, and this release reads "
            f"up to {FORMAT_VERSIONS[-1]}; upgrade conceptserve"
        )
    return checkpoint


def rebuild(stored: Checkpoint, family: type[Family] | None = None) -> Family:
    """Builds the model that a checkpoint describes, without loading its weights."""
    family_type = find_family(family or stored.family)
    task = Task(
        spec=stored.input,
        classes=stored.classes,
        examples=stored.examples,
        target=stored.target,
        vocabulary=stored.vocabulary,
        concept_model=rebuild(stored.concept_model) if stored.concept_model else None,
    )
    return family_type(task, family_type.recipe_type.from_settings(stored.recipe))


def load_state(model: Family, stored: Mapping[str, Tensor], strict: bool = True) -> None:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in stored and stored[name].shape != tensor.shape:  # training may prune or grow it
            tensor.data = tensor.new_empty(stored[name].shape)
    model.load_state_dict(stored, strict)
