"""The kinds of input. A new one is a subclass of InputKind and an entry in KINDS."""

from typing import Any

from conceptserve.bundle.manifest import InputSpec
from conceptserve_training.inputs.images.kind import ImageKind
from conceptserve_training.inputs.kind import InputKind
from conceptserve_training.inputs.tables.kind import TableKind
from conceptserve_training.inputs.texts.kind import TextKind

KINDS: dict[str, type[InputKind[Any]]] = {"image": ImageKind, "table": TableKind, "text": TextKind}


def input_kind(spec: InputSpec) -> InputKind[InputSpec]:
    return KINDS[spec.kind](spec)
