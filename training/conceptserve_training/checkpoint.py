"""A trained model on disk: one safetensors file, with its description as JSON in the header."""

import uuid
from pathlib import Path

from pydantic import Field, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from conceptserve.bundle.manifest import InputSpec, Record
from conceptserve.errors import InvalidInputError
from conceptserve_training.data.concepts import Vocabulary
from conceptserve_training.family import Family

FORMAT_VERSION = 1
_HEADER_KEY = "conceptserve"


class Checkpoint(Record):
    format_version: int = FORMAT_VERSION
    name: str
    family: str
    recipe: dict[str, JsonValue]
    input: InputSpec
    classes: tuple[str, ...]
    label_column: str | None
    data: str  # where the data was
    data_sha256: str
    examples: int  # in the training split
    vocabulary: Vocabulary | None = None
    concept_model: "Checkpoint | None" = None  # its weights are among this model's
    baseline: dict[str, float] = Field(
        default_factory=dict
    )  # the black box's accuracy, by metric name


def write_checkpoint(folder: Path, checkpoint: Checkpoint, model: Family) -> Path:
    """Writes NAME-N.safetensors, with the first N that is free."""
    tensors = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    aside = folder / f".{uuid.uuid4().hex}"
    try:
        aside.write_bytes(save(tensors, {_HEADER_KEY: checkpoint.model_dump_json()}))
        number = 1
        while (path := folder / f"{checkpoint.name}-{number}.safetensors").exists():
            number += 1
        return aside.rename(path)
    finally:
        aside.unlink(missing_ok=True)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            checkpoint = Checkpoint.model_validate_json((file.metadata() or {})[_HEADER_KEY])
    except (OSError, SafetensorError, KeyError, ValidationError) as error:
        raise InvalidInputError(
            f"{path} is not a checkpoint; expected a .safetensors file that "
            "`conceptserve train` wrote"
        ) from error
    if checkpoint.format_version != FORMAT_VERSION:
        raise InvalidInputError(
            f"{path} has format_version {checkpoint.format_version}, and this release reads "
            f"{FORMAT_VERSION}; upgrade conceptserve"
        )
    return checkpoint


def load_weights(path: Path, model: Family) -> None:
    stored = load_file(path)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in stored and stored[name].shape != tensor.shape:  # pruned in training
            tensor.data = tensor.new_empty(stored[name].shape)
    model.load_state_dict(stored)
