"""Giving a retrained model's concepts the names that they had, and new ones to the others."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from conceptserve.bundle.manifest import ConceptSpec, Manifest, NamedConceptSpec
from conceptserve.errors import listed
from conceptserve.tables.cells import canonical
from conceptserve_training import progress
from conceptserve_training.inputs.registry import input_kind

_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_RENAMED = re.compile(f"{_QUOTED} to {_QUOTED}")  # as `rename` records it
_NUMBER = re.compile(r"(?<= #)\d+$|(?<=^prototype )\d+|(?<=^concept )\d+")


class Names(NamedTuple):
    concepts: list[ConceptSpec]  # in the new model's own order
    named_concepts: tuple[NamedConceptSpec, ...]
    renamed: dict[str, str]  # by the name from training: those that someone had chosen


def trained_name(manifest: Manifest, name: str) -> str:
    """What training called the concept or group that now has this name."""
    for change in reversed(manifest.provenance.changes):
        if change.startswith("renamed "):
            pairs = (map(ast.literal_eval, pair) for pair in _RENAMED.findall(change))
            name = {after: before for before, after in pairs}.get(name, name)
    return name


def kept_names(
    old: Manifest, new: Manifest, old_ids: Mapping[int, int], places: Sequence[int]
) -> Names:
    """`old_ids` has the survivors, and `places` has the id that each new concept will get."""
    labelled = {index for one in new.named_concepts for index in one.concepts}
    numbered = {
        index
        for index, one in enumerate(new.concepts)
        if not (one.columns or index in labelled) and _NUMBER.search(one.name)
    }
    wanted = _wanted_names(old, new, old_ids, labelled, numbered)
    taken = {canonical(name) for name in (*wanted.values(), *(one.name for one in old.concepts))}
    sizes, concepts, renamed = Counter(one.group for one in old.concepts), [], {}
    for index, concept in enumerate(new.concepts):
        name, group = wanted.get(concept.name, concept.name), concept.group
        is_model_labelled = concept.model_labelled
        if index in labelled:  # any other group is a class or a column, which is never renamed
            group = wanted.get(group, group)
        elif index in old_ids:
            is_model_labelled = old.concepts[old_ids[index]].model_labelled
        elif index in numbered:  # its number must not suggest that it is an earlier concept
            start = sizes[group] + 1 if group else places[index]
            name = next(one for one in _renumbered(name, start) if canonical(one) not in taken)
            taken.add(canonical(name))
        if index not in numbered and name not in (concept.name, f"{group}={concept.category}"):
            renamed[concept.name] = name
        update = {"name": name, "group": group, "model_labelled": is_model_labelled}
        concepts.append(concept.model_copy(update=update))
    named = new.named_concepts
    renamed |= {one.name: wanted[one.name] for one in named if one.name in wanted}
    named = tuple(one.model_copy(update={"name": wanted.get(one.name, one.name)}) for one in named)
    return Names(concepts, named, renamed)


def _wanted_names(
    old: Manifest, new: Manifest, old_ids: Mapping[int, int], labelled: set[int], numbered: set[int]
) -> dict[str, str]:
    """By the names that training gave the new concepts and their groups."""
    wanted = _chosen_groups(old, new, old_ids)
    for index, concept in enumerate(new.concepts):
        if index in labelled and concept.group in wanted:
            wanted[concept.name] = f"{wanted[concept.group]}={concept.category}"
        if index in old_ids:
            name = old.concepts[old_ids[index]].name
            # A condition's own name states its threshold, which may have moved a little.
            if index in numbered or trained_name(old, name) != name:
                wanted[concept.name] = name

    # Interventions look names up, so a column or a concept that is new to the data keeps its own.
    fixed = [one.name for index, one in enumerate(new.concepts) if index not in numbered]
    fixed += [one.name for one in new.named_concepts]
    while clashes := _clashes(wanted, fixed, input_kind(new.input).column_names):
        progress.warn(
            f"Can't keep the name {listed([wanted.pop(name) for name in clashes])}: the new data "
            "has a column or a concept that is called so. Choose another with `rename`."
        )
    return wanted


def _chosen_groups(old: Manifest, new: Manifest, old_ids: Mapping[int, int]) -> dict[str, str]:
    """By their names from training, the named concepts that had been renamed."""
    names = {index: one.name for one in old.named_concepts for index in one.concepts}
    return {
        one.name: name
        for one in new.named_concepts
        for index in one.concepts
        if (name := names.get(old_ids.get(index, -1))) and trained_name(old, name) != name
    }


def _clashes(wanted: Mapping[str, str], fixed: Sequence[str], columns: Sequence[str]) -> list[str]:
    staying = {canonical(name) for name in (*columns, *(n for n in fixed if n not in wanted))}
    return [own for own, name in wanted.items() if canonical(name) in staying - {canonical(own)}]


def _renumbered(name: str, start: int) -> Iterator[str]:
    return (_NUMBER.sub(str(number), name, count=1) for number in count(start))
