"""A user's list of phrases, each of which may be tied to a true label.

a bird with blue wings
a bird with a black bill | has_bill_color::black
a cell with a lobed nucleus | nucleus_shape=bilobed,multilobed
"""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from conceptserve.errors import InvalidInputError, listed, quoted
from conceptserve.tables.cells import NO_OR_YES, canonical, is_missing
from conceptserve_training import progress
from conceptserve_training.data.concepts import (
    MISSING,
    NamedConcept,
    Vocabulary,
    class_rows,
    column_like,
    comparable,
)
from conceptserve_training.data.dataset import Example

_MAX_LENGTH = 200  # as for any concept's name
_BULLET = re.compile(r"^([-*•]|\d+[.)])\s+")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\xad\x1a"))
_PLAIN_TEXT = "expected plain text with one phrase on each line. Save it as a UTF-8 .txt file"


class Phrase(NamedTuple):
    text: str
    tie: str = ""  # COLUMN or COLUMN=VALUE,...

    def __str__(self) -> str:
        return f"{self.text} | {self.tie}" if self.tie else self.text


def read_phrases(path: Path) -> list[Phrase]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInputError(
            f"can't read {path}: {error.strerror}; expected a file with one phrase on each line"
        ) from error
    return parse_phrases(_decode(data, path).splitlines(), str(path))


def parse_phrases(lines: Sequence[str], origin: str = "phrases") -> list[Phrase]:
    """Skips blank lines, comments and repeats. A tab does for a bar, as a spreadsheet saves one."""
    found: dict[str, Phrase] = {}
    repeats = []
    for number, raw in enumerate(lines, start=1):
        line = raw.translate(_INVISIBLE).strip()
        if not line or line.startswith("#"):
            continue
        parts = re.split(r"[|\t]", _BULLET.sub("", line), maxsplit=1)
        phrase = Phrase(*(" ".join(part.strip(" \t|").split()) for part in parts))
        if not 0 < len(phrase.text) <= _MAX_LENGTH or not phrase.text.isprintable():
            raise InvalidInputError(
                f"{origin}, line {number}: got {quoted(line)}; expected a phrase of up to "
                f"{_MAX_LENGTH} printable characters, and then perhaps | COLUMN=VALUE"
            )
        if earlier := found.get(canonical(phrase.text)):
            if earlier.tie and phrase.tie and canonical(earlier.tie) != canonical(phrase.tie):
                raise InvalidInputError(
                    f"{origin}, line {number}: got {quoted(phrase.text)} again, tied to "
                    f"{quoted(phrase.tie)} and not {quoted(earlier.tie)}; expected one tie each"
                )
            repeats.append(phrase.text)
            phrase = Phrase(earlier.text, earlier.tie or phrase.tie)
        found[canonical(phrase.text)] = phrase
    if len(found) < 2:
        got = f"only {quoted(next(iter(found.values())).text)}" if found else "no phrase"
        raise InvalidInputError(f"{origin}: got {got}; expected two or more, one on each line")
    if repeats:
        progress.say(f"Using each repeated phrase once: {listed(repeats, limit=5)}.")
    return list(found.values())


def concepts_by_phrase(
    phrases: Sequence[Phrase],
    examples: Sequence[Example],
    classes: Sequence[str],
    class_concepts: Path | None,
) -> Vocabulary:
    """One yes-or-no concept for each phrase, with the place of its true labels if it has any."""
    by_class = class_rows(class_concepts, classes) if class_concepts else [{}] * len(classes)
    by_example = [example.cells or {} for example in examples]
    columns = list(dict.fromkeys([*by_class[0], *(name for row in by_example for name in row)]))
    concepts, class_labels, tied, absent = [], [], 0, []
    for phrase in phrases:
        wanted, values = phrase.tie or phrase.text, ""
        if phrase.tie and not column_like(wanted, columns):
            wanted, _, values = map(str.strip, wanted.partition("="))
        column = column_like(wanted, columns)
        rows = by_class if column in by_class[0] else by_example
        cells = [row.get(column, "") for row in rows] if column else []
        # An audit looks for the column again, since its data may have labels that this lacks.
        yes_values = _yes_values(phrase, column, values, cells)
        concept = NamedConcept(name=phrase.text, column=column or wanted, yes_values=yes_values)
        labels = concept.index(cells)
        tied += any(label != MISSING for label in labels)
        absent += [wanted] if phrase.tie and not column else []
        concepts.append(concept)
        class_labels.append(labels if rows is by_class else [MISSING] * len(classes))
    if absent:
        has = f" It has {listed(columns, absent[0], limit=3)}." if columns else ""
        progress.warn(
            f"Phrases are tied to {listed(dict.fromkeys(absent), limit=5)}, which the data lacks."
            f"{has} An audit will look for them in its own data."
        )
    progress.say(f"{len(phrases)} phrases, of which {tied} have true labels to be checked against.")
    return Vocabulary(
        concepts=tuple(concepts),
        by_class=tuple(zip(*class_labels, strict=True)) if class_concepts else (),
        model_labelled=True,
    )


def _yes_values(phrase: Phrase, column: str, values: str, cells: Sequence[str]) -> tuple[str, ...]:
    known = {comparable(cell): cell for cell in sorted(set(cells)) if not is_missing(cell)}
    parts = [values] if comparable(values) in known else values.split(",")  # it may hold a comma
    chosen = tuple(part.strip() for part in parts if part.strip())
    unknown = [value for value in chosen if comparable(value) not in known]
    lacks_value = phrase.tie and not chosen and not known.keys() <= NO_OR_YES.keys()
    if known and (unknown or lacks_value):
        raise InvalidInputError(
            f"the phrase {quoted(phrase.text)} is tied to {quoted(phrase.tie)}; expected "
            f"{column}=VALUE, with one of {listed(known.values(), values)}"
        )
    return chosen


def _decode(data: bytes, path: Path) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_wide else ("utf-8-sig", "windows-1252"):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        # Western European words never have five accented letters in a row.
        is_other_script = encoding == "windows-1252" and re.search(rb"[\x80-\xff]{5}", data)
        if not ("\0" in text or text.startswith(("{\\rtf", "%PDF")) or is_other_script):
            return text
    raise InvalidInputError(f"{path} is in another format or encoding; {_PLAIN_TEXT}")
