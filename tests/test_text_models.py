"""The text families, and what they rest on: windows, padding, phrases and tuning."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import conceptserve
import made_up_reviews
from conceptserve import BundleError
from conceptserve.bundle.manifest import TextSpec
from conceptserve.bundle.reading import open_bundle
from conceptserve.inputs.texts import TextReader
from conceptserve.padding import stacked, unpadded_shapes
from conceptserve.predictor import Predictor
from conceptserve.runtime.lengths import length_groups
from conceptserve.tables.table import NO_HINTS
from conceptserve_training.data.ragged_array import RaggedArray
from conceptserve_training.families import FAMILIES
from conceptserve_training.inputs.feed import Feed
from conceptserve_training.loop import devices
from conceptserve_training.loop.checkpoint import read_checkpoint
from conceptserve_training.loop.preparation import prepare_run
from conceptserve_training.loop.trainer import fit
from conceptserve_training.networks import text_encoder
from conceptserve_training.networks.phrases import best_phrases, phrases
from conceptserve_training.networks.surprise import Surprise
from conftest import TEXT_MODELS

FILLER = "We came on Sunday. "


def passages(model, text, **options):
    terms = model.predict(text, top_k=10**6, **options).explanation.terms
    return {t.concept_name: t.span and text[t.span.start : t.span.end] for t in terms}


@pytest.fixture(scope="module")
def reader(text_models):
    return TextReader(open_bundle(text_models / "cbm").manifest.input)


def test_a_linear_model_lists_exactly_the_words_and_pairs_that_the_text_has(text_models):
    model = conceptserve.load(text_models / "linear")
    found = passages(model, "Zzz OUR   waiter… was\r\nrude zzz rude")
    expected = {"our": "OUR", "waiter": "waiter", "was": "was", "rude": "rude"}
    expected |= {"our waiter": "OUR   waiter", "was rude": "was\r\nrude"}
    assert {name: text for name, text in found.items() if "." not in name} == expected


def test_a_word_is_added_or_removed_whole(text_models):
    model, text = conceptserve.load(text_models / "linear"), "The soup was stale. We sat down."
    changes = model.predict(text, counterfactual=True).counterfactual.changes
    assert changes
    assert {change.intervention.activation for change in changes} <= {0, 1}
    assert "stale" not in passages(model, text, interventions={"stale": "no"}).values()


@pytest.mark.parametrize("before", [0, 1, 40, 300])
def test_a_concept_is_found_with_its_passage_in_any_window(text_models, before):
    model, text = conceptserve.load(text_models / "cbm"), FILLER * before + "Our waiter was rude."
    terms = model.predict(text + " We sat down.", top_k=10).explanation.terms
    (bad,) = (term for term in terms if term.concept_name == "service=bad")
    assert bad.activation > 0
    assert len(FILLER) * before <= bad.span.start < bad.span.end <= len(text)


def test_a_concept_that_is_not_mentioned_or_is_corrected_has_no_passage(text_models):
    model = conceptserve.load(text_models / "cbm")
    found = passages(model, "We sat down. The soup was delicious.")
    assert found["service=not mentioned"] is None
    assert {text for name, text in found.items() if name.startswith("food")} != {None}
    corrected = passages(model, "The soup was delicious.", interventions={"food": "bad"})
    assert {text for name, text in corrected.items() if name.startswith("food")} == {None}


def test_each_prototype_is_the_training_phrase_that_its_exemplar_shows(text_models):
    model, checked = conceptserve.load(text_models / "protopnet"), 0
    for concept in model.get_model().concepts:
        source = model.get_concept(concept.id).exemplars[0]
        if "…" in source.text:  # only a part of a long text, which gives its tokens another context
            continue
        terms = model.predict(source.text, top_k=10**6, label=concept.group).explanation.terms
        for own in (term for term in terms if term.concept_id == concept.id):
            assert own.activation == pytest.approx(1, abs=1e-4)
            assert (own.span, source.label) == (source.span, concept.group)
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize("family", ["linear", "cbm", "protopnet"])
def test_gibberish_and_other_languages_are_unfamiliar(text_models, family):
    usual = "We sat down. The soup was stale. Our waiter was rude."
    texts = [usual, "xq zvk wrrpt jjf", "Das Essen war kalt", "我的银行卡还没有寄到"]
    answers = conceptserve.load(text_models / family).predict_batch(texts)
    assert [one.unfamiliar for one in answers] == [False, True, True, True]


def test_a_word_is_unfamiliar_if_training_has_it_less_often_than_the_language_does():
    words = ["[UNK]", "the", "why", "loan", *(f"w{rank}" for rank in range(5000)), "risotto", "yak"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def numbers(text):
        return 1 + np.array([tokenizer.encode(text).ids])

    def scores(**encoder):
        surprise = Surprise(TextSpec(window=16, tokenizer=tokenizer.to_str(), encoder=encoder))
        surprise.fit(RaggedArray.of([numbers("the " * 9), numbers("why risotto")], "int32"))
        return {word: float(surprise(torch.from_numpy(numbers(word))[None])) for word in words}

    # Training has "why" and "risotto" once each, but only "risotto" is a sign of its subject.
    found = scores(model_type="bert")
    assert 0 < found["risotto"] < found["why"] < found["loan"] == found["yak"] == found["[UNK]"]
    found = scores()  # a vocabulary made from the training texts says nothing of the language
    assert 0 < found["the"] < found["risotto"] == found["why"] < found["loan"]


def test_a_phrase_stays_in_its_sentence_and_ignores_padding():
    sentences = torch.tensor([0.0, 1, 1, 1, 1, 2, 2, 0, 0])
    x = torch.column_stack([torch.eye(9), torch.arange(9), sentences]) * (sentences > 0)[:, None]
    x = x[None]
    assert phrases(x, torch.eye(9))[0, 4].nonzero().flatten().tolist() == [2, 3, 4, 11, 12, 13]
    scores = torch.eye(9)[None, :, [2, 5]] + 5 * (sentences == 0)[None, :, None]
    best, spans = best_phrases(scores, x)
    assert (best.tolist(), spans.tolist()) == ([[1, 1]], [[[1, 4], [5, 6]]])


@pytest.mark.parametrize("count", [1, 29, 30, 31, 53, 54, 500])
def test_the_windows_hold_every_token(reader, count):
    text = " ".join("abcdefghijklmnopqrstuvwxyz"[index % 26] for index in range(count))
    read = reader.read(text)
    spans = {read.passage(place, place) for place in range(read.tensor.size)}
    assert spans - {None} == {(2 * index, 2 * index + 1) for index in range(count)}


def test_the_limit_counts_each_token_once(text_models):
    spec = open_bundle(text_models / "cbm").manifest.input.model_copy(update={"max_tokens": 100})
    TextReader(spec).read("a " * 100)
    with pytest.raises(conceptserve.InvalidInputError, match=r"got 101 tokens .* at most 100"):
        TextReader(spec).read("a " * 101)


def test_a_special_token_in_a_text_is_only_text(reader):
    separator = reader.tokenizer.token_to_id("[SEP]") + 1
    assert (reader.read("a [SEP] b").tensor == separator).sum() == 1


@given(st.text(min_size=1, max_size=80))
def test_every_passage_of_any_text_is_inside_it(reader, text):
    read = reader.read(text := f"a {text}")
    for place in range(read.tensor.size):
        if span := read.passage(place - 2, place + 2):
            assert 0 <= span[0] < span[1] <= len(text)
            assert text[slice(*span)] == text[slice(*span)].strip()


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=60))
def test_groups_cover_every_text_once_within_their_limits(lengths):
    groups = length_groups(lengths := np.array(lengths), spare=12, most=1024)
    assert sorted(np.concatenate(groups).tolist()) == list(range(len(lengths)))
    for own in (lengths[group] for group in groups):
        assert (own.max() - own).sum() <= 12
        assert len(own) == 1 or len(own) * own.max() <= 1024


def test_a_long_text_does_not_make_its_neighbours_long(text_models):
    predictor, shapes = Predictor(open_bundle(text_models / "cbm"), "cpu"), []
    session = predictor._session
    real = session.run
    session.run = lambda batch, names: shapes.append(batch.shape) or real(batch, names)
    conceptserve.LocalModel(predictor).predict_batch([FILLER, FILLER * 9, FILLER])
    assert shapes == [(2, 1, 7), (1, 2, 32)]


def test_ragged_rows_come_back_padded_only_to_each_other():
    rows = [np.full(shape, 1 + index) for index, shape in enumerate([(1, 2), (3, 4), (1, 3)])]
    array = RaggedArray.of(rows, "int32")
    assert array[[2, 0]].tolist() == [[[3, 3, 3]], [[1, 1, 0]]]
    assert np.array_equal(array[:], stacked(rows))
    assert unpadded_shapes(array[:]).tolist() == [[1, 2], [3, 4], [1, 3]]


def test_tuning_changes_the_encoder_unless_it_is_turned_off(text_models, reviews, where):
    settings = {"tuned_blocks": 0, "epochs": 10}
    made_up_reviews.train("cbm", reviews, settings, **where)
    name = "encoder.layer.0.output.dense.weight"
    pretrained = load_file(reviews.with_name("encoder") / "model.safetensors")[name]
    frozen, tuned = (
        load_file(folder / "cbm-1.safetensors")[f"trunk.scaling.net.{name}"]
        for folder in (where["checkpoints"], text_models.with_name("checkpoints"))
    )
    assert frozen.equal(pretrained)
    assert not tuned.equal(pretrained)


@pytest.mark.parametrize(
    ("settings", "has_instructions", "expected"),
    [
        ({}, True, torch.bfloat16),
        ({}, False, torch.float32),
        ({"mixed_precision": False}, True, torch.float32),
    ],
)
def test_a_cpu_tunes_in_bfloat16_if_it_can_and_measures_in_float32(
    reviews, monkeypatch, settings, has_instructions, expected
):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_instructions)
    settings = settings | {"text": "review", "concepts": made_up_reviews.CONCEPTS, "epochs": 1}
    settings["backbone"] = str(reviews.with_name("encoder"))
    model, dataset, _ = prepare_run(
        FAMILIES["cbm"], reviews, NO_HINTS, "m", "mood", settings, None, None
    )
    seen = set()
    model.trunk.scaling.net.encoder.layer[0].output.dense.register_forward_hook(
        lambda module, _, y: seen.add((y.requires_grad, y.dtype))
    )
    fit(model, Feed(model, dataset, model.recipe))
    assert seen == {(True, expected), (False, torch.float32)}


def test_long_texts_get_the_same_gradient_in_parts(text_models, reader, monkeypatch):
    spec = read_checkpoint(text_models.with_name("checkpoints") / "cbm-1.safetensors").input
    encoder = text_encoder.TextEncoder(spec)
    tokens = torch.from_numpy(stacked([reader.read(FILLER * n).tensor for n in (1, 30)]))

    def gradient():
        weight = encoder.net.encoder.layer[0].output.dense.weight
        return torch.autograd.grad(encoder(tokens)[..., 0].sum(), weight)[0]

    whole = gradient()
    monkeypatch.setattr(text_encoder, "_TOKENS_AT_ONCE", 64)
    assert torch.allclose(gradient(), whole, atol=1e-3)
    assert whole.any()


def test_a_baseline_is_tuned_on_the_same_encoder(reviews, where):
    bundle = made_up_reviews.train("cbm", reviews, baseline=True, **where)
    assert open_bundle(bundle).manifest.metrics["val_baseline_accuracy"] > 0.5


def test_the_default_encoder_is_pinned():
    class Recorder:
        @staticmethod
        def from_pretrained(name, revision, trust_remote_code):
            return name, len(revision), trust_remote_code

    default = text_encoder.DEFAULT_ENCODER
    assert text_encoder.from_pretrained(Recorder, default) == (default, 40, False)
    assert text_encoder.from_pretrained(Recorder, "a/b@123") == ("a/b", 3, False)


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_the_tokenizer_is_a_checked_file_of_the_bundle(text_models, tmp_path, family):
    bundle = shutil.copytree(text_models / family / "1", tmp_path / family / "1")
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    assert manifest["format_version"] == 2
    assert "tokenizer" not in manifest["input"]
    with (bundle / "tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(BundleError, match=r"tokenizer\.json doesn't match its SHA-256"):
        conceptserve.load(bundle)


def test_serving_a_text_needs_neither_torch_nor_transformers(text_models):
    program = (
        "import sys, conceptserve; conceptserve.load(sys.argv[1]).predict('Attentive staff.');"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, text_models / "cbm"], capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr
