"""Finding which value is white in the training data's 16-bit files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from conceptserve.bundle.manifest import FULL_RANGE
from conceptserve.files import is_dicom
from conceptserve.inputs.bit_depth import is_wide
from conceptserve.inputs.images import open_file
from conceptserve.runtime.cores import usable_cores
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example

_TOLERATED_SHARE = 0.1  # of dark files; any data set has a few


def find_white_level(train: Sequence[Example]) -> int:
    """One level for all files, so that their brightness stays comparable. It clips none of them."""
    files = [one.content for one in train if isinstance(one.content, Path)]
    levels: dict[Path, int] = {}
    with ThreadPoolExecutor(usable_cores()) as pool:
        for rows in progress.batches("bit depth", len(files), 64, quiet_under=5):
            found = zip(files[rows], pool.map(_own_level, files[rows]), strict=True)
            levels |= {file: level for file, level in found if level}
    if not levels:
        return FULL_RANGE
    brightest = max(levels, key=levels.__getitem__)
    bits = levels[brightest].bit_length()
    dark = [file for file, level in levels.items() if level.bit_length() <= bits - 4]
    if len(dark) > _TOLERATED_SHARE * len(levels):
        progress.warn(
            f"{len(dark)} of the {len(levels)} 16-bit training images, such as {dark[0]}, use at "
            f"most {bits - 4} bits and will be nearly black, since {brightest} uses {bits}. If "
            "they come from different sensors, scale them all to one range."
        )
    return levels[brightest]


def _own_level(file: Path) -> int | None:
    """None for a file of 8 bits, of which only the header is read."""
    if is_dicom(file):  # it has a window of its own
        return None
    try:
        with Image.open(file, formats=("PNG", "TIFF", "PPM")) as header:
            wide = open_file(file.read_bytes(), at_least=1).wide if is_wide(header) else None
    except Exception:  # it has another format, or will be reported with the other unreadable files
        return None
    return wide.white_level if wide else None
