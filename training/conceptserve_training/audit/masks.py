"""Whether the top term's box and map fall on the region that a picture's mask marks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from conceptserve.bundle.manifest import LOGITS, Manifest, PatchGrid
from conceptserve.errors import InvalidInputError
from conceptserve_training.audit.intervals import Estimate, estimate
from conceptserve_training.audit.steps import counted
from conceptserve_training.audit.subject import Subject
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.masks import find_masks, read_mask
from conceptserve_training.inputs.images.kind import open_example

Masks = Mapping[Path, Path]  # by picture

_RISK = 0.025  # on one side, as for a 95% interval
_CHECKED_FIRST = 20
_SHOWN = 12  # hits, and as many misses


@dataclass(frozen=True)
class Hits:
    """Among right answers for pictures with a region. Each chance is a mean over them."""

    examples: int
    box: Estimate  # how often the top box touches the region
    box_chance: float  # for the same box around a random cell
    box_above_chance: bool
    box_share: float  # of the picture
    peak: Estimate  # how often the middle of the map's best cell is in the region
    map: Estimate  # the share of the map's heat that lies on the region
    map_above_chance: bool
    region_share: float  # of the picture, which is the chance for the peak and the map


@dataclass(frozen=True)
class Shown:
    example: int  # its place in the audit's sample
    source: str
    label: str
    concept: int | None  # None if the answer has no terms
    cell: int | None
    hit: bool


@dataclass(frozen=True)
class MaskFigures:
    masked: int  # audited pictures that have a mask
    wrong: int  # of those, left out for a wrong answer
    empty: int  # of the rest, left out for having no region
    overall: Hits | None
    classes: dict[str, Hits]
    shown: list[Shown]


class Placement(NamedTuple):
    """Of one picture's top term."""

    box: bool
    box_chance: float
    box_share: float
    peak: bool
    map: float
    region_share: float


