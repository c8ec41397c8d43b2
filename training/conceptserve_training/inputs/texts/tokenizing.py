"""The tokenizer that a model's spec holds: an encoder's own, or one made of the training words."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from conceptserve.bundle.manifest import TextSpec
from conceptserve.errors import InvalidInputError
from conceptserve_training import progress

if TYPE_CHECKING:
    from conceptserve_training.networks.backbones import BackboneRecipe

_UNKNOWN_WORD = "[UNK]"  # its id is 0

_WINDOW, _OVERLAP = 128, 16  # sentence models are trained on texts of about this many tokens
_MAX_WORDS = 50_000
_MIN_TEXTS = 2  # for a word to be kept
_MIN_KNOWN = 0.25  # the share of the texts' words that are kept, below which training warns
_NEEDS_SPACES = (
    "If the language has no spaces, as Thai has none, put them between the words, or train "
    "another family with a multilingual --backbone"
)
_WORD_OR_MARK = Regex(r"\w+(?:'\w+)*|(?=[^\w\s])\X")  # an emoji keeps its modifiers


def encoder_spec(recipe: "BackboneRecipe") -> TextSpec:
    from conceptserve_training.networks.text_encoder import read_encoder

    config, wrapped = read_encoder(recipe)
    if not hasattr(wrapped, "backend_tokenizer"):
        raise InvalidInputError(
            "backbone: its tokenizer is not one that the tokenizers library runs; expected a model "
            "with a tokenizer.json"
        )
    tokenizer = Tokenizer.from_str(wrapped.backend_tokenizer.to_str())
    own = [tokenizer.normalizer] if tokenizer.normalizer else []
    tokenizer.normalizer = _normalizer(normalizers.NFC(), *own)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Some models keep two positions for padding.
    window = min(_WINDOW, wrapped.model_max_length, config.get("max_position_embeddings", 512) - 2)
    overlap = min(_OVERLAP, window // 4)
    return TextSpec(window=window, overlap=overlap, tokenizer=tokenizer.to_str(), encoder=config)


def words_spec(texts: Sequence[str]) -> TextSpec:
    """One window holds a whole text. The commonest words have the lowest ids."""
    normalizer = _normalizer(normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False))
    splitter = pre_tokenizers.Split(_WORD_OR_MARK, "removed", invert=True)
    counts: Counter[str] = Counter()
    for text in texts:
        words = splitter.pre_tokenize_str(normalizer.normalize_str(text))
        counts.update(dict.fromkeys((word for word, _ in words), 1))
    common = [word for word, count in counts.most_common(_MAX_WORDS) if count >= _MIN_TEXTS]
    if not common:
        raise InvalidInputError(
            "no word occurs in two training texts; expected texts that share some words. Check "
            f"that --text names the right column. {_NEEDS_SPACES}"
        )
    if (known := sum(map(counts.__getitem__, common)) / counts.total()) < _MIN_KNOWN:
        progress.warn(
            f"{1 - known:.0%} of the words are too rare to learn from. {_NEEDS_SPACES}. "
            "Otherwise add examples."
        )
    ids = {word: index for index, word in enumerate([_UNKNOWN_WORD, *common])}
    tokenizer = Tokenizer(models.WordLevel(ids, _UNKNOWN_WORD))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    return TextSpec(
        window=TextSpec.model_fields["max_tokens"].default, tokenizer=tokenizer.to_str()
    )


def _normalizer(*steps: Any) -> Any:
    """Byte order marks, line ends and curly apostrophes depend on the editor, not on the writer."""
    changes = {"\ufeff": "", r"\r\n?": "\n", "’": "'"}
    replacements = [normalizers.Replace(Regex(old), new) for old, new in changes.items()]
    return normalizers.Sequence([*replacements, *steps])
