"""Recognising a column of sentences, which a table model can't read."""

import re
from collections.abc import Container, Sequence

from conceptserve_training.data.dataset import Example

_SAMPLE = 1000  # rows
_MIN_WORDS = 5  # in most cells; names and addresses have fewer
_FEW_VALUES = 20  # so few are categories, however long their names
# Chinese and Japanese have no spaces, and about two characters to a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]*[^\W\d][^\s\u3040-\u9fff]*")
_START = 200  # characters of a cell


def free_text_advice(examples: Sequence[Example], without: Container[str] = ()) -> str:
    """Says to use --text, if a column holds free text. Otherwise it is empty."""
    rows = [example.cells or {} for example in examples[:: max(len(examples) // _SAMPLE, 1)]]
    for name in (name for name in rows[0] if name not in without):
        cells = {row.get(name, "")[:_START] for row in rows} - {""}
        if len(cells) <= min(_FEW_VALUES, len(rows) // 2):
            continue
        if 2 * sum(len(_WORD.findall(cell)) >= _MIN_WORDS for cell in cells) > len(cells):
            return f"{name!r} holds free text. To learn from its words, pass --text {name!r}"
    return ""
