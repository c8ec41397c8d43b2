"""What the explorer needs to know about a version, beyond what GetModel says."""

import numpy as np

from conceptserve.bundle.manifest import ColumnSpec
from conceptserve.display.wording import class_word, column_titles
from conceptserve.inputs.raw import RawInput
from conceptserve.inputs.rows import cell_value
from conceptserve.predictor import Predictor
from conceptserve.protocol.json_form import as_document, to_bytes
from conceptserve.protocol.requests import input_message

_TRAINING_SAMPLES = 10


def details(predictor: Predictor) -> bytes:
    manifest = predictor.bundle.manifest
    shown = {"measure", "offset", "gain", "seen", "category"}
    concepts = [
        one.model_dump(include=shown) | {"columns": one.columns} for one in manifest.concepts
    ]
    titles = column_titles(manifest)
    columns = [
        {"title": titles.get(index, column.name), "range": _range(column)}
        for index, column in enumerate(predictor.kind.columns)
    ]
    return to_bytes(
        {
            "samples": _samples(predictor),
            "concepts": concepts,
            "columns": columns,
            "classWord": class_word(manifest),
        }
    )


def _range(column: ColumnSpec) -> list[object]:
    return [cell_value(column, np.float32(end)) for end in column.seen[:1] + column.seen[-1:]]


def _samples(predictor: Predictor) -> list[dict[str, object]]:
    """The bundle's validation examples, and then a training example of each of a few classes."""
    manifest = predictor.bundle.manifest
    real = [one for concept in manifest.concepts for one in concept.exemplars if not one.synthetic]
    samples: list[dict[str, object]] = []
    if real or predictor.kind.has_readable_noise:  # without exemplars, the samples are random
        source = "held out" if real else "made up"
        stored = map(input_message, map(predictor.kind.example, predictor.samples))
        samples += [{"input": as_document(one), "source": source} for one in stored]
    # Take each class's last exemplar: a prototype's first is its source, and matches too well.
    for label, one in list({one.label: one for one in real}.items())[:_TRAINING_SAMPLES]:
        image = predictor.exemplars.read(one.image) if one.image and predictor.exemplars else None
        text = RawInput("text", one.text) if one.text else None
        message = input_message(image or text or one.row or {})
        samples.append({"input": as_document(message), "source": "training", "label": label})
    return samples
