"""Masks: image files that mark the region of a picture where the evidence should lie."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from conceptserve.errors import InvalidInputError, listed
from conceptserve.files import DICOM_SUFFIXES, IMAGE_SUFFIXES, files_under
from conceptserve.inputs.image_size import require_short_sides
from conceptserve.inputs.images import FORMATS
from conceptserve_training.data.dataset import Example, split_named

_SUFFIXES = IMAGE_SUFFIXES - DICOM_SUFFIXES
_LOSSY = ("JPEG", "MPO", "AVIF")
_MAX_LABELS = 32  # more levels than this come from soft edges or compression


def find_masks(
    folder: Path, examples: Sequence[Example], required: bool = True
) -> list[Path | None]:
    """Each example's mask, if it has one: the file with its stem, in `folder` or a subfolder.

    Where stems repeat, a mask goes to the picture whose class or folders its subfolders name.
    """
    if not folder.is_dir():
        raise InvalidInputError(f"--masks: {folder} is not a folder; expected one of mask images")
    files = [example.content for example in examples]
    labels = {e.content: e.label for e in examples if isinstance(e.content, Path)}
    if not labels:
        raise InvalidInputError(
            "--masks: the data has no image files; expected class folders or an image list, since "
            "a mask is found by its picture's name"
        )
    own = {picture.resolve() for picture in labels}  # masks may lie among the pictures
    masks = [
        file
        for file in files_under(folder)
        if file.suffix.lower() in _SUFFIXES and file.resolve() not in own
    ]
    if not (found := _pair(folder, masks, labels)) and required:
        picture = next(iter(labels))
        got = f"has {listed((str(m.relative_to(folder)) for m in masks), limit=3)}"
        raise InvalidInputError(
            f"--masks: no mask belongs to any of the {len(labels)} pictures. {folder} "
            f"{got if masks else 'has no mask images'}; expected each to have its picture's stem, "
            f"such as {picture.stem}.png for {picture}"
        )
    return [found.get(file) if isinstance(file, Path) else None for file in files]


def read_mask(file: Path, size: tuple[int, int]) -> np.ndarray:
    """Height × width, true in the region, for an upright picture of this width and height.

    The region is whatever isn't black or transparent. A soft edge ends at half of its strength.
    """
    try:
        with Image.open(file, formats=FORMATS) as image:
            require_short_sides(*image.size)
            is_lossy, strength = image.format in _LOSSY, _strength(ImageOps.exif_transpose(image))
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        why = "it isn't an image" if isinstance(error, UnidentifiedImageError) else str(error)[:100]
        raise InvalidInputError(
            f"can't read the mask {file} ({why}); expected a complete PNG or other image file"
        ) from error
    _check_proportions(file, (strength.shape[1], strength.shape[0]), size)
    region = strength > _half_level(strength, is_lossy)
    return region if region.shape == (size[1], size[0]) else _resized(region, size)


def _pair(folder: Path, masks: Sequence[Path], labels: Mapping[Path, str]) -> dict[Path, Path]:
    """The mask of each picture that has one."""
    masks_of, pictures_of = _by_stem(masks), _by_stem(labels)
    repeats = len(masks_of) < len(masks) or len(pictures_of) < len(labels)
    classes = _folded(labels.values())

    def fit(mask: Path, picture: Path) -> int:
        """How many of the mask's subfolders the picture shares, or −1 if one rules it out."""
        theirs = _folded(mask.relative_to(folder).parent.parts)
        ours = _folded([labels[picture], *picture.parent.parts])
        split = next(filter(None, map(split_named, picture.parent.parts[:-3:-1])), None)
        is_other = any(
            name in classes or (split and split_named(name) not in (None, split))
            for name in theirs - ours
        )
        # A stem that never repeats is enough, even if the picture has moved to another class.
        return -1 if repeats and is_other else len(theirs & ours)

    claims: dict[Path, dict[Path, int]] = defaultdict(dict)
    for stem in (stem for stem in masks_of if stem in pictures_of):
        for mask in masks_of[stem]:
            fits = {picture: fit(mask, picture) for picture in pictures_of[stem]}
            if len(best := _best(fits)) > 1:
                raise InvalidInputError(
                    f"--masks: {mask} could belong to {best[0]} or {best[1]}; expected it to fit "
                    "one picture. Put it in a subfolder named like its picture's, such as "
                    f"{folder / best[0].parent.name / mask.name}"
                )
            for picture in best:
                claims[picture][mask] = fits[picture]
    found = {}
    for picture, fits in claims.items():
        found[picture], *others = _best(fits)
        if others:
            raise InvalidInputError(
                f"--masks: {found[picture]} and {others[0]} both fit {picture}; expected one mask "
                "for a picture. Remove one, or name their subfolders like their pictures'"
            )
    return found


