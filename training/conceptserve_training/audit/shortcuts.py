"""Finding tags, borders, rulers and text that go with a class, and whether the model leans on them.

Pasting alone would not tell, since a real defect also turns the answer when it is pasted. So a
candidate must first be the same, pixel for pixel, in pictures that otherwise differ. A model knows
its training pictures too well to be misled on them, so pasting finds little there.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage, stats

from conceptserve.bundle.manifest import LOGITS, PEAK_PATCHES, ImageSpec, PatchGrid
from conceptserve_training.audit.steps import counted
from conceptserve_training.audit.subject import Subject
from conceptserve_training.exporting.stored_marks import read_marks
from conceptserve_training.inputs.images.kind import open_example
from conceptserve_training.inputs.images.marks import Box, Mark, box_mask, patch_box
from conceptserve_training.inputs.images.shared_marks import FEWEST, POOL, find_shared_mark

Kind = Literal["tag", "border", "ruler", "text"]

_OTHERS = 24  # pictures of other classes, which show what is usual
_LOOKED_AT = 40  # pictures of the class, and as many of the others
_MORE_OFTEN = 3  # times, in its class than in the others
_CHANCE = 0.001
_TOP = 8  # a prototype's best matches
_FEWEST_PASTED = 20  # at any effort; fewer couldn't show a difference
_SHOWN = 4
_MOST = 3  # shortcuts; each costs a few dozen predictions


@dataclass(frozen=True)
class Place:
    example: int  # in the audit's sample
    source: str
    box: tuple[float, float, float, float]  # as shares of the picture's width and height


@dataclass(frozen=True)
class Shortcut:
    kind: Kind  # a guess from its shape
    label: str  # the class that it goes with
    share: float  # of that class's pictures in which it was recognised
    share_elsewhere: float
    pasted: int  # pictures of other classes, which weren't answered as `label`
    misled: int  # those of them that are with the mark on them
    misled_by_cover: int  # and with the same pixels taken from an ordinary picture instead
    misleads: bool  # whether that difference is more than chance
    prototypes: list[str]  # that lie on it
    ignored: bool  # whether `revise` has already dealt with it
    command: str  # that would, or "" if the model has no patches
    places: list[Place]


class _Search(NamedTuple):
    label: int
    pictures: np.ndarray  # the mark is sought in the first
    box: Box | None = None


def find_shortcuts(subject: Subject, data: Path) -> list[Shortcut] | None:
    """None for a model that doesn't classify pictures."""
    if not isinstance(subject.manifest.input, ImageSpec) or not subject.target.has_classes:
        return None
    inputs, labels, found = subject.data.inputs, subject.labels, list[tuple[Mark, Shortcut]]()
    for label, pictures, box in counted("audit: shortcuts", _searches(subject)):
        others = np.flatnonzero(labels != label)
        if len(found) == _MOST or len(others) < FEWEST:
            continue
        shared = find_shared_mark(list(inputs[pictures]), inputs[others[:_OTHERS]], FEWEST, box)
        if not shared or any(_same(shared.mark, mark) for mark, _ in found):
            continue
        # One ruler at two scales is two marks by its pixels, and a revision takes out both.
        kind = kind_of(shared.mark), subject.manifest.classes[label]
        if any((one.kind, one.label) == kind and not one.ignored for _, one in found):
            continue
        if shortcut := _examined(subject, data, shared.mark, label, pictures[shared.pictures]):
            found.append((shared.mark, shortcut))
    return [shortcut for _, shortcut in found]


def _searches(subject: Subject) -> list[_Search]:
    """Each class's surest pictures and each prototype's best matches, as many as can be afforded.

    A mark can sway a model although no prototype lies on it, so prototypes alone would miss some.
    """
    logits, labels, grid = subject.outputs[LOGITS], subject.labels, subject.manifest.patch_grid
    margins = (logits - logits.mean(1, keepdims=True))[np.arange(len(labels)), labels]
    order = np.argsort(-margins, kind="stable")
    surest = {label: order[labels[order] == label][:POOL] for label in dict.fromkeys(labels[order])}
    rounds = [
        [_Search(int(label), np.roll(own, -turn)) for label, own in surest.items()]
        for turn in range(3)
    ]
    by_prototype = []
    for concept in np.argsort(-np.abs(subject.contributions).max(0), kind="stable").tolist():
        if grid and subject.in_use[concept] and len(top := subject.nearest(concept, POOL)):
            cell = int(subject.outputs[PEAK_PATCHES][top[0], concept])
            box = patch_box(grid, cell, subject.manifest.input.shape)
            own = top[labels[top] == labels[top[0]]]
            by_prototype.append(_Search(int(labels[top[0]]), own, box))
    few = len(surest)
    searches = [*rounds[0], *by_prototype[:few], *rounds[1], *rounds[2], *by_prototype[few:]]
    searches = [one for one in searches if len(one.pictures) >= FEWEST]
    return searches[: max(subject.count(200, 60, quick=25, fewest=12), len(rounds[0]))]


def _same(mark: Mark, other: Mark) -> bool:
    return mark.is_part_of(other) or other.is_part_of(mark)


