"""Turning labelled examples into a model's input tensors. Needs no torch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import InputSpec
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.runtime.cores import usable_cores
from conceptserve.tables.cells import parse_number
from conceptserve_training import progress
from conceptserve_training.data.concepts import Vocabulary, match_columns
from conceptserve_training.data.dataset import Dataset, Encoded, Example, Split
from conceptserve_training.data.disk_array import DiskArray
from conceptserve_training.data.problems import require_readable
from conceptserve_training.data.ragged_array import RaggedArray
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.targets.target import Target


def encode(examples: Sequence[Example], spec: InputSpec, target: Target) -> Encoded:
    return encode_splits({"train": examples}, spec, target).splits["train"]


def encode_splits(
    splits: Mapping[Split, Sequence[Example]],
    spec: InputSpec,
    target: Target,
    vocabulary: Vocabulary | None = None,
    weight_column: str | None = None,
) -> Dataset:
    """Reads every example, and reports all that can't be read in one error."""
    # The labels come first, so that an unknown class is refused before the slow decoding.
    labels = {name: target.encode(examples) for name, examples in splits.items()}
    weights = _weights(splits, weight_column) if weight_column else {}
    encoded, problems = {}, list[str]()
    for name, examples in splits.items():
        inputs, no_concepts = _decode(examples, spec, problems), np.empty((len(examples), 0), int)
        encoded[name] = Encoded(examples, inputs, labels[name], no_concepts, weights.get(name))
    require_readable(problems)
    dataset = Dataset(spec, target.classes, encoded)
    return vocabulary.add_labels(dataset) if vocabulary else dataset


def _weights(splits: Mapping[Split, Sequence[Example]], wanted: str) -> dict[Split, np.ndarray]:
    """Scaled so that the training split's average 1. A test split needs none."""
    weights = {}
    for name in (name for name in splits if name != "test"):
        examples = splits[name]
        column = match_columns([wanted], list(examples[0].cells or ()), "weights")[0]
        cells = [(example.cells or {})[column] for example in examples]
        weights[name] = own = np.array(list(map(parse_number, cells)), np.float64)
        for index in np.flatnonzero(~((own > 0) & (own < np.inf)))[:1].tolist():
            raise InvalidInputError(
                f"{examples[index].origin}: the weight {column!r} is {quoted(cells[index])}; "
                "expected a number above 0. Remove a row that shouldn't count"
            )
    return {name: own / weights["train"].mean() for name, own in weights.items()}


def _decode(examples: Sequence[Example], spec: InputSpec, problems: list[str]) -> DiskArray:
    """Appends a message to `problems` for each example that can't be read."""
    kind, ragged = input_kind(spec), list[np.ndarray]()
    inputs = DiskArray((0 if spec.varies_in_length else len(examples), *spec.shape), spec.dtype)

    def tensor_or_problem(example: Example) -> np.ndarray | str:
        try:
            return kind.encode(example)
        except InvalidInputError as error:
            file = example.content
            lacks_path = isinstance(file, Path) and str(file) not in f"{example.origin}{error}"
            return f"{example.origin}{f' ({file})' if lacks_path else ''}: {error}"

    has_files = bool(examples) and isinstance(examples[0].content, Path)
    with ThreadPoolExecutor(usable_cores()) as pool:
        # Threads help only with decoding files, which is slow and releases the GIL.
        each, size = (pool.map, 64) if has_files else (map, 4096)
        for rows in progress.batches("read", len(examples), size, quiet_under=5):
            block = list(each(tensor_or_problem, examples[rows]))
            problems += [one for one in block if isinstance(one, str)]
            if spec.varies_in_length:
                ragged += [one for one in block if not isinstance(one, str)]
            elif not problems:
                inputs[rows] = np.array(block)
    return RaggedArray.of(ragged, spec.dtype) if spec.varies_in_length else inputs
