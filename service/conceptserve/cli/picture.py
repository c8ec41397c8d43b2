"""The "this looks like that" picture: the input beside the examples that show each concept."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from conceptserve.inputs.images import open_upright
from conceptserve.results import Box, Concept, Prediction, SimilarityMap, Term

_TILE, _GAP, _CAPTION, _HEADER = 220, 12, 30, 76
_MAX_ROWS = 10
_INK, _MUTED, _MARK = "#1a1a1a", "#666666", "#ffd400"
_HEADINGS = (
    "Where it matches",
    "The best match",
    "This patch...",
    "...looks like that one,",
    "from training",
)
_EXEMPLAR_HEADINGS = ("This image...", "...and what shows the concept")


@dataclass(frozen=True)
class _Photo:
    image: Image.Image  # RGB, perhaps smaller than the original
    size: tuple[int, int]  # of the original, which boxes refer to

    @classmethod
    def open(cls, data: bytes) -> "_Photo":
        image, size = open_upright(data, at_least=4 * _TILE)
        return cls(image.convert("RGB"), size)

    def whole(self, box: Box | None) -> Image.Image:
        return self._view(Box(x=0, y=0, width=self.size[0], height=self.size[1]), box)

    def around(self, box: Box) -> Image.Image:
        """A close-up with enough of the surroundings to recognise the part."""
        side = min(1.8 * max(box.width, box.height), *self.size)
        x = min(max(box.x + (box.width - side) / 2, 0), self.size[0] - side)
        y = min(max(box.y + (box.height - side) / 2, 0), self.size[1] - side)
        return self._view(Box(x=x, y=y, width=side, height=side), box)

    def _view(self, region: Box, box: Box | None) -> Image.Image:
        stored, zoom = self.image.width / self.size[0], _TILE / max(region.width, region.height)
        right = min((region.x + region.width) * stored, self.image.width)
        bottom = min((region.y + region.height) * stored, self.image.height)
        view = self.image.resize(
            (max(1, round(region.width * zoom)), max(1, round(region.height * zoom))),
            Image.Resampling.BICUBIC,
            (region.x * stored, region.y * stored, right, bottom),
        )
        if box:
            x, y = (box.x - region.x) * zoom, (box.y - region.y) * zoom
            corners = (x - 2, y - 2, x + box.width * zoom + 1, y + box.height * zoom + 1)
            draw = ImageDraw.Draw(view)
            draw.rectangle(corners, outline="black", width=4)  # shows on a yellow flower too
            draw.rectangle(
                [c + d for c, d in zip(corners, (1, 1, -1, -1), strict=True)], None, _MARK, 2
            )
        return view


def draw_picture(
    image: bytes, prediction: Prediction, get_concept: Callable[[int], Concept]
) -> Image.Image:
    explanation = prediction.explanation
    terms = explanation.terms[:_MAX_ROWS]
    patches = any(term.box for term in terms)
    step = _TILE + _GAP
    size = (len(_HEADINGS) * step + _GAP, _HEADER + len(terms) * (step + _CAPTION))
    canvas = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(canvas)
    title = f"{prediction.label} ({prediction.probability:.1%})"
    if explanation.against:
        title += f": evidence for {explanation.label} over {explanation.against}"
    elif explanation.label != prediction.label:
        title += f": evidence for {explanation.label}"
    draw.text((_GAP, _GAP), title, _INK, ImageFont.load_default(24))
    for column, heading in enumerate(_HEADINGS if patches else _EXEMPLAR_HEADINGS):
        draw.text((_GAP + column * step, _HEADER - 24), heading, _MUTED, ImageFont.load_default(15))

    photo, tiles = _Photo.open(image), _patch_tiles if patches else _exemplar_tiles
    for row, term in enumerate(terms):
        top = _HEADER + row * (step + _CAPTION)
        reading = term.value if patches else f"{term.value}.   Activation {term.activation:.2f}"
        caption = (
            f"{term.concept_name}:  {reading}  x  relevance {term.relevance:.2f}"
            f"  =  {term.contribution:+.2f}"
        )
        draw.text((_GAP, top + 4), caption, _INK, ImageFont.load_default(16))
        for column, tile in enumerate(tiles(photo, term, get_concept(term.concept_id))):
            x = _GAP + column * step + (_TILE - tile.width) // 2
            canvas.paste(tile, (x, top + _CAPTION + (_TILE - tile.height) // 2))
    return canvas


def _exemplar_tiles(photo: _Photo, term: Term, concept: Concept) -> list[Image.Image]:
    """The nearest or the synthetic exemplar comes first."""
    shown = [(i, exemplar) for i, exemplar in enumerate(concept.exemplars) if exemplar.image]
    shown.sort(key=lambda pair: not (pair[1].synthetic or pair[0] == term.nearest_exemplar))
    tiles = [photo.whole(None)]
    for index, exemplar in shown[: len(_HEADINGS) - 1]:
        assert exemplar.image is not None
        tile = _Photo.open(exemplar.image).whole(None)
        tag = "synthetic" if exemplar.synthetic else exemplar.label
        tag += " (nearest)" if index == term.nearest_exemplar else ""
        draw, font = ImageDraw.Draw(tile), ImageFont.load_default(14)
        draw.rectangle((0, 0, draw.textlength(tag, font) + 8, 20), _MARK)
        draw.text((4, 2), tag, _INK, font)
        tiles.append(tile)
    return tiles


def _patch_tiles(photo: _Photo, term: Term, concept: Concept) -> list[Image.Image]:
    assert term.box is not None
    whole = photo.whole(term.box)
    heat = _spotlit(photo.whole(None), term.similarity_map) if term.similarity_map else whole
    tiles = [heat, whole, photo.around(term.box)]
    source = concept.exemplars[0] if concept.exemplars else None
    if source and source.image and source.box:  # absent if exported without exemplars
        origin = _Photo.open(source.image)
        tiles += [origin.around(source.box), origin.whole(source.box)]
    return tiles


def _spotlit(view: Image.Image, heat: SimilarityMap) -> Image.Image:
    """Lights the image where it is like the prototype, and darkens the rest."""
    values = np.array(heat.values).reshape(heat.height, heat.width)
    floor = np.median(values)
    warmth = ((values - floor) / (values.max() - floor or 1)).clip(0, 1)
    mask = Image.fromarray((255 * warmth).astype(np.uint8))
    lit = Image.blend(view, Image.new("RGB", view.size, "#ffb000"), 0.4)
    dark = Image.blend(view, Image.new("RGB", view.size, "#0b1d3a"), 0.7)
    return Image.composite(lit, dark, mask.resize(view.size, Image.Resampling.BICUBIC))
