"""The concepts of a revised prototype model: their ids in the graph, their names and exemplars."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BATCH_AXIS,
    PATCH_SIMILARITIES,
    ConceptSpec,
    Manifest,
    PatchGrid,
)
from conceptserve.bundle.reading import Bundle
from conceptserve_training.data.dataset import Grounding
from conceptserve_training.exporting.exemplars import ExemplarStore, read_exemplar_files
from conceptserve_training.exporting.graph_editing import append_steps
from conceptserve_training.grounding import EXEMPLARS_PER_CONCEPT
from conceptserve_training.revise.patch_graph import PatchGraph
from conceptserve_training.revise.picture_features import Pictures
from conceptserve_training.revise.prototype_editing import Matches, Patch
from conceptserve_training.targets.registry import target_for


def with_successors(concepts: Sequence[ConceptSpec], like: Sequence[int]) -> list[ConceptSpec]:
    """A new prototype has a new id and name, since the old ones meant something else."""
    everything = list(concepts)
    for old in (concepts[index] for index in like):
        taken = {concept.name for concept in everything}
        first = 1 + sum(concept.group == old.group for concept in everything)
        name = next(name for n in count(first) if (name := f"{old.group} #{n}") not in taken)
        everything.append(
            old.model_copy(update={"name": name, "model_labelled": False, "disabled": False})
        )
    return everything


def finish_maps(
    graph: PatchGraph,
    manifest: Manifest,
    grid: PatchGrid,
    detectors: Sequence[str],
    retired: Sequence[int],
    added: int,
) -> None:
    """Gives marked cells each map's lowest value, and the last `added` columns the next ids.

    A `retired` prototype's map becomes a constant, lower than any other.
    """
    columns, first_maps = graph.prototypes.shape[1], graph.first_maps
    total = len(manifest.concepts) + added
    idle = min((concept.lowest or 0) - concept.offset for concept in manifest.concepts)
    constants = {
        "added": np.arange(columns - added, columns),
        "is_retired": np.isin(np.arange(total), retired)[:, None, None],
        "idle": np.array(idle, np.float32),
        "first_cell": np.array([-grid.rows * grid.columns]),
        "end": np.array([np.iinfo(np.int64).max]),
        "tokens": np.array([1]),
        "plane": np.array([-1, 1, grid.rows, grid.columns]),
        "grid": np.array([2, 3]),
    }
    if first_maps == PATCH_SIMILARITIES:
        first_maps = f"$former_{first_maps}"
    steps = f"""
        $marked_tokens = Max({", ".join(detectors)})
        $marked_cells = Slice($marked_tokens, $first_cell, $end, $tokens)
        $marked = Reshape($marked_cells, $plane)
        $new_maps = Gather<axis = 1>({first_maps}, $added)
        $maps = Concat<axis = 1>($former_{PATCH_SIMILARITIES}, $new_maps)
        $lowest = ReduceMin($maps, $grid)
        $drops = Sub($lowest, $maps)
        $dropped = Mul($drops, $marked)
        $hidden = Add($maps, $dropped)
        {PATCH_SIMILARITIES} = Where($is_retired, $idle, $hidden)
        {ACTIVATIONS} = ReduceMax<keepdims = 0>({PATCH_SIMILARITIES}, $grid)"""
    shape = f"{BATCH_AXIS}, {total}"
    outputs = [
        f"float[{shape}] {ACTIVATIONS}",
        f"float[{shape}, {grid.rows}, {grid.columns}] {PATCH_SIMILARITIES}",
    ]
    graph.model = append_steps(graph.model, steps, constants, outputs)


def regrounded(
    old: Bundle,
    concepts: Sequence[ConceptSpec],
    train: Pictures,
    matches: Matches,
    sources: Mapping[int, Patch],
) -> tuple[list[ConceptSpec], dict[str, bytes]]:
    """With new ranges, and new exemplars for those in `sources`; and the exemplars' files."""
    manifest, updated = old.manifest, []
    target = target_for(manifest.target, manifest.classes)
    store = ExemplarStore(manifest.input, train.data, target, manifest.patch_grid)
    for index, concept in enumerate(concepts):
        best = matches.best[:, index]
        fields: dict[str, object] = {"seen": (float(best.min()), float(best.max()))}
        if concept.exemplars and (source := sources.get(index)):
            nearest = matches.top(index, EXEMPLARS_PER_CONCEPT)
            shown = [source, *(patch for patch in nearest if patch.picture != source.picture)]
            fields["exemplars"] = tuple(
                store.add(
                    Grounding(example=int(train.rows[i]), patch=cell, activation=float(best[i]))
                )
                for i, cell in shown[:EXEMPLARS_PER_CONCEPT]
            )
        updated.append(concept.model_copy(update=fields))
    files = read_exemplar_files(old) | store.files
    names = {one.image for concept in updated for one in concept.exemplars if one.image}
    return updated, {name: files[name] for name in names}
