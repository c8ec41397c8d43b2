"""Which files in a folder are inputs."""

from collections.abc import Iterator
from pathlib import Path

DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".hif", ".jpe"}
    | DICOM_SUFFIXES
)
TABLE_SUFFIXES = frozenset(
    {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".train", ".test"}
    | {".xlsx", ".xlsm", ".xls", ".parquet", ".pq"}
)
JSON_LINES_SUFFIXES = frozenset({".jsonl", ".ndjson"})
_IGNORED = (".", "__macosx", "thumbs.db", "desktop.ini", "~$", "@eadir")


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES or is_dicom(file)


def is_dicom(file: Path) -> bool:
    """Scanners often name a file with a number and no suffix, so such a file is opened."""
    if (suffix := file.suffix.lower()) in IMAGE_SUFFIXES or suffix in TABLE_SUFFIXES:
        return suffix in DICOM_SUFFIXES
    try:
        if file.name.upper() == "DICOMDIR" or not file.is_file():  # the former is only an index
            return False
        with file.open("rb") as stream:
            return stream.read(132)[128:] == b"DICM"
    except OSError:
        return False


def is_dicom_data(data: bytes) -> bool:
    """An old file has no marker, and starts with one of the first elements of group 2 or 8."""
    return data[128:132] == b"DICM" or (data[:2] in (b"\2\0", b"\x08\0") and data[3:4] == b"\0")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without the files that operating systems and editors leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.lower().startswith(_IGNORED))


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file below a folder. Links are followed unless they form a cycle."""
    above = (*above, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from files_under(path, above)
