"""A model from the checkpoint that describes it."""

from pathlib import Path

from conceptserve.errors import InvalidInputError
from conceptserve_training.checkpoint import Checkpoint, load_weights, read_checkpoint
from conceptserve_training.data.splits import Dataset
from conceptserve_training.families import find_family
from conceptserve_training.families.cbm import Cbm
from conceptserve_training.family import Family, Task


def rebuild(stored: Checkpoint, family: type[Family] | None = None) -> Family:
    """Without its weights."""
    family_type = find_family(family or stored.family)
    task = Task(
        spec=stored.input,
        classes=stored.classes,
        examples=stored.examples,
        vocabulary=stored.vocabulary,
        concept_model=rebuild(stored.concept_model) if stored.concept_model else None,
    )
    return family_type(task, family_type.recipe_type.from_settings(stored.recipe))


def load_concept_model(path: Path) -> tuple[Checkpoint, Family]:
    stored = read_checkpoint(path)
    if stored.family != Cbm.name:
        raise InvalidInputError(
            f"--concepts-from: {path} holds a {stored.family}; expected a cbm's checkpoint"
        )
    model = rebuild(stored)
    load_weights(path, model)
    return stored, model


def has_same_splits(dataset: Dataset, stored: Checkpoint) -> bool:
    assert stored.vocabulary is not None
    return (
        dataset.classes == stored.classes
        and dataset.with_concepts(stored.vocabulary).sha256() == stored.data_sha256
    )
