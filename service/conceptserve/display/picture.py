"""The "this looks like that" picture: the input beside the examples that show each concept."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from conceptserve.display.photos import MARK, Photo, spotlit
from conceptserve.display.steps import footnote, headline, starred
from conceptserve.display.wording import worded
from conceptserve.results import Concept, Prediction, Term

_TILE, _GAP, _CAPTION, _HEADER = 220, 12, 30, 76
_MAX_ROWS = 10
_TEXT, _MUTED = "#1a1a1a", "#666666"
_HEADINGS = (
    "Where it matches",
    "The best match",
    "This patch...",
    "...looks like that one,",
    "from training",
)
_EXEMPLAR_HEADINGS = ("This image...", "...and what shows the concept")


def draw_picture(
    image: bytes, prediction: Prediction, get_concept: Callable[[int], Concept]
) -> Image.Image:
    explanation = prediction.explanation
    terms = explanation.terms[:_MAX_ROWS]
    patches = any(term.box for term in terms)
    step = _TILE + _GAP
    notes, bottom = footnote(terms), _HEADER + len(terms) * (step + _CAPTION)
    size = (len(_HEADINGS) * step + _GAP, bottom + len(notes) * _CAPTION)
    canvas = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(canvas)
    title = headline(prediction)
    if explanation.against:
        title += f": evidence for {explanation.label} over {explanation.against}"
    elif explanation.label != prediction.label:
        title += f": evidence for {explanation.label}"
    draw.text((_GAP, _GAP), title, _TEXT, ImageFont.load_default(24))
    for column, heading in enumerate(_HEADINGS if patches else _EXEMPLAR_HEADINGS):
        draw.text((_GAP + column * step, _HEADER - 24), heading, _MUTED, ImageFont.load_default(15))

    photo, tiles = Photo.open(image, _TILE), _patch_tiles if patches else _exemplar_tiles
    for row, term in enumerate(terms):
        top = _HEADER + row * (step + _CAPTION)
        parts = [worded(term).value, "" if patches else f"Activation {term.activation:.2f}"]
        reading = ".   ".join(filter(None, parts))
        caption = (
            f"{starred(term)}:  {reading}  x  relevance {term.relevance:.2f}"
            f"  =  {term.contribution:+.2f}"
        )
        draw.text((_GAP, top + 4), caption, _TEXT, ImageFont.load_default(16))
        for column, tile in enumerate(tiles(photo, term, get_concept(term.concept_id))):
            x = _GAP + column * step + (_TILE - tile.width) // 2
            canvas.paste(tile, (x, top + _CAPTION + (_TILE - tile.height) // 2))
    for row, note in enumerate(notes):
        draw.text((_GAP, bottom + row * _CAPTION), note, _MUTED, ImageFont.load_default(15))
    return canvas


def _exemplar_tiles(photo: Photo, term: Term, concept: Concept) -> list[Image.Image]:
    """The nearest or the synthetic exemplar comes first."""
    shown = [(i, exemplar) for i, exemplar in enumerate(concept.exemplars) if exemplar.image]
    shown.sort(key=lambda pair: not (pair[1].synthetic or pair[0] == term.nearest_exemplar))
    tiles = [photo.whole(None)]
    for index, exemplar in shown[: len(_HEADINGS) - 1]:
        assert exemplar.image is not None
        tile = Photo.open(exemplar.image, _TILE).whole(None)
        tag = "synthetic" if exemplar.synthetic else exemplar.label
        tag += " (nearest)" if index == term.nearest_exemplar else ""
        draw, font = ImageDraw.Draw(tile), ImageFont.load_default(14)
        draw.rectangle((0, 0, draw.textlength(tag, font) + 8, 20), MARK)
        draw.text((4, 2), tag, _TEXT, font)
        tiles.append(tile)
    return tiles


def _patch_tiles(photo: Photo, term: Term, concept: Concept) -> list[Image.Image]:
    heat_map = whole = photo.whole(term.box)
    if heat := term.similarity_map:
        values = np.reshape(heat.values, (heat.height, heat.width))
        heat_map = spotlit(photo.whole(None), values - np.median(values))
    tiles = [heat_map, whole, photo.around(term.box) if term.box else whole]  # no box if overridden
    source = concept.exemplars[0] if concept.exemplars else None
    if source and source.image and source.box:  # absent if exported without exemplars
        origin = Photo.open(source.image, _TILE)
        tiles += [origin.around(source.box), origin.whole(source.box)]
    return tiles
