"""From a text to windows of tokens, and from tokens back to a passage of that text."""

import unicodedata
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from conceptserve.bundle.manifest import TOKENIZER_FILE, TextSpec
from conceptserve.errors import BundleError, InvalidInputError, quoted

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_LONGEST_WORD = 40  # characters by which a passage may grow at each end, to finish a word
_JOINER = "\u200d"  # between the parts of one emoji
_SKIN_TONES = range(0x1F3FB, 0x1F400)
_FLAG_LETTERS = range(0x1F1E6, 0x1F200)
_WITHOUT_SPACES = (  # how the names of such scripts' letters start
    *("CJK", "IDEOGRAPHIC", "BOPOMOFO", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA"),
    *("THAI", "LAO", "KHMER", "MYANMAR"),
)


class TokenizedText(NamedTuple):
    text: str
    tensor: np.ndarray  # windows × tokens, as the graph takes it
    windows: list["Encoding"]

    def passage(self, first: int, last: int) -> tuple[int, int] | None:
        """The start and end, in code points, of these tokens and the rest of their words.

        `first` and `last` are places in the flattened tensor. Padding and added tokens are skipped.
        """
        width, found = self.tensor.shape[1], []
        for place in range(max(first, 0), min(last + 1, self.tensor.size)):
            window, index = self.windows[place // width], place % width
            if index < len(window) and window.token_to_sequence(index) is not None:
                found.append(window.token_to_chars(index))
        if not found:
            return None
        return _whole_words(self.text, min(found)[0], max(end for _, end in found))


class TextReader:
    """Immutable, so any thread may use it."""

    def __init__(self, spec: TextSpec) -> None:
        self._spec = spec
        self.tokenizer = _tokenizer(spec.tokenizer, spec.window, spec.overlap)

    def read(self, text: str) -> TokenizedText:
        """Raises InvalidInputError. Nothing of the text is left out."""
        spec = self._spec
        if len(text) > spec.max_characters:
            raise _too_long(f"{len(text):,} characters", spec.max_characters)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(
                f"got half of a surrogate pair at character {error.start}; expected valid Unicode"
            ) from None
        # Unlike `encode`, this lets other threads run meanwhile.
        (first,) = self.tokenizer.encode_batch([text])
        windows, added = (
            [first, *first.overflowing],
            self.tokenizer.num_special_tokens_to_add(False),
        )
        count = sum(len(window) - added - spec.overlap for window in windows) + spec.overlap
        if count > spec.max_tokens:
            raise _too_long(f"{count:,} tokens (words or parts of words)", spec.max_tokens)
        if not count or text.isspace():
            came = f"{quoted(text)}, which has nothing to read" if text else "an empty text"
            raise InvalidInputError(f"got {came}; expected at least one word")
        tensor = np.full((len(windows), len(first)), -1, np.int32)
        for row, window in zip(tensor, windows, strict=True):
            row[: len(window)] = window.ids
        return TokenizedText(text, tensor + 1, windows)

    def text_of(self, tensor: np.ndarray) -> str:
        """A text with about these tokens. Capitals and spacing may differ from the original's."""
        text: str = self.tokenizer.decode((tensor[tensor > 0] - 1).tolist())
        return text


@lru_cache(maxsize=4)
def _tokenizer(saved: str, window: int, overlap: int) -> "Tokenizer":
    from tokenizers import Tokenizer  # here, so that programs without texts start sooner

    try:
        tokenizer = Tokenizer.from_str(saved)
        tokenizer.enable_truncation(window, stride=overlap)  # the rest becomes further windows
    except Exception as error:  # the library raises no narrower type
        raise BundleError(f"{TOKENIZER_FILE} can't be used: {error}") from error
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # a caller's "[SEP]" is only text
    return tokenizer


def _too_long(came: str, limit: int) -> InvalidInputError:
    return InvalidInputError(
        f"got {came}; expected at most {limit:,}. Divide it into shorter texts"
    )


def _whole_words(text: str, start: int, end: int) -> tuple[int, int] | None:
    while start < end and text[start].isspace():  # some tokens include the space before them
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    if start == end:
        return None
    lowest, highest = max(start - _LONGEST_WORD, 0), min(end + _LONGEST_WORD, len(text))
    while start > lowest and _is_inside_word(text, start):
        start -= 1
    while end < highest and _is_inside_word(text, end):
        end += 1
    return start, end


def _is_inside_word(text: str, place: int) -> bool:
    """Whether a cut before this character would split a word, an accented letter or an emoji."""
    before, after = text[place - 1], text[place]
    if before.isspace() or after.isspace():
        return False
    if _is_mark(after) or _JOINER in (before, after) or ord(after) in _SKIN_TONES:
        return True
    if ord(before) in _FLAG_LETTERS and ord(after) in _FLAG_LETTERS:
        return True
    if before in "'’":  # as in "hasn't"
        before = text[place - 2] if place > 1 else ""
    elif after in "'’":
        after = text[place + 1 : place + 2]
    return (_is_letter(before) or _is_mark(before)) and _is_letter(after)


def _is_mark(character: str) -> bool:
    return bool(character) and unicodedata.category(character)[0] == "M"


def _is_letter(character: str) -> bool:
    """In a script with no spaces between its words, each character counts as a word."""
    return character.isalnum() and not unicodedata.name(character, "").startswith(_WITHOUT_SPACES)