def _by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.stem].append(file)
    return dict(groups)


def _folded(names: Iterable[str]) -> set[str]:
    return {name.casefold() for name in names}


def _best(fits: Mapping[Path, int]) -> list[Path]:
    most = max(0, *fits.values())
    return [file for file, fit in fits.items() if fit == most]


def _strength(image: Image.Image) -> np.ndarray:
    """Raw values, since scaling for display would turn a 16-bit 1 into 0."""
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(min=0)
        key = image.info.get("transparency")
        return (values != key).astype(np.float32) if key and (values == key).any() else values
    pixels = np.asarray(image.convert("RGBA"))
    colour, alpha = pixels[..., :3].max(2).astype(np.float32), pixels[..., 3].astype(np.float32)
    if np.ptp(alpha):
        # Paint of any colour on a clear layer, unless the layer holds a drawing on black.
        opaque = colour[alpha == alpha.max()]
        return colour * alpha / 255 if opaque.any() and (opaque == 0).mean() > 0.5 else alpha
    if image.mode == "P" and not colour.any():  # labels that were given no colours
        return np.asarray(image, np.float32)
    return np.where(alpha > 0, colour, 0)


def _half_level(strength: np.ndarray, is_lossy: bool) -> float:
    """Half of the faintest paint, since a mask may hold several labels or colours."""
    levels = np.unique(strength)
    peak, are_few = float(levels[-1]), len(levels) <= _MAX_LABELS and not is_lossy
    if are_few and peak <= _MAX_LABELS and not (levels % 1).any():
        return 0
    # Paint is flat over 3 × 3 pixels, and a soft edge is not.
    middle = strength[1:-1, 1:-1]
    is_flat = middle > (0 if are_few else peak / 4)
    for down, across in np.ndindex(3, 3):
        is_flat &= strength[down:, across:][: middle.shape[0], : middle.shape[1]] == middle
    return float(middle[is_flat].min(initial=peak)) / 2


def _check_proportions(file: Path, own: tuple[int, int], size: tuple[int, int]) -> None:
    def agree(width: int, height: int) -> bool:  # either may have been rounded to whole pixels
        slack = max(width, height, *size) + 0.01 * width * size[1]
        return abs(width * size[1] - height * size[0]) <= slack

    if not agree(*own):
        fix = "Draw it over the whole picture, with no crop or padding"
        if agree(own[1], own[0]):
            fix = "Turn it as a viewer shows the picture, which may have an EXIF rotation"
        raise InvalidInputError(
            f"the mask {file} is {own[0]} × {own[1]}; expected the proportions of its picture, "
            f"which is {size[0]} × {size[1]}. {fix}"
        )


def _resized(region: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    image = Image.fromarray(region.astype(np.float32))
    shrinks = size[0] < image.width
    cover = np.asarray(
        image.resize(size, Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR)
    )
    resized: np.ndarray = cover >= 0.5
    if shrinks and resized.mean() < region.mean() / 2:  # a thin line would vanish
        return cover > 0
    return resized
