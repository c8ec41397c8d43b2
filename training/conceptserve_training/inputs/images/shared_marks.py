"""Finding a mark from the pictures that have it.

Two photos of one kind of thing are never the same pixel for pixel. So sharp edges that several
otherwise different pictures share, with the same colours, were most likely put there.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from conceptserve_training.inputs.images.captions import find_caption
from conceptserve_training.inputs.images.marks import (
    SMALL_SIDE,
    Box,
    Mark,
    Searched,
    box_mask,
    correlations,
    edges,
)

POOL = 20  # pictures that are worth searching; some will have the mark at the same scale
FEWEST = 5  # pictures that must share a mark; fewer could agree by chance

_GROUP = 6  # the pictures that are compared, if there are that many
_CORNERS = 12  # of a picture, that are sought in the others
_FITS = 0.65  # the correlation of a corner's edges with those in another picture
_SHARP = 12  # grey levels a pixel
_SAME_WAY = 0.9  # the cosine between two edges' directions
_SAME_COLOUR = 10  # grey levels
_BACKGROUND = 0.6  # of ordinary pictures; a colour that they have in that place is no mark
_EXACT = 0.6  # the share of the pixels along a mark's edges that have the same colour
_EXACT_EDGE = 0.1  # of the gradient's length
_SAME_SCENE = 0.9  # the correlation between two pictures' middles
_LEAST_EDGE = 0.5  # the shared edge pixels, as a share of the picture's side
_MOST_EDGE = 0.6  # of all of a picture's edges; with more, what lies in the middle is its subject

Shift = tuple[int, int]
Alignment = dict[int, Shift]  # by picture: how far its mark lies from that of the first


class Shared(NamedTuple):
    mark: Mark  # at its place in the first picture
    pictures: list[int]  # those that it was found in


def find_shared_mark(
    pictures: Sequence[np.ndarray], others: np.ndarray, fewest: int, box: Box | None = None
) -> Shared | None:
    """A mark in the first picture, and in its `box` if given, that `fewest` or more of them have.

    `others` are ordinary pictures, which show what is merely a plain background.
    """
    kept = _distinct(pictures)
    if len(kept) < fewest:
        return None
    pictures = [pictures[index] for index in kept]
    searched = [Searched(picture) for picture in pictures]
    shape = pictures[0].shape[:2]
    inside = box_mask(box, shape) if box else np.ones(shape, bool)
    best, most = None, _LEAST_EDGE * np.sqrt(inside.size)
    for alignment in _alignments(searched, inside, fewest):
        found, length = _agreement(pictures, searched, alignment, inside, others)
        if found and length > most:
            # A later alignment must be clearly better, so that a mark in one place stays there.
            best, most = Shared(found, [kept[index] for index in alignment]), 1.2 * length
    # A date's fixed digits would be only a part of the mark.
    line = None if best and best.mark.moves else find_caption(pictures, others, inside)
    if line and (best is None or _area(line[0]) > 1.5 * _area(best.mark)):
        return Shared(line[0], [kept[index] for index in line[1]])
    return best


def likeliest(first: np.ndarray, box: Box, pictures: Iterable[np.ndarray]) -> np.ndarray:
    """The indices of the few pictures that fit the sharpest corners in the first one's box best."""
    model = edges(first)
    corners = list(islice(_corners(model, box_mask(box, model.shape)), 3))
    searched = ([Searched(picture)] for picture in pictures)
    fits = [sum(correlations(one, model, mask).max() for mask in corners) for one in searched]
    return np.argsort(np.negative(fits), kind="stable")[:POOL]


def _area(mark: Mark) -> int:
    return mark.box[2] * mark.box[3]


