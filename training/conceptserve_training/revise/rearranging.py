"""Moving a bundle's concepts to other ids, with empty places between them. No logit changes."""

from collections.abc import Sequence

import numpy as np
import onnx

from conceptserve.bundle.manifest import (
    ACTIVATIONS,
    BATCH_AXIS,
    MODEL_FILE,
    PATCH_SIMILARITIES,
    PROFILE_FILE,
    RELEVANCES,
    REPLAY_FILE,
    SHAPES_FILE,
    Manifest,
)
from conceptserve.bundle.reading import Bundle
from conceptserve.bundle.writing import Draft
from conceptserve_training.exporting.graph_editing import append_steps
from conceptserve_training.exporting.top_terms import add_top_terms


def rearrange(draft: Draft, bundle: Bundle, manifest: Manifest, places: Sequence[int]) -> int:
    """Rewrites the draft's copy of the bundle, and returns the manifest's `top_terms`.

    `places` has the id in `manifest` of each of the bundle's concepts.
    """
    sources = np.zeros(len(manifest.concepts), np.int64)
    sources[list(places)] = np.arange(len(places))
    is_used = np.isin(np.arange(len(sources)), places)
    idle = _idle_activation(bundle.manifest)

    def moved(array: np.ndarray, otherwise: float) -> np.ndarray:
        return np.where(is_used, array[..., sources], otherwise).astype(array.dtype)

    replay, profile = bundle.replay(), bundle.arrays(PROFILE_FILE)
    draft.write_arrays(REPLAY_FILE, replay | {ACTIVATIONS: moved(replay[ACTIVATIONS], idle)})
    idle_profile = {"mean": idle, "deviation": 1, "slices": 0}
    draft.write_arrays(PROFILE_FILE, {k: moved(profile[k], v) for k, v in idle_profile.items()})
    if SHAPES_FILE in bundle.manifest.files:
        parts = ((*key.partition("_"), array) for key, array in bundle.arrays(SHAPES_FILE).items())
        shapes = {f"{places[int(term)]}_{part}": array for term, _, part, array in parts}
        draft.write_arrays(SHAPES_FILE, shapes)

    count, rows = len(sources), 1 if manifest.fixed_relevances else BATCH_AXIS
    outputs = [
        f"float[{BATCH_AXIS}, {count}] {ACTIVATIONS}",
        f"float[{rows}, {len(manifest.classes)}, {count}] {RELEVANCES}",
    ]
    steps = f"""
        $activations = Gather<axis = 1>($former_{ACTIVATIONS}, $sources)
        {ACTIVATIONS} = Where($is_used, $activations, $idle)
        $relevances = Gather<axis = 2>($former_{RELEVANCES}, $sources)
        {RELEVANCES} = Where($is_used, $relevances, $zero)"""
    if grid := manifest.patch_grid:
        shape = f"{BATCH_AXIS}, {count}, {grid.rows}, {grid.columns}"
        outputs.append(f"float[{shape}] {PATCH_SIMILARITIES}")
        steps += f"""
            $maps = Gather<axis = 1>($former_{PATCH_SIMILARITIES}, $sources)
            {PATCH_SIMILARITIES} = Where($has_map, $maps, $idle)"""
    constants = {
        **{"sources": sources, "is_used": is_used, "has_map": is_used[:, None, None]},
        **{"idle": np.array(idle, np.float32), "zero": np.array(0, np.float32)},
    }
    model = append_steps(onnx.load(bundle.path / MODEL_FILE), steps, constants, outputs)
    onnx.save(model, draft.path / MODEL_FILE)
    return add_top_terms(draft.path / MODEL_FILE, manifest)


def _idle_activation(manifest: Manifest) -> float:
    """Among prototypes it is the lowest, since a disabled one hides the patches where it leads."""
    if not manifest.patch_grid:
        return 0.0
    return min(0.0, *((one.lowest or 0) - one.offset for one in manifest.concepts))
