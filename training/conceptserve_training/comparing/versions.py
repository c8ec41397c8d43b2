"""One version's answers to the compared examples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    LOGITS,
    PEAK_PATCHES,
    RELEVANCES,
    TOKEN_SPANS,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.predictor import Predictor
from conceptserve.runtime.devices import DeviceChoice, on_device
from conceptserve.runtime.sessions import Outputs
from conceptserve.tables.cells import canonical
from conceptserve_training import progress
from conceptserve_training.comparing.alignment import Judge
from conceptserve_training.data.dataset import Example
from conceptserve_training.evaluation.outputs import all_outputs
from conceptserve_training.inputs.encoding import encode
from conceptserve_training.inputs.registry import input_kind


class Version:
    """It keeps every example's logits, and all the outputs only for the rows in `sample`."""

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        judge: Judge,
        examples: Sequence[Example],
        sample: np.ndarray,
        device: DeviceChoice,
    ) -> None:
        self.name, self.bundle, self.manifest, self.judge = name, bundle, bundle.manifest, judge
        self.target, self.kind, self.sample = judge.target, input_kind(self.manifest.input), sample
        self.labels = judge.labels(examples)
        # Alone first, so that a missing column is reported once and not for every row.
        encode(examples[:1], self.manifest.input, judge.reader)
        self.data = encode(examples, self.manifest.input, judge.reader)
        self._predictor = on_device(device, bundle, lambda chosen: Predictor(bundle, chosen))
        logits = np.empty((len(examples), len(self.manifest.classes)))
        others, size = np.setdiff1d(np.arange(len(examples)), sample), self._predictor.max_batch
        self.outputs = self.run(sample, f"compare: {name}")
        logits[sample] = self.outputs[LOGITS]
        for part in progress.batches(f"compare: rest of {name}", len(others), size, quiet_under=2):
            logits[others[part]] = self.run(others[part])[LOGITS]
        self.logits, self.activations = judge.logits(logits), self.outputs[ACTIVATIONS]
        self.has_curves = self._predictor.shapes is not None
        self.in_use = (self.outputs[RELEVANCES] != 0).any((0, 1))
        if not self.manifest.fixed_relevances:  # it may only be silent on these examples
            self.in_use |= [not (one.disabled or one.gone) for one in self.manifest.concepts]

    def run(self, rows: np.ndarray, title: str = "") -> Outputs:
        def compute(some: np.ndarray) -> Outputs:
            return self._predictor.compute(self.data.inputs[some])

        return all_outputs(self._predictor, rows, title, compute)

    def relevances(self, outputs: Outputs, classes: np.ndarray) -> np.ndarray:
        """(N or 1) × these of the target's classes × concepts. A class that it lacks gets zeros."""
        places = self.judge.places[classes]
        found: np.ndarray = outputs[RELEVANCES][:, places] * (places >= 0)[:, None]
        return found

    def columns_of(self, concept: int) -> frozenset[str]:
        """Those that it stands for. A condition in a tree or a list of rules stands for none."""
        if self.manifest.term_order != "contribution":
            return frozenset()
        columns = self.manifest.concepts[concept].columns
        return frozenset(canonical(self.kind.column_names[index]) for index in columns)

    def evidence(self, concept: int, row: int, outputs: Outputs, place: int) -> str:
        """Where a concept lies in the example `row`, whose `outputs` are at `place`."""
        example, manifest = self.data.examples[row], self.manifest
        if columns := manifest.concepts[concept].columns:
            cells = {canonical(name): cell for name, cell in (example.cells or {}).items()}
            names = (self.kind.column_names[index] for index in columns)
            return ", ".join(f"{name}={cells.get(canonical(name), '')}" for name in names)
        if grid := manifest.patch_grid:
            x, y, width, height = grid.box(int(outputs[PEAK_PATCHES][place, concept]), (1, 1))
            return f"{x + width / 2:.0%} across, {y + height / 2:.0%} down"
        if manifest.has_spans and (text := self.kind.tokenized(example)):
            span = text.passage(*outputs[TOKEN_SPANS][place, concept].tolist())
            return text.text[slice(*span)] if span else ""
        return ""

    def stored_examples_among_these(self) -> int:
        """How many of the training examples that the bundle stores are among those compared."""
        concepts = self.manifest.concepts
        stored = {one.source_sha256 for concept in concepts for one in concept.exemplars}
        return len(stored.intersection(map(self.data.sha256, range(len(self.data)))))

    def input_text(self, row: int) -> str:
        content = self.data.examples[row].content
        if isinstance(content, Path | np.ndarray):
            return ""
        if isinstance(content, str):
            return content
        return ", ".join(f"{name}={cell}" for name, cell in content.items())

    def source(self, row: int) -> str:
        example = self.data.examples[row]
        return str(example.content) if isinstance(example.content, Path) else example.origin
