"""Texts that are each a .txt file: a folder for each class, perhaps under one for each split."""

from collections import Counter
from pathlib import Path

from conceptserve.errors import InvalidInputError, listed
from conceptserve.files import files_under
from conceptserve_training import progress
from conceptserve_training.data.dataset import Example, Source, split_named
from conceptserve_training.data.layouts.folders import class_name, split_folders, subfolders
from conceptserve_training.data.problems import require_readable


def is_text_file(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def has_text_folders(root: Path) -> bool:
    """Whether several folders hold .txt files, as classes or splits would."""
    return sum(any(map(is_text_file, files_under(one))) for one in subfolders(root)) > 1


def read_text_file(file: Path) -> str:
    """Its line ends are kept."""
    try:
        return file.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"can't read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{file}: got the byte {error.object[error.start]:#04x} at {error.start}; expected "
            "UTF-8 text. Save it as UTF-8"
        ) from error


def read_text_folders(root: Path) -> Source:
    parents, examples = split_folders(root), list[Example]()
    empty, skipped, problems = [], Counter[str](), list[str]()
    for parent, split in (parents or {root: None}).items():
        for folder in subfolders(parent):
            files, label = list(files_under(folder)), class_name(folder)
            texts = list(filter(is_text_file, files))
            for file in texts:
                try:
                    examples.append(Example(read_text_file(file), label, split, str(file)))
                except InvalidInputError as error:
                    problems.append(str(error))
            skipped.update(f.suffix.lower() or f.name for f in files if not is_text_file(f))
            empty += [] if texts else [str(folder.relative_to(root))]
    require_readable(problems)
    if not examples:
        return Source("text", [])
    labels = sorted({example.label for example in examples})
    if (
        not parents
        and "train" in (splits := set(map(split_named, labels)))
        and len(splits - {None}) > 1
    ):
        raise InvalidInputError(
            f"{root} has texts directly in {listed(labels)}, which are splits and not classes; "
            "expected a folder for each class inside each. If they are tables, rename them to .csv"
        )
    if others := [one.name for one in subfolders(root) if parents and one not in parents]:
        progress.say(f"Ignoring {listed(others)}: not a split with a folder for each class.")
    if empty:
        progress.warn(f"There is no .txt file in {listed(empty)}. Fill or remove such folders.")
    if skipped:
        progress.say(f"Ignoring {skipped.total()} files of unsupported types: {listed(skipped)}.")
    return Source("text", examples)
