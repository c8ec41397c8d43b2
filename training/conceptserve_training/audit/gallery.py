"""Each concept's weight and nearest examples, and whether it is duplicated, dead or at a border."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conceptserve.bundle.manifest import PEAK_PATCHES, RELEVANCES
from conceptserve_training.audit.subject import Subject

TOP_PATCHES = 10

_SHOWN = 3
_MIN_EXAMPLES = 20  # with fewer, neither a correlation nor a lack of change means much
_SAME_ACTIVATIONS = 0.99  # correlation
_SAME_PLACE = 0.9  # the share of examples with the same best patch
_ON_BORDER = 0.8  # of a prototype's top patches
_MIN_MATCHES = 5  # for a prototype that finds nothing in the other examples
_DEAD_SPREAD = 1e-3  # of the largest spread of any activation


@dataclass(frozen=True)
class Match:
    example: int  # its place in the audit's sample
    source: str
    label: str
    activation: float
    cell: int | None  # in the patch grid, row by row


@dataclass(frozen=True)
class Entry:
    id: int
    name: str
    weight: float  # its share of all absolute contributions
    importance: float | None  # as the bundle stores it
    favours: str | None  # what a higher activation speaks for; None if it has no relevance
    disabled: bool
    dead: bool
    border: bool
    duplicate_of: int | None
    nearest: list[Match]


@dataclass(frozen=True)
class Gallery:
    in_use: int
    dead: int
    border: int
    duplicates: int
    entries: list[Entry]


def build_gallery(subject: Subject) -> Gallery:
    manifest, peaks = subject.manifest, subject.outputs.get(PEAK_PATCHES)
    sizes = np.abs(subject.contributions).sum(0, np.float64)
    relevances = subject.outputs[RELEVANCES].mean(0)
    dead = _dead(subject)
    originals = _originals(subject, subject.in_use & ~dead)
    entries = []
    for index, concept in enumerate(manifest.concepts):
        top, in_use = subject.nearest(index, TOP_PATCHES), bool(subject.in_use[index])
        nearest = [
            Match(
                example=example,
                source=Path(subject.data.examples[example].origin).name,
                label=subject.target.in_words(subject.labels[example]),
                activation=float(subject.activations[example, index]),
                cell=None if peaks is None else int(peaks[example, index]),
            )
            for example in top[: _SHOWN if subject.shows_data else 0].tolist()
        ]
        entries.append(
            Entry(
                id=index,
                name=concept.name,
                weight=float(sizes[index] / (sizes.sum() or 1)),
                importance=concept.importance,
                favours=subject.target.favoured(relevances[:, index]) if in_use else None,
                disabled=concept.disabled,
                dead=bool(dead[index]),
                border=in_use and peaks is not None and _on_border(subject, peaks[top, index]),
                duplicate_of=originals.get(index),
                nearest=nearest,
            )
        )
    borders = sum(entry.border for entry in entries)
    return Gallery(int(subject.in_use.sum()), int(dead.sum()), borders, len(originals), entries)


def _dead(subject: Subject) -> np.ndarray:
    """Marks learned concepts that are used but nearly constant. Columns and rules aren't judged."""
    if subject.concepts_are_words:
        return np.zeros(len(subject.in_use), bool)
    spread = subject.activations.std(0)
    is_learned = np.array([not (one.columns or one.rule) for one in subject.manifest.concepts])
    constant = (spread <= _DEAD_SPREAD * spread.max()) & (len(subject.data) >= _MIN_EXAMPLES)
    # A defect's prototype should be silent on data without that defect.
    absent = set(subject.target.classes) - set(map(subject.target.in_words, subject.labels))
    is_absent = np.array([one.group in absent for one in subject.manifest.concepts])
    is_silent = is_absent & ~subject.found.any(0) & subject.target.has_classes
    dead: np.ndarray = constant & subject.in_use & is_learned & ~is_silent
    return dead


def _originals(subject: Subject, alive: np.ndarray) -> dict[int, int]:
    """For each duplicate, the earlier concept that it repeats."""
    manifest, peaks = subject.manifest, subject.outputs.get(PEAK_PATCHES)
    if manifest.term_order != "contribution" or len(subject.data) < _MIN_EXAMPLES:
        return {}  # a tree's nodes always correlate, and no two rules hold at once
    if subject.concepts_are_words:
        return {}
    centred = (subject.activations - subject.activations.mean(0)) * alive
    units = centred / np.linalg.norm(centred, axis=0).clip(min=1e-30)
    originals: dict[int, int] = {}
    for later, earlier in np.argwhere(np.tril(units.T @ units > _SAME_ACTIVATIONS, -1)).tolist():
        if later in originals or earlier in originals:
            continue
        found = subject.found[:, [later, earlier]].any(1)  # elsewhere a peak means nothing
        if not found.any():
            continue
        if peaks is None or (peaks[found, later] == peaks[found, earlier]).mean() >= _SAME_PLACE:
            originals[later] = earlier
    return originals


def _on_border(subject: Subject, cells: np.ndarray) -> bool:
    grid = subject.manifest.patch_grid
    if grid is None or min(grid.rows, grid.columns) < 6:  # a coarser grid is mostly border
        return False
    if len(cells) < min(_MIN_MATCHES, len(subject.data)):
        return False
    rows, columns = np.divmod(cells, grid.columns)
    outer = np.isin(rows, (0, grid.rows - 1)) | np.isin(columns, (0, grid.columns - 1))
    return bool(outer.mean() >= _ON_BORDER)
