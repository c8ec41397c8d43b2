"""A folder of images for each class, perhaps under a folder for each split."""

import unicodedata
from collections import Counter
from pathlib import Path

from conceptserve.errors import listed
from conceptserve.files import files_under, is_dicom, is_image, visible
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example, Source, Split, split_named


def read_folders(root: Path) -> Source:
    folders, parents = subfolders(root), split_folders(root)
    examples: list[Example] = []
    empty, nested, skipped = [], [], Counter[str]()
    converted: list[Path] = []
    for parent, split in (parents or {root: None}).items():
        for folder in subfolders(parent):
            label, before = class_name(folder), len(examples)
            files = list(files_under(folder))
            converted += (originals := _converted_dicom(files))
            for file in (file for file in files if file not in originals):
                if is_image(file):
                    examples.append(Example(file, label, split, str(file)))
                else:
                    skipped[file.suffix.lower() or file.name] += 1
            if len(examples) == before:
                empty.append(str(folder.relative_to(root)))
            if len(inner := [one for one in subfolders(folder) if _has_images(one)]) > 1:
                nested += [str(one.relative_to(root)) for one in inner]

    if not examples and ".txt" in skipped:  # they will be read as texts
        return Source("image", [])
    others = [folder for folder in folders if parents and folder not in parents]
    if unnamed := [folder.name for folder in others if not split_named(folder.name)]:
        progress.say(f"Ignoring {listed(unnamed)}: not named after train, val or test.")
    if unlabelled := [folder.name for folder in others if split_named(folder.name)]:
        progress.say(f"Ignoring {listed(unlabelled)}: it has no class folders to give the labels.")
    if nested:
        progress.say(
            f"Merging the subfolders {listed(nested, limit=4)}: every image below a class's folder "
            "is an example of it. Move away any that are not, such as masks."
        )
    if converted:
        progress.say(
            f"Ignoring {len(converted)} DICOM files that have a picture of the same name in their "
            f"class, such as {min(converted)}. To use them, move those pictures away."
        )
    if examples and empty:
        progress.warn(f"There is no image in {listed(empty)}. Fill or remove such folders.")
    if examples and (texts := skipped.pop(".txt", 0)):
        progress.say(
            f"Ignoring {texts} .txt files, since there are images, such as {examples[0].origin}. "
            "To learn from the texts, move the images away."
        )
    if examples and skipped:
        progress.say(f"Ignoring {skipped.total()} files of unsupported types: {listed(skipped)}.")
    return Source("image", examples, objection=_objection(root, list(parents), others, examples))


def split_folders(root: Path) -> dict[Path, Split | None]:
    """A class may be called "train" too, but a split has folders inside it."""
    named = {folder: split_named(folder.name) for folder in subfolders(root)}
    return {folder: split for folder, split in named.items() if split and subfolders(folder)}


def class_name(folder: Path) -> str:
    name = folder.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", name.strip())  # macOS stores accents apart


def _objection(root: Path, parents: list[Path], others: list[Path], examples: list[Example]) -> str:
    """Why the folders probably don't mean the classes that they were read as."""
    labels = sorted({example.label for example in examples})
    splits = [split_named(label) for label in labels]
    if not parents and "train" in splits and len(set(splits) - {None}) > 1:
        return (
            f"{root} has images directly in {listed(labels)}, which are splits and not classes; "
            "expected a folder for each class inside each, or a labels.csv that lists the images"
        )
    classes = [one.name for one in others if not split_named(one.name) and _has_images(one, False)]
    if len(parents) == 1 and len(classes) == len(others) > 0:
        name = parents[0].name
        return (
            f"{root / name} has subfolders, as a split does, but is beside {listed(classes)}, as a "
            f"class is. If {name!r} is a class, move its images directly into it. If it is a "
            "split, give its own path as the data"
        )
    return ""


def _converted_dicom(files: list[Path]) -> set[Path]:
    """Those with a copy in another format. Reading both would put one picture in two splits."""
    dicom = set(filter(is_dicom, files))
    stems = {file.stem for file in files if dicom and file not in dicom and is_image(file)}
    # The end of a name such as 1.2.840.7 is no suffix.
    return {f for f in dicom if f.name in stems or (f.stem in stems and f.suffix[1:].isalpha())}


def _has_images(folder: Path, at_any_depth: bool = True) -> bool:
    files = files_under(folder) if at_any_depth else visible(folder)
    return any(map(is_image, files))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]
