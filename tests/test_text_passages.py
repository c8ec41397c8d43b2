"""How far a passage grows from its tokens, and where an excerpt ends."""

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from conceptserve.bundle.manifest import TextSpec
from conceptserve.inputs.texts import TextReader
from conceptserve_training.inputs.texts.excerpts import end_of, start_of
from conceptserve_training.inputs.texts.tokenizing import words_spec


@pytest.mark.parametrize(
    ("text", "token", "passage"),
    [
        ("it hasn't come", 4, "hasn't"),
        ("카드가 아직 도착하지 않았어요", 8, "도착하지"),
        ("我的卡还没到", 2, "卡"),
        ("まだカードが届かない", 3, "ー"),
        ("บัตรของฉันยังไม่มา", 7, "ฉั"),
    ],
)
def test_a_passage_grows_to_a_whole_word_only_where_spaces_show_one(text, token, passage):
    letters = Tokenizer(models.WordLevel({"?": 0}, "?"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    reader = TextReader(TextSpec(window=128, tokenizer=letters.to_str()))
    start, end = reader.read(text).passage(token, token)
    assert text[start:end] == passage


def test_an_emoji_is_one_word_with_its_modifiers():
    text = "good👍🏽❤️🇫🇷!!"
    tokenizer = TextReader(words_spec([text, text])).tokenizer
    assert tokenizer.encode(text).tokens == ["good", "👍🏽", "❤️", "🇫🇷", "!", "!"]


@pytest.mark.parametrize(
    ("text", "length", "start", "end"),
    [
        ("a fine experience, so bad", 12, "a fine", "so bad"),
        ("a fine experience, so bad", 6, "a fine", "so bad"),
        ("a fine experience", 0, "", ""),
        ("a fine day", 10, "a fine day", "a fine day"),
        ("我的卡还没到", 2, "我的", "没到"),
        ("a " + "的" * 40 + " b", 30, "a " + "的" * 28, "的" * 28 + " b"),
    ],
)
def test_an_excerpt_is_cut_between_words_if_a_space_is_near(text, length, start, end):
    assert (start_of(text, length), end_of(text, length)) == (start, end)
