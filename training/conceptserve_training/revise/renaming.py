"""Renaming concepts, as a model's next version. Needs no torch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import InvalidInputError, quoted
from conceptserve.tables.cells import canonical
from conceptserve_training.inputs.registry import input_kind
from conceptserve_training.revise.revisions import (
    draft_copy,
    find_concepts,
    model_folder,
    publish_revision,
)


def rename(
    bundle: Path, pairs: Sequence[tuple[str, str]], out: Path | None, labeller: str = ""
) -> Path:
    """Each pair is a name or id in the old version and a new name, so two names can be swapped.

    `labeller` is the model that chose the new names, if a person didn't.
    """
    old = open_bundle(bundle)
    manifest, folder = old.manifest, model_folder(old, out)
    concepts, named = list(manifest.concepts), list(manifest.named_concepts)
    changes, done = [], set[int]()
    for wanted, name in ((wanted, name.strip()) for wanted, name in pairs):
        if not name or not name.isprintable() or len(name) > 200:
            raise InvalidInputError(
                f"got the new name {quoted(name)}; expected one line of up to 200 characters"
            )
        ids = find_concepts(manifest, wanted)
        if done.intersection(ids):
            raise InvalidInputError(f"got {quoted(wanted)} a second time; expected each once")
        done.update(ids)
        first = manifest.concepts[ids[0]]
        is_group = canonical(wanted) not in (canonical(first.name), str(ids[0]))
        before = first.group if is_group else first.name
        whole = [i for i, n in enumerate(manifest.named_concepts) if n.name == before]
        if is_group and not whole:
            raise InvalidInputError(
                f"got {quoted(wanted)}, which is a class or a column; expected one of its "
                f"concepts, such as {first.name!r}"
            )
        for index in whole:
            named[index] = named[index].model_copy(update={"name": name})
        for index in ids:
            concept = concepts[index]
            update: dict[str, object] = {"name": name}
            if is_group:  # a term that was already renamed keeps its name
                usual = concept.name == f"{before}={concept.category}"
                own = f"{name}={concept.category}" if usual else concept.name
                update = {"name": own, "group": name}
            if not any(index in one.concepts for one in named):  # else its training labels decide
                update["model_labelled"] = bool(labeller)
            concepts[index] = concept.model_copy(update=update)
        changes.append(f"{before!r} to {name!r}")

    # Concepts, named concepts and columns need distinct names, as interventions look them up.
    taken = Counter(canonical(concept.name) for concept in concepts)
    taken.update(canonical(n.name) for n in named if concepts[n.concepts[0]].group == n.name)
    columns = input_kind(manifest.input).column_names
    own_names = {(one.column, canonical(one.name)) for one in concepts if one.paired_column is None}
    taken.update(
        canonical(column)
        for index, column in enumerate(columns)
        if (index, canonical(column)) not in own_names
    )
    for name in [*(name for _, name in pairs), *(concepts[index].name for index in done)]:
        if taken[canonical(name)] > 1:
            raise InvalidInputError(
                f"got the new name {quoted(name)}, which {old.name!r} would then have twice; "
                "expected a different one"
            )
    change = f"renamed {', '.join(changes)} in version {old.version}"
    change += f", as {labeller} suggested" if labeller else ""
    fields = {"concepts": tuple(concepts), "named_concepts": tuple(named)}
    with draft_copy(old, folder) as draft:
        return publish_revision(draft, old, change, **fields)
