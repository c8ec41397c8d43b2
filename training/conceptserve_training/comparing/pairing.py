"""Finding which of the new version's concepts are the old one's."""

from typing import NamedTuple

import numpy as np

from conceptserve.bundle.manifest import Manifest
from conceptserve_training.comparing.versions import Version
from conceptserve_training.revise.matching import match_concepts

_IDENTICAL = 0.9999


class Pairing(NamedTuple):
    same: dict[int, int]  # by new id: the old concept that it is, whatever either is called
    namesakes: dict[int, int]  # by new id: the old concept that had its name


def pair_concepts(old: Version, new: Version) -> Pairing:
    ids = {one.name: i for i, one in enumerate(old.manifest.concepts) if not one.gone}
    kept = ((j, one.name) for j, one in enumerate(new.manifest.concepts) if not one.gone)
    namesakes = {j: ids[name] for j, name in kept if name in ids}
    if _are_words(old.manifest) and _are_words(new.manifest):
        return Pairing(namesakes, namesakes)
    # These come first, since responses can't tell apart two that are equal or never change.
    found = correlations(old, new, list(namesakes.values()), list(namesakes))
    same = {j: i for (j, i), r in zip(namesakes.items(), found, strict=True) if r >= _IDENTICAL}
    if len(same) < min(len(old.manifest.concepts), len(new.manifest.concepts)):
        matches = match_concepts(old.bundle, new.bundle, new.data, new.judge.reader).old_ids
        taken = set(same.values())
        same |= {j: i for j, i in matches.items() if j not in same and i not in taken}
    return Pairing(same, namesakes)


def correlations(old: Version, new: Version, before: list[int], after: list[int]) -> np.ndarray:
    """Of each pair's activations. Two that never change count as the same."""
    was, now = old.activations[:, before], new.activations[:, after]
    are_constant = (np.ptp(was, axis=0) == 0) & (np.ptp(now, axis=0) == 0)
    was, now = (one - one.mean(0, np.float64) for one in (was, now))
    sizes = np.linalg.norm(was, axis=0) * np.linalg.norm(now, axis=0)
    return np.where(are_constant, 1, (was * now).sum(0) / sizes.clip(min=1e-30))


def _are_words(manifest: Manifest) -> bool:
    are_present_or_not = all(one.measure == "presence" for one in manifest.concepts)
    return manifest.has_spans and are_present_or_not and not manifest.named_concepts
