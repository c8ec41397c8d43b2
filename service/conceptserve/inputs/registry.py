"""The kinds of input, by the `kind` of a manifest's input."""

from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.reading import Bundle
from conceptserve.inputs.image_kind import ImageKind
from conceptserve.inputs.kind import InputKind
from conceptserve.inputs.raw import RawInput
from conceptserve.inputs.table_kind import TableKind
from conceptserve.inputs.text_kind import TextKind

INPUT_KINDS: dict[str, type[InputKind]] = {"image": ImageKind, "table": TableKind, "text": TextKind}


def input_kind(manifest: Manifest) -> InputKind:
    return INPUT_KINDS[manifest.input.kind](manifest)


def stored_examples(bundle: Bundle) -> list[RawInput]:
    """Validation examples, or random inputs if the bundle was exported without exemplars."""
    tensors = bundle.replay()[bundle.manifest.input.tensor_name]
    return list(map(input_kind(bundle.manifest).example, tensors))
