"""From a DICOM file's stored values to the 8-bit levels that a viewer shows."""

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.pixels.processing import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    apply_windowing,
)

from conceptserve.errors import InvalidInputError

_IN_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")  # all are decoded to RGB


def shown_levels(pixels: np.ndarray, dataset: Dataset) -> np.ndarray:
    colours = dataset.PhotometricInterpretation
    if colours in ("MONOCHROME1", "MONOCHROME2") and pixels.ndim == 2:
        return _grey(pixels, dataset)
    if colours == "PALETTE COLOR" and pixels.ndim == 2:
        pixels = apply_color_lut(pixels, dataset)
        # Some files state 8 bits for entries that have 16.
        bits = 16 if pixels.max() > 255 else dataset.RedPaletteColorLookupTableDescriptor[2]
    elif colours in _IN_COLOUR:
        bits = dataset.BitsStored
    else:
        raise InvalidInputError(
            "got a DICOM file with an unusual photometric interpretation; expected MONOCHROME1, "
            "MONOCHROME2, PALETTE COLOR, RGB or YBR_FULL. Export it as a PNG"
        )
    return np.asarray(pixels >> max(bits - 8, 0), np.uint8)


def _grey(pixels: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Maps each possible value and not each pixel, which would take far more memory."""
    _lift_frame_settings(dataset)
    first = int(pixels.min())
    stored = np.arange(first, int(pixels.max()) + 1)
    values = apply_modality_lut(stored, dataset) if _has_rescale(dataset) else stored
    places = np.subtract(pixels, first, dtype=np.int32)
    if dataset.get("VOILUTSequence"):
        levels = _through_voi_table(values, dataset)
    elif window := _window(dataset):
        levels = apply_windowing(values, window)
    elif dataset.BitsStored <= 8 and not dataset.PixelRepresentation and (values == stored).all():
        levels = values * 255 / (2**dataset.BitsStored - 1)  # already made for display
    else:
        is_present = np.zeros(len(stored), bool)
        is_present[places] = True
        used = values[is_present & ~_is_padding(stored, dataset)]
        low, high = (float(used.min()), float(used.max())) if used.size else (0, 0)
        levels = (values - low) * 255 / (high - low or 1)
    table = np.rint(levels).clip(0, 255).astype(np.uint8)
    # A file may say both, and means one inversion.
    is_inverse = dataset.get("PresentationLUTShape") == "INVERSE"
    if is_inverse or dataset.PhotometricInterpretation == "MONOCHROME1":
        table = 255 - table
    shown: np.ndarray = table[places]
    return shown


def _lift_frame_settings(dataset: Dataset) -> None:
    """An enhanced CT or MR file keeps its rescale and its window among its frame's settings."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(groups) or [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for settings in (group.get(name) or [])[:1]:
                    dataset.update(settings)


def _has_rescale(dataset: Dataset) -> bool:
    """An element may be present and empty."""
    has_line = None not in (dataset.get("RescaleSlope"), dataset.get("RescaleIntercept"))
    return has_line or bool(dataset.get("ModalityLUTSequence"))


def _through_voi_table(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    table = dataset.VOILUTSequence[0]
    entries, first, bits = table.LUTDescriptor
    # pydicom indexes a table with the type of its entries, which 8 bits would overflow.
    table.LUTDescriptor[2] = 16
    inside = np.rint(values).astype(int).clip(first, first + (entries or 2**16) - 1)
    levels: np.ndarray = apply_voi(inside, dataset) * (255 / (2**bits - 1))
    return levels


def _window(dataset: Dataset) -> Dataset | None:
    """The first window, on an 8-bit image, so that pydicom maps it to the range from 0 to 255."""
    centre, width = (
        value[0] if isinstance(value, MultiValue) else value
        for value in (dataset.get("WindowCenter"), dataset.get("WindowWidth"))
    )
    if centre is None or width is None or not width > 0:
        return None
    window = Dataset()
    window.WindowCenter, window.WindowWidth = centre, width
    window.VOILUTFunction = dataset.get("VOILUTFunction") or "LINEAR"
    if width < 1 and window.VOILUTFunction == "LINEAR":  # which is defined only from 1 up
        window.VOILUTFunction = "LINEAR_EXACT"
    window.PhotometricInterpretation = "MONOCHROME2"
    window.BitsStored, window.PixelRepresentation = 8, 0
    return window


def _is_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Whether each value marks a place outside the scan, such as a CT slice's corners."""
    ends = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not (ends := [end for end in ends if end is not None]):
        return np.zeros(len(stored), bool)
    is_padding: np.ndarray = (min(ends) <= stored) & (stored <= max(ends))
    return is_padding
