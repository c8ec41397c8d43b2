"""The card's small pictures: exemplars, nearest patches, boxes on masks, and occlusion maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from PIL import Image, ImageFilter

from conceptserve.bundle.manifest import ConceptSpec, ExemplarSpec
from conceptserve.display.photos import Photo, spotlit
from conceptserve.display.wording import column_titles
from conceptserve.inputs.images import encode_image, open_upright
from conceptserve.results import Box
from conceptserve.tables.cells import as_text
from conceptserve_training.audit.gallery import Entry
from conceptserve_training.audit.masks import Masks, Shown, region_of
from conceptserve_training.audit.shortcuts import Place
from conceptserve_training.audit.subject import Subject
from conceptserve_training.exporting.exemplars import read_exemplar_files

_SIDE = 112
_MAX_SHARP_CONCEPTS = 100  # with more, pictures of twice the side would make the card too large
_CELLS_SHOWN = 4
_OUTLINE = "#00b7ff"


@dataclass(frozen=True)
class Thumbnail:
    caption: str
    jpeg: bytes | None = None  # None for a table's row, which its caption shows


class Thumbnails:
    def __init__(self, subject: Subject) -> None:
        self._subject, self.shows_data = subject, subject.shows_data
        self._titles = column_titles(subject.manifest)
        self._files = read_exemplar_files(subject.bundle)
        # A reader can enlarge a picture, so photos are stored at twice the size that is shown.
        is_sharp = subject.kind.is_large and len(subject.manifest.concepts) <= _MAX_SHARP_CONCEPTS
        self._side = 2 * _SIDE if is_sharp else _SIDE
        self._photo = lru_cache(64)(self._open)

    def exemplars(self, entry: Entry) -> Iterator[Thumbnail]:
        concept = self._subject.manifest.concepts[entry.id]
        for rank, exemplar in enumerate(concept.exemplars):
            if exemplar.text is not None:  # `Quotes` shows it
                continue
            caption = "synthetic" if exemplar.synthetic else exemplar.label
            if exemplar.image is None:
                yield Thumbnail(f"{self._cells(concept, exemplar)} ({caption})")
                continue
            photo = _photo(*open_upright(self._files[exemplar.image], self._side), self._side)
            box = _box(exemplar.box) if exemplar.box else None
            if box and rank == 0:  # the patch that the prototype is a copy of
                yield _thumbnail("the prototype", photo.around(box))
            yield _thumbnail(caption, photo.whole(box))

    def nearest(self, entry: Entry) -> Iterator[Thumbnail]:
        manifest = self._subject.manifest
        for match in entry.nearest:
            if not (photo := self._photo(match.example)):
                return
            grid, box = manifest.patch_grid, None
            if grid and match.cell is not None:
                box = _box(grid.box(match.cell, photo.size))
            yield _thumbnail(match.label, photo.whole(box))

    def placed(self, shown: Sequence[Shown], masks: Masks) -> Iterator[Thumbnail]:
        """At twice the size, since a defect may be a few pixels wide."""
        manifest = self._subject.manifest
        for one in shown:
            photo, grid = self._photo(one.example), manifest.patch_grid
            assert photo is not None
            assert grid is not None
            box = None if one.cell is None else _box(grid.box(one.cell, photo.size))
            region = region_of(self._subject.data.examples[one.example], masks)
            term = "no terms" if one.concept is None else manifest.concepts[one.concept].name
            view = _outlined(replace(photo, tile=2 * _SIDE).whole(box), region)
            yield _thumbnail(f"{term}, in {one.label}/{one.source}", view)

    def marked(self, places: Sequence[Place]) -> Iterator[Thumbnail]:
        for place in places:
            if photo := self._photo(place.example):
                box = _box(tuple(np.multiply(place.box, photo.size * 2)))
                yield _thumbnail(place.source, replace(photo, tile=2 * _SIDE).whole(box))

    def occlusion(self, maps: list[list[list[float]]]) -> Iterator[Thumbnail]:
        subject = self._subject
        for example, values in enumerate(maps[:3] if self.shows_data else ()):
            label = subject.target.in_words(subject.labels[example])
            if photo := self._photo(example):
                yield _thumbnail(label, spotlit(photo.whole(None), np.array(values)))

    def _open(self, example: int) -> Photo | None:
        picture = self._subject.kind.picture(self._subject.data.examples[example], 2 * _SIDE)
        return _photo(*picture, self._side) if picture else None

    def _cells(self, concept: ConceptSpec, exemplar: ExemplarSpec) -> str:
        row = enumerate((exemplar.row or {}).items())
        cells = [(self._titles.get(index, name), value) for index, (name, value) in row]
        shown = [cells[index] for index in concept.columns] or cells[:_CELLS_SHOWN]
        return ", ".join(f"{name} {'unknown' if v is None else as_text(v)}" for name, v in shown)


def _photo(image: Image.Image, size: tuple[int, int], side: int) -> Photo:
    image = image.convert("RGB")
    image.thumbnail((4 * _SIDE, 4 * _SIDE))
    return Photo(image, size, side)


def _outlined(view: Image.Image, region: np.ndarray) -> Image.Image:
    """Draws around the region and not on it, so that a thin one stays visible."""
    cover = Image.fromarray(region.astype(np.float32)).resize(view.size, Image.Resampling.BOX)
    inside = Image.fromarray(np.asarray(cover) > 0).convert("L")
    outer, inner = (np.asarray(inside.filter(ImageFilter.MaxFilter(size))) for size in (7, 3))
    view.paste(_OUTLINE, mask=Image.fromarray(outer - inner))
    return view


def _box(box: tuple[float, float, float, float]) -> Box:
    return Box(x=box[0], y=box[1], width=box[2], height=box[3])


def _thumbnail(caption: str, image: Image.Image) -> Thumbnail:
    return Thumbnail(caption, encode_image(image, "JPEG"))