def match_masks(folder: Path, examples: Sequence[Example], manifest: Manifest) -> Masks:
    """Reads a few too, so that masks of the wrong kind are refused before the slow work."""
    if not manifest.patch_grid:
        raise InvalidInputError(
            f"--masks can't be used with {manifest.name!r}: this {manifest.family} gives no boxes "
            "to compare them with. Leave out --masks, or train a protopnet on pictures"
        )
    pairs = zip(examples, find_masks(folder, examples), strict=True)
    masked = [(example, mask) for example, mask in pairs if mask]
    for example, mask in masked[:: max(len(masked) // _CHECKED_FIRST, 1)]:
        read_mask(mask, open_example(example, at_least=1)[1])
    return {one.content: mask for one, mask in masked if isinstance(one.content, Path)}


def region_of(example: Example, masks: Masks) -> np.ndarray:
    assert isinstance(example.content, Path)
    return read_mask(masks[example.content], open_example(example, at_least=1)[1])


def measure_masks(subject: Subject, grid: PatchGrid, masks: Masks) -> MaskFigures:
    target, examples = subject.target, subject.data.examples
    masked = [
        i for i, e in enumerate(examples) if isinstance(e.content, Path) and e.content in masks
    ]
    credits = target.credits(subject.outputs[LOGITS], subject.labels)
    right = [i for i in masked if credits[i] == 1 or not target.has_probabilities]
    placed: dict[int, Placement] = {}
    for index in counted("audit: masks", right):
        if (region := region_of(examples[index], masks)).any():
            has_terms = subject.contributions[index].any()
            placed[index] = place(grid, subject.top_maps[index], region, bool(has_terms))
    by_class: dict[str, list[int]] = {}
    for index in placed:
        name = target.in_words(subject.labels[index]) if target.has_classes else ""
        by_class.setdefault(name, []).append(index)
    return MaskFigures(
        masked=len(masked),
        wrong=len(masked) - len(right),
        empty=len(right) - len(placed),
        overall=summarise(list(placed.values())) if placed else None,
        classes={
            name: summarise([placed[index] for index in by_class[name]])
            for name in target.classes
            if name in by_class
        },
        shown=_shown(subject, placed, list(by_class.values())) if subject.shows_data else [],
    )


def place(
    grid: PatchGrid, values: np.ndarray, region: np.ndarray, has_terms: bool = True
) -> Placement:
    """`values` is the map. An answer with no terms shows no box or map, so it misses."""
    height, width = region.shape
    totals = np.pad(region, ((1, 0), (1, 0))).cumsum(0, np.int32).cumsum(1, np.int32)

    def covered(window: int) -> np.ndarray:
        """Rows × columns: the region's share of the box of this width around each cell."""
        top, bottom = _spans(grid.rows, window, height)
        left, right = _spans(grid.columns, window, width)
        bands = totals[bottom] - totals[top]
        shares: np.ndarray = (bands[:, right] - bands[:, left]) / np.outer(
            bottom - top, right - left
        )
        return shares

    cell, touches = int(values.argmax()), covered(grid.window) > 0
    heat = (values - np.median(values)).clip(min=0) * has_terms  # as a reply's picture shows it
    row, column = divmod(cell, grid.columns)
    middle = int((row + 0.5) * height / grid.rows), int((column + 0.5) * width / grid.columns)
    return Placement(
        box=has_terms and bool(touches[row, column]),
        box_chance=float(touches.mean()),
        box_share=math.prod(grid.box(cell, (1, 1))[2:]),
        peak=has_terms and bool(region[middle]),
        map=float((heat * covered(1)).sum() / (heat.sum() or 1)),
        region_share=float(region.mean()),
    )


def summarise(placements: Sequence[Placement]) -> Hits:
    box, chances, box_shares, peak, heat, shares = map(np.array, zip(*placements, strict=True))
    # Both tests take each picture's own chance, since a scratch and a stain differ a hundredfold.
    by_luck = np.ones(1)  # the probability of each number of hits
    for chance in chances:
        by_luck = np.convolve(by_luck, (1 - chance, chance))
    gains = (heat - shares)[~np.isclose(heat, shares)]
    map_risk = stats.wilcoxon(gains, alternative="greater").pvalue if len(gains) else 1
    on_region = estimate(heat)
    if on_region.low is not None and on_region.high is not None:
        on_region = replace(on_region, low=max(on_region.low, 0.0), high=min(on_region.high, 1.0))
    return Hits(
        examples=len(box),
        box=estimate(box),
        box_chance=float(chances.mean()),
        box_above_chance=bool(by_luck[box.sum() :].sum() < _RISK),
        box_share=float(box_shares.mean()),
        peak=estimate(peak),
        map=on_region,
        map_above_chance=bool(map_risk < _RISK),
        region_share=float(shares.mean()),
    )


def _spans(cells: int, window: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one side, where each cell's box starts and ends. Each has at least one pixel."""
    first = np.arange(cells) - window // 2
    starts = (first.clip(min=0) * side / cells).round().clip(max=side - 1).astype(int)
    ends = ((first + window // 2 * 2 + 1).clip(max=cells) * side / cells).round().astype(int)
    return starts, np.maximum(ends, starts + 1)


def _shown(subject: Subject, placed: dict[int, Placement], classes: list[list[int]]) -> list[Shown]:
    """Takes from each class in turn, in the sample's random order."""
    shown = []
    for hit in (False, True):
        turns = zip_longest(*([i for i in own if placed[i].box == hit] for own in classes))
        for index in islice((i for turn in turns for i in turn if i is not None), _SHOWN):
            sizes = np.abs(subject.contributions[index])
            shown.append(
                Shown(
                    example=index,
                    source=Path(subject.data.examples[index].origin).name,
                    label=subject.target.in_words(subject.labels[index]),
                    concept=int(sizes.argmax()) if sizes.any() else None,
                    cell=int(subject.top_maps[index].argmax()) if sizes.any() else None,
                    hit=hit,
                )
            )
    return shown
