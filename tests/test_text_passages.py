"""How far a passage grows from its tokens, in scripts with and without spaces."""

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from conceptserve.bundle.manifest import TextSpec
from conceptserve.inputs.texts import TextReader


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
