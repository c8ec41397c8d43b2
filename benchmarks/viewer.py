"""How far our pixels are from a browser's, for each image file under a folder. Needs Chromium.

python benchmarks/viewer.py images/

On 189 files from PngSuite and other libraries' test sets, the largest mean difference is 0.3 of
255. Chromium shows no TIFF, PNM or HEIC to compare with.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from conceptserve.files import IMAGE_SUFFIXES
from conceptserve.inputs.images import open_upright

_SIDE, _ACROSS = 256, 12  # each image shows its top left corner, unscaled
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --force-color-profile=srgb"
)


def screenshot(files: list[Path], folder: Path) -> Image.Image:
    """A file that the browser can't show is left magenta."""
    cells = "".join(
        f'<div style="float:left;width:{_SIDE}px;height:{_SIDE}px;overflow:hidden;background:#f0f">'
        f'<img src="{file.resolve().as_uri()}" style="background:#fff" '
        'onerror="this.remove()"></div>'
        for file in files
    )
    (folder / "page.html").write_text(f'<body style="margin:0">{cells}')
    size = f"{_ACROSS * _SIDE},{(len(files) // _ACROSS + 2) * _SIDE}"
    options = [f"--user-data-dir={folder}/profile", f"--screenshot={folder}/page.png"]
    options += [f"--window-size={size}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = ["chromium", *_FLAGS.split(), *options, (folder / "page.html").as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    return Image.open(folder / "page.png").convert("RGB")


def main(images: Path) -> None:
    files = sorted(file for file in images.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    with tempfile.TemporaryDirectory() as scratch:
        page = np.asarray(screenshot(files, Path(scratch)), int)
    gaps = {}
    for index, file in enumerate(files):
        ours = np.asarray(open_upright(file.read_bytes(), 10**5)[0].convert("RGB"))[:_SIDE, :_SIDE]
        top, left = (_SIDE * n for n in divmod(index, _ACROSS))
        theirs = page[top : top + ours.shape[0], left : left + ours.shape[1]]
        if (theirs[0, 0] == (255, 0, 255)).all() and (theirs == theirs[0, 0]).all():
            print(f"{file.name}: decodes, but the browser doesn't show it")
        else:
            gaps[file.name] = np.abs(theirs - ours).mean()
    worst = sorted(gaps, key=gaps.get, reverse=True)[:12]
    print(f"{len(gaps)} compared. The largest mean differences, of 255:")
    print(", ".join(f"{name} {gaps[name]:.1f}" for name in worst))


if __name__ == "__main__":
    typer.run(main)
