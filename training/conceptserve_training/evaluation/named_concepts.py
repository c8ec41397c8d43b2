"""Named concepts: describing them for a manifest, and reading their labels from data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import ConceptSpec, Manifest, NamedConceptSpec
from conceptserve.explain.beliefs import nearest_value
from conceptserve_training.data.concepts import MISSING, NamedConcept, Vocabulary
from conceptserve_training.data.dataset import Encoded

_NO_AND_YES = ("no", "yes")


class Labelled(NamedTuple):
    activations: np.ndarray  # examples × concepts
    labels: np.ndarray  # examples × named concepts: the index of each one's value, or MISSING


def describe_named_concepts(
    vocabulary: Vocabulary, concepts: Sequence[ConceptSpec], train: Labelled, val: Labelled
) -> tuple[NamedConceptSpec, ...]:
    """Describes those that have a term. A term matches by its group, or else by its name."""
    described = []
    for index, named in enumerate(vocabulary.concepts):
        ids = [i for i, term in enumerate(concepts) if (term.group or term.name) == named.name]
        if not ids:
            continue
        values, terms = named.values or _NO_AND_YES, [concepts[i] for i in ids]
        if terms[0].measure in ("probability", "presence"):
            has = np.array([[(term.category or "yes") == v for term in terms] for v in values])
            settings = has - np.array([term.offset for term in terms])
        else:  # an axis is unbounded, so each value maps to the mean activation of its examples
            members = train.labels[:, index] == np.arange(len(values))[:, None]
            settings = members @ train.activations[:, ids] / members.sum(1)[:, None].clip(min=1)

        known = val.labels[:, index] != MISSING
        guesses = nearest_value(settings, val.activations[known][:, ids])
        counts = np.zeros((len(values), len(values)))
        np.add.at(counts, (guesses, val.labels[known, index]), 1)
        confusion = (counts + 1 / len(values)) / (counts.sum(1, keepdims=True) + 1)
        by_class = tuple(row[index] for row in vocabulary.by_class)
        column = "" if by_class else named.name
        if vocabulary.model_labelled:  # each phrase has a tie of its own
            column, by_class = named.column, () if set(by_class) == {MISSING} else by_class
        described.append(
            NamedConceptSpec(
                name=named.name,
                values=values,
                concepts=tuple(ids),
                activations=settings.tolist(),
                confusion=() if terms[0].measure == "probability" else confusion.round(4).tolist(),
                accuracy=float(counts.trace() / counts.sum()) if known.any() else None,
                column=column,
                by_class=by_class,
                yes_values=named.yes_values,
            )
        )
    return tuple(described)


def is_model_labelled(manifest: Manifest, named: NamedConceptSpec) -> bool:
    return manifest.concepts[named.concepts[0]].model_labelled


def concept_labels(manifest: Manifest, data: Encoded) -> np.ndarray:
    """Examples × the manifest's named concepts: the index of each one's value, or MISSING."""
    labels = np.full((len(data), len(manifest.named_concepts)), MISSING)
    for index, named in enumerate(manifest.named_concepts):
        if named.by_class:
            labels[:, index] = np.take(named.by_class, data.labels)
        elif is_model_labelled(manifest, named):
            phrase = NamedConcept(name=named.name, column=named.column, yes_values=named.yes_values)
            labels[:, index] = phrase.tied_labels(data.examples)
        else:
            values = () if named.values == _NO_AND_YES else named.values
            cells = [(example.cells or {}).get(named.column, "") for example in data.examples]
            labels[:, index] = NamedConcept(name=named.column, values=values).index(cells)
    return labels


def corrected(manifest: Manifest, activations: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Examples × concepts, with each named concept set to its label unless that is MISSING."""
    activations = activations.copy()
    for named, values in zip(manifest.named_concepts, labels.T, strict=True):
        rows = np.flatnonzero(values != MISSING)
        activations[rows[:, None], named.concepts] = np.array(named.activations)[values[rows]]
    return activations
