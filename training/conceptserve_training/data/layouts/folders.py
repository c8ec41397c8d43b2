"""A folder of images for each class, perhaps under a folder for each split."""

import unicodedata
from collections import Counter
from pathlib import Path

from conceptserve.errors import listed
from conceptserve.inputs import images
from conceptserve_training import progress
from conceptserve_training.data.examples import Example, Split, split_named


def read_folders(root: Path) -> list[Example]:
    folders = _subfolders(root)
    # A class may be called "train" too, but a split has folders inside it.
    parents: dict[Path, Split | None] = {
        folder: split
        for folder in folders
        if (split := split_named(folder.name)) and _subfolders(folder)
    }
    examples, skipped = [], Counter[str]()
    for parent, split in (parents or {root: None}).items():
        for folder in _subfolders(parent):
            label = unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart
            for file in files_under(folder):
                if file.suffix.lower() in images.SUFFIXES:
                    examples.append(Example(file, label, split, str(file)))
                else:
                    skipped[file.suffix.lower() or file.name] += 1

    if parents and (others := [folder.name for folder in folders if folder not in parents]):
        progress.say(f"Ignoring {listed(others)}: not named after train, val or test.")
    if examples and skipped:
        progress.say(
            f"Ignoring {skipped.total()} files that aren't images we read: {listed(skipped)}."
        )
    return examples


def visible(folder: Path) -> list[Path]:
    hidden = (".", "__MACOSX", "Thumbs.db")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def files_under(folder: Path) -> list[Path]:
    return [
        file
        for path in visible(folder)
        for file in (files_under(path) if path.is_dir() else [path])
    ]