def _distinct(pictures: Sequence[np.ndarray]) -> list[int]:
    """Leaves out further shots of one scene, which share their pixels for another reason."""
    height, width = pictures[0].shape[:2]
    step = max(min(height, width) // 32, 1)
    middle = np.s_[height // 6 : -height // 6 : step, width // 6 : -width // 6 : step]
    values = np.stack([picture[middle].mean(2).ravel() for picture in pictures])
    values -= values.mean(1, keepdims=True)
    values /= np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-6)
    kept: list[int] = []
    for index, own in enumerate(values):
        if not (values[kept] @ own > _SAME_SCENE).any():
            kept.append(index)
    return kept


def _alignments(
    searched: Sequence[Searched], inside: np.ndarray, fewest: int
) -> Iterator[Alignment]:
    """First the pictures as they are, and then shifted so that a corner of the first coincides."""
    first = searched[0].edges
    same = np.stack([_same_edges(one.edges, first) & inside for one in searched])
    counts = same.sum(0)  # two busy pictures share many edges by chance, but not with a third
    alike = (same * counts**2 * (counts >= fewest)).sum((1, 2))
    order = np.argsort(-alike, kind="stable")[:_GROUP].tolist()
    enough = alike[order[fewest - 1]] / 2
    yield {index: (0, 0) for index in order if alike[index] >= enough}

    tried = []
    for corner in _corners(first, inside):
        fits = correlations(searched, first, corner)
        tried.append((np.sort(fits.max((1, 2)))[-fewest], corner, fits))
    for fit, corner, fits in sorted(tried, key=lambda one: -one[0])[:3]:
        if fit < _FITS:
            return
        # A ruler's ticks fit at many shifts, of which a wider view tells the right one.
        wider = correlations(searched, first, _grown(corner, min(first.shape) // 8))
        both = np.where(fits >= _FITS, fits + wider, 0)
        peaks = both.max((1, 2))
        order = np.argsort(-peaks, kind="stable")[:_GROUP].tolist()
        yield {i: divmod(int(both[i].argmax()), first.shape[1]) for i in order if peaks[i]}


def _corners(edges: np.ndarray, inside: np.ndarray) -> Iterator[np.ndarray]:
    """Masks around the places with the sharpest edges in two directions (Shi and Tomasi, 1994)."""
    radius = max(min(edges.shape) // 24, 2)
    total, aligned = (ndimage.uniform_filter(v, 2 * radius) for v in (abs(edges) ** 2, edges**2))
    strength = (total - abs(aligned)) * inside
    for _ in range(_CORNERS):
        y, x = divmod(int(strength.argmax()), edges.shape[1])
        if strength[y, x] < _SHARP**2 / 4:
            return
        around = np.zeros_like(inside)
        around[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = True
        strength[around] = 0
        yield around


def _same_edges(edges: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Their strengths may differ, as that of a mark's outline depends on what lies behind it."""
    strength, wanted = abs(edges), abs(model)
    same: np.ndarray = (edges * model.conj()).real >= _SAME_WAY * strength * wanted
    same &= (wanted >= _SHARP) & (strength >= wanted / 3)
    return same


def _agreement(
    pictures: Sequence[np.ndarray],
    searched: Sequence[Searched],
    alignment: Alignment,
    inside: np.ndarray,
    others: np.ndarray,
) -> tuple[Mark | None, int]:
    """What the aligned pictures have in common, and how many of its pixels are sharp edges."""
    back = {index: (-down, -across) for index, (down, across) in alignment.items()}
    stack = np.stack([np.roll(pictures[i], shift, (0, 1)) for i, shift in back.items()])
    edges = np.stack([np.roll(searched[i].edges, shift, (0, 1)) for i, shift in back.items()])
    needed = len(stack) - (len(stack) > 4)  # one may be a false match
    usual = np.median(edges.real, 0) + 1j * np.median(edges.imag, 0)
    lines = _same_edges(edges, usual).sum(0) >= needed
    if (
        is_small := min(lines.shape) < SMALL_SIDE
    ):  # there, the outlines of different things often coincide
        lines &= (abs(edges - usual) <= _EXACT_EDGE * abs(usual)).sum(0) >= needed
    if lines.sum() < _LEAST_EDGE * np.sqrt(lines.size):
        return None, 0
    pixels = np.median(stack, 0).astype(np.uint8)
    same = _same_colours(stack, pixels).sum(0) >= needed
    # A thin stroke is blended with what lies behind it, so its colour is less exact.
    similar = _same_colours(stack, pixels, 3 * _SAME_COLOUR).sum(0) >= needed
    unusual = _same_colours(others, pixels).mean(0) < _BACKGROUND
    lines &= _grown(similar & unusual, 1)
    mask = (lines & similar) | (same & unusual)
    if is_small:  # and so do their colours
        mask &= _grown(_grown(lines, 1) & (ndimage.uniform_filter(1.0 * lines, 5) > 0.15), 1)
    # The letters of a line of text are one mark.
    pieces, count = ndimage.label(_grown(mask, max(min(mask.shape) // 50, 1)))
    touching = np.bincount(pieces[inside & lines], minlength=count + 1) > 0
    lengths = np.bincount(pieces[lines], minlength=count + 1) * touching
    mask &= pieces == lengths.argmax()
    share = abs(usual)[lines & (pieces == lengths.argmax())].sum() / np.median(
        abs(edges).sum((1, 2))
    )
    outline = mask & unusual & _grown(lines, 1)
    is_exact = same[outline].sum() > _EXACT * outline.sum()
    if not (lengths.any() and is_exact) or (share > _MOST_EDGE and _is_central(mask)):
        return None, 0
    shifts = np.array(list(alignment.values()))
    distances = np.minimum(shifts, mask.shape - shifts).max(1)
    moves = bool(np.sort(distances)[needed - 1] > 1)
    return Mark(pixels, _filled(mask), moves), int(lengths.max())


def _is_central(mask: np.ndarray) -> bool:
    top, left = (length // 5 for length in mask.shape)
    return bool(mask[top:-top, left:-left].sum() > mask.sum() / 2)


def _same_colours(
    pictures: np.ndarray, model: np.ndarray, within: int = _SAME_COLOUR
) -> np.ndarray:
    same: np.ndarray = (abs(pictures.astype(np.int16) - model) <= within).all(3)
    return same


def _grown(mask: np.ndarray, pixels: int) -> np.ndarray:
    grown: np.ndarray = ndimage.maximum_filter(mask, 2 * pixels + 1)
    return grown


def _filled(mask: np.ndarray) -> np.ndarray:
    """Without its gaps and holes, but for one as large as the picture inside a border."""
    closed = ~_grown(~_grown(mask, 1), 1)
    holes = ndimage.binary_fill_holes(closed) & ~closed
    filled: np.ndarray = closed | holes if holes.mean() < 0.1 else closed
    return filled
