"""Finding which concepts of a retrained model are those of the model before it."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import CENTROIDS_FILE, Manifest
from conceptserve.bundle.reading import Bundle
from conceptserve.tables.cells import canonical
from conceptserve_training.data.dataset import Encoded
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.revise.kept_names import trained_name
from conceptserve_training.revise.likeness import likeness
from conceptserve_training.targets.target import Target

Identity = tuple[Hashable, str]  # what a concept is about, and which of its values it stands for


class Matches(NamedTuple):
    old_ids: dict[int, int]  # by the new id of each concept that survived
    off: set[int]  # the new ids to disable


def match_concepts(old: Bundle, new: Bundle, train: Encoded, target: Target) -> Matches:
    """`train` is the new model's training split."""
    before, after = _identities(old.manifest), _identities(new.manifest)
    is_off = [concept.disabled for concept in old.manifest.concepts]
    known = {identity: index for index, identity in before.items() if identity}
    old_ids = {j: known.pop(one) for j, one in after.items() if one and one in known}
    off = {j for j, i in old_ids.items() if is_off[i]}

    # A column or a named concept that was disabled as a whole stays so when it gains a value.
    states = defaultdict(list)
    for i, identity in before.items():
        states[identity and identity[0]].append(is_off[i])
    off |= {j for j, one in after.items() if one and all(states.get(one[0], [False]))}

    learned = [[index for index, one in own.items() if not one] for own in (before, after)]
    if all(learned):
        scores = np.zeros((len(is_off), len(after)))
        scores[np.ix_(*learned)] = likeness(old, new, train, target)[np.ix_(*learned)]
        is_on = ~np.array(is_off)
        # Several may resemble only disabled ones. Each is disabled, whether or not it gets an id.
        off |= set(np.flatnonzero(scores.any(0) & ~scores[is_on].any(0)).tolist())
        lay_on_a_mark = np.array([concept.disabled for concept in new.manifest.concepts])
        scores[np.ix_(is_on, lay_on_a_mark)] = 0
        old_ids |= _best_first(scores)
        off |= {j for j, i in old_ids.items() if is_off[i]}
    return Matches(old_ids, off)


def _best_first(scores: np.ndarray) -> dict[int, int]:
    """One-to-one. The best total could give a concept its second choice, and the wrong name."""
    rows, columns = np.nonzero(scores)
    order = np.argsort(-scores[rows, columns], kind="stable")
    found: dict[int, int] = {}
    taken = set()
    for i, j in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if i not in taken and j not in found:
            found[j] = i
            taken.add(i)
    return found


def _identities(manifest: Manifest) -> dict[int, Identity | None]:
    """By id. None for a concept that training found, which only its responses identify."""
    columns = input_kind(manifest.input).column_names
    named = {index: one.name for one in manifest.named_concepts for index in one.concepts}
    found: dict[int, Identity | None] = {}
    for index, concept in enumerate(manifest.concepts):
        subject: Hashable = None
        if concept.gone:
            continue
        if index in named:
            subject = ("named", canonical(trained_name(manifest, named[index])))
        elif concept.columns and manifest.term_order == "contribution":
            subject = ("columns", frozenset(canonical(columns[i]) for i in concept.columns))
        elif CENTROIDS_FILE in manifest.files:
            subject = ("class", canonical(manifest.classes[index]))
        elif concept.group in manifest.always_shown:
            subject = ("group", concept.group)
        found[index] = (subject, canonical(concept.category)) if subject else None
    return found