def _examined(
    subject: Subject, data: Path, mark: Mark, label: int, sources: np.ndarray
) -> Shortcut | None:
    """None if the other classes have the mark about as often."""
    inputs, labels, manifest = subject.data.inputs, subject.labels, subject.manifest
    own, others = (np.flatnonzero(one)[:_LOOKED_AT] for one in (labels == label, labels != label))
    masks = {int(index): mark.locate(inputs[index]) for index in {*own, *others, *sources}}
    hits = [sum(masks[index] is not None for index in some) for some in (own, others)]
    share, elsewhere = hits[0] / len(own), hits[1] / len(others)
    table = [[hits[0], len(own) - hits[0]], [hits[1], len(others) - hits[1]]]
    if share < _MORE_OFTEN * elsewhere or hits[0] < FEWEST:
        return None

    answers = subject.target.reply(subject.outputs[LOGITS])[0]
    hosts = [i for i in others.tolist() if masks[i] is None and answers[i] != label]
    hosts = hosts[: max(subject.count(40, 40, quick=30), _FEWEST_PASTED)]
    misled, by_cover = _turned(subject, mark, label, hosts)
    only = [int((misled & ~by_cover).sum()), int((by_cover & ~misled).sum())]
    misleads = only[0] >= 3 and only[0] > 3 * only[1]
    if not misleads and stats.fisher_exact(table, "greater").pvalue > _CHANCE:
        return None

    grid = manifest.patch_grid
    prototypes = list(_lying_on(subject, grid, mark)) if grid else []
    located = {index: mask for index in sources.tolist() if (mask := masks[index]) is not None}
    places = [_place(subject, index, mask) for index, mask in located.items()]
    return Shortcut(
        kind=kind_of(mark),
        label=manifest.classes[label],
        share=share,
        share_elsewhere=elsewhere,
        pasted=len(hosts),
        misled=int(misled.sum()),
        misled_by_cover=int(by_cover.sum()),
        misleads=misleads,
        prototypes=prototypes,
        ignored=any(_same(mark, one) for one in read_marks(subject.bundle)),
        command=_command(subject, data, prototypes, located) if grid else "",
        places=places[: _SHOWN if subject.shows_data else 0],
    )


def _turned(subject: Subject, mark: Mark, label: int, hosts: list[int]) -> np.ndarray:
    """2 × hosts: whether the answer becomes `label` with the mark, and with a cover of its shape.

    Covering a part of the subject can turn an answer by itself.
    """
    if not hosts:
        return np.zeros((2, 0), bool)
    pictures, random = subject.data.inputs[hosts], np.random.default_rng(0)
    marked, masks = map(np.stack, zip(*(mark.paste(one, random) for one in pictures), strict=True))
    turned = np.zeros((2, len(hosts)), bool)
    turned[0] = subject.target.reply(subject.run(marked)[LOGITS])[0] == label
    if turned[0].any():
        covered = np.where(masks[..., None], np.roll(pictures, 1, axis=0), pictures)
        turned[1] = subject.target.reply(subject.run(covered)[LOGITS])[0] == label
    return turned


def _lying_on(subject: Subject, grid: PatchGrid, mark: Mark) -> Iterator[str]:
    """The prototypes most of whose best matches have the mark at the middle of their box."""
    inputs, peaks, masks = subject.data.inputs, subject.outputs[PEAK_PATCHES], {}
    middle = grid.model_copy(update={"window": min(grid.window, 3)})
    for concept in np.flatnonzero(subject.in_use).tolist():
        on_it = []
        for index in subject.nearest(concept, _TOP).tolist():
            if index not in masks:
                masks[index] = mark.locate(inputs[index])
            if (mask := masks[index]) is not None:
                box = patch_box(middle, int(peaks[index, concept]), mask.shape)
                on_it.append(mask[box_mask(box, mask.shape)].any())
        if len(on_it) >= 3 and np.mean(on_it) > 0.7:
            yield subject.manifest.concepts[concept].name


def kind_of(mark: Mark) -> Kind:
    (_, _, width, height), (rows, columns) = mark.box, mark.mask.shape
    rim = np.ones((rows, columns), bool)
    rim[2:-2, 2:-2] = False
    if mark.mask[rim].mean() > 0.25:
        return "border"
    if mark.varies or mark.mask.sum() < 0.6 * width * height:  # the background shows through
        return "text"
    return "ruler" if max(width, height) > 2.2 * min(width, height) else "tag"


def _place(subject: Subject, example: int, mask: np.ndarray) -> Place:
    rows, columns = ndimage.find_objects(mask.astype(int))[0]
    box = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
    x, y, width, height = np.divide(box, mask.shape[::-1] * 2).round(3).tolist()
    return Place(example, Path(subject.data.examples[example].origin).name, (x, y, width, height))


def _command(
    subject: Subject, data: Path, prototypes: Sequence[str], located: dict[int, np.ndarray]
) -> str:
    """A region leads `revise` to this very mark, and it finds the prototypes on that by itself."""
    words = ["conceptserve", "revise", str(subject.bundle.path), str(data)]
    for index, mask in located.items():
        example = subject.data.examples[index]
        if subject.shows_data and isinstance(example.content, Path):
            size = open_example(example, at_least=1)[1]
            x, y, width, height = np.multiply(_place(subject, index, mask).box, size * 2).astype(
                int
            )
            return shlex.join([*words, "--region", f"{example.content}:{x},{y},{width},{height}"])
    if prototypes:
        return shlex.join([*words, "--prototype", prototypes[0]])
    return f"{shlex.join(words)} --region FILE:X,Y,WIDTH,HEIGHT"
