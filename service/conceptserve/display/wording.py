"""Classes and terms in words. The explorer's wording.js says the same in the page."""

import re
from typing import NamedTuple

from conceptserve.bundle.manifest import Manifest
from conceptserve.results import Term

_SHARE = re.compile(r"(\d+)% (likely|match)")


class Worded(NamedTuple):
    name: str
    value: str


def is_numeral(label: str) -> bool:
    """Whether it is a number or a range, such as 6 or 3+, which says little without a word."""
    return any(map(str.isdigit, label)) and not any(map(str.isalpha, label))


def class_name(label: str, word: str = "") -> str:
    return f"{word or 'class'} {label}" if is_numeral(label) else label


def class_word(manifest: Manifest) -> str:
    """The word that goes before each class, if the classes are numbers."""
    if manifest.target.task == "regression" or not all(map(is_numeral, manifest.classes)):
        return ""
    return "label" if manifest.target.task == "multilabel" else manifest.label_column or "class"


def column_titles(manifest: Manifest) -> dict[int, str]:
    """By column: the name of the one concept that stands for all of it, which may be a new name."""
    if manifest.term_order != "contribution":  # each concept is a condition or a rule
        return {}
    names: dict[int, list[str]] = {}
    for concept in manifest.concepts:
        if len(concept.columns) == 1 and not concept.category:
            names.setdefault(concept.columns[0], []).append(concept.name)
    return {column: own[0] for column, own in names.items() if len(own) == 1}


def worded(term: Term) -> Worded:
    """What the term says of the input, such as "cell size is not big" and "97% likely"."""
    name, value, share = term.concept_name, term.value, _SHARE.fullmatch(term.value)
    is_absent = int(share[1]) < 50 if share else term.activation <= 0
    if share and is_absent:  # a match is not a probability, so it has no complement
        value = f"{100 - int(share[1])}% likely" if share[2] == "likely" else f"only {value}"
    if not (term.group and name.startswith(f"{term.group}=")):
        return Worded(f"{name}: absent" if share and is_absent else name, value)
    category = name.removeprefix(f"{term.group}=")
    sentence = f"{term.group.replace('_', ' ')} is {_opposite(category) if is_absent else category}"
    return Worded(sentence, "" if value in (category, "yes", "no") else value)


def _opposite(category: str) -> str:
    """That of "not mentioned" is "mentioned"."""
    return category[4:] if category.lower().startswith(("not ", "not_")) else f"not {category}"
