"""Classes and terms in words. The explorer's wording.js says the same in the page."""

import re
from typing import NamedTuple

from conceptserve.results import Term

_SHARE = re.compile(r"(\d+)% (likely|match)")


class Worded(NamedTuple):
    name: str
    value: str


def is_numeral(label: str) -> bool:
    """Whether it is a number or a range, such as 6 or 3+, which says little without a word."""
    return any(map(str.isdigit, label)) and not any(map(str.isalpha, label))


def class_name(label: str) -> str:
    return f"class {label}" if is_numeral(label) else label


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
