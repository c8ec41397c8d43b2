"""Reading texts to train on, splitting them, and labelling them with phrases."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

import conceptserve_training
import made_up_reviews
from conceptserve.bundle.reading import open_bundle
from conceptserve.errors import InvalidInputError
from conceptserve.tables.table import NO_HINTS, Table
from conceptserve_training.data.sources import read_source
from conceptserve_training.families import find_family
from conceptserve_training.inputs.texts.labellers import phrase_scores
from conceptserve_training.loop.preparation import prepare_run
from conceptserve_training.recipe import Recipe

AWKWARD = [
    *("NA", "None", "1,200", "007", "  padded  ", "two\r\nlines\n", "\nHello, you\n"),
    *('"Great" place', 'a "" b', "one; two; three", "crème 😀 好", "long " * 6000, "Total"),
]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "xlsx": lambda frame, path: frame.replace("\r", "_x000D_", regex=True).to_excel(path),
}


def texts_in(data, column="note"):
    return [one.content for one in read_source(data, recipe=Recipe(text=column)).examples]


def prepared(family, data, label="mood", **settings):
    return prepare_run(find_family(family), data, NO_HINTS, "m", label, settings, None, None)[1]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("suffix", [*WRITERS, None])
def test_a_text_is_read_as_it_was_written(suffix, tmp_path):
    data = frame = pd.DataFrame({"Note": AWKWARD, "label": "a"})
    if suffix:
        WRITERS[suffix](frame, data := tmp_path / f"notes.{suffix}")
    assert texts_in(data) == AWKWARD


def test_a_text_of_the_greatest_length_fits_in_a_cell(tmp_path):
    text = 'é,"\n' * 25_000
    pd.DataFrame({"note": [text, "b"], "label": "a"}).to_csv(tmp_path / "t.csv", index=False)
    assert texts_in(tmp_path / "t.csv") == [text, "b"]


def test_punctuation_in_texts_is_not_taken_for_the_layout(tmp_path):
    alone = Table(write(tmp_path / "a.csv", "note\nhot; dry\ncold; wet\n"), text="note")
    assert [row for _, row in alone.good_rows()] == [{"note": "hot; dry"}, {"note": "cold; wet"}]
    unquoted = write(tmp_path / "b.tsv", 'note\tlabel\n"Great" place, no?\ta\nNo, "bad"\tb\n')
    assert texts_in(unquoted) == ['"Great" place, no?', 'No, "bad"']


def test_json_lines_are_a_table(tmp_path):
    lines = '\ufeff{"x": 1.5, "label": ["a", "b"]}\r\n\n{"y": "no", "x": null, "label": "a"}\n'
    assert list(Table(write(tmp_path / "t.ndjson", lines)).good_rows()) == [
        (1, {"x": "1.5", "label": '["a", "b"]', "y": ""}),
        (3, {"x": "", "label": "a", "y": "no"}),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"x": 1', "line 2: not valid JSON"),
        (b"[1]", "line 2: got .1.; expected an object"),
        (b'{"x": 1, "x": 2}', "line 2: got 'x' twice"),
        (b'{"x": "\\ud83d"}', "line 2: got half of a surrogate pair"),
        (b'{"x": "caf\xe9"}', "is not UTF-8"),
    ],
)
def test_a_bad_json_line_is_named(line, message, tmp_path):
    with pytest.raises(InvalidInputError, match=message):
        read_source(write(tmp_path / "t.jsonl", b'{"x": 1, "label": "a"}\n' + line))


def test_split_files_may_be_json_lines_unless_there_are_other_tables(tmp_path):
    for name in ("train", "test"):
        write(tmp_path / f"{name}.jsonl", json.dumps({"note": name, "label": "a"}))
    source = read_source(tmp_path, recipe=Recipe(text="note"))
    assert [(e.content, e.split) for e in source.examples] == [("train", "train"), ("test", "test")]
    write(tmp_path / "train.csv", "note,label\nfrom the CSV,a\n")
    assert texts_in(tmp_path) == ["from the CSV"]


def test_class_folders_of_text_files(tmp_path, capsys):
    write(tmp_path / "train/good/1.txt", "\ufeffcrème\r\nbrûlée ")
    write(tmp_path / "test/bad/deep/2.TXT", "NA")
    write(tmp_path / "test/bad/notes.pdf", "")
    source = read_source(tmp_path)
    found = {(one.content, one.label, one.split) for one in source.examples}
    assert found == {("crème\r\nbrûlée ", "good", "train"), ("NA", "bad", "test")}
    assert "Ignoring 1 files of unsupported types: '.pdf'" in capsys.readouterr().err
    with pytest.raises(InvalidInputError, match=r"text: got 'note', but .* has no columns"):
        prepared("linear", tmp_path, None, text="note")
    write(tmp_path / "train/good/3.txt", b"caf\xe9 au lait")
    with pytest.raises(InvalidInputError, match=r"3\.txt: got the byte 0xe9 at 3; expected UTF-8"):
        read_source(tmp_path)


def test_notes_among_images_are_still_ignored(tmp_path):
    for name in ("a/1.png", "a/1.txt", "b/2.txt", "train.jsonl"):
        write(tmp_path / name, b"\xff")
    source = read_source(tmp_path)
    assert (source.kind, [one.content.name for one in source.examples]) == ("image", ["1.png"])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("linear", {"text": "reveiw"}, "no text column 'reveiw'; expected one of 'review'"),
        ("linear", {"text": "mood"}, "'mood', which another option names too"),
        ("gam", {"text": "review"}, "can't learn from text data.*suits .*'linear'"),
        ("protopnet", {}, "pass --text 'review'"),
        ("linear", {"text": "review", "image_size": 32}, "image_size: got 32 with text"),
        ("protonet", {"text": "review", "crop": 0.5}, "crop: got 0.5 with text"),
        ("protopnet", {"text": "review", "normal": "happy"}, "normal: got 'happy' with text"),
    ],
)
def test_what_does_not_suit_text_is_refused(family, settings, message, reviews):
    with pytest.raises(InvalidInputError, match=message):
        prepared(family, reviews, **settings)


def test_every_blank_or_long_text_is_named(reviews):
    frame = pd.read_csv(reviews)
    frame.loc[[3, 5, 8], "review"] = [None, " \n", "a" * 100_001]
    with pytest.raises(InvalidInputError, match="3 examples can't be read") as caught:
        prepared("linear", frame, text="review")
    for part in ("3: got an empty text", "5: got ' \\n'", "8: got 100,001 characters"):
        assert f"position {part}" in str(caught.value)


def test_training_says_what_the_input_is(reviews, capsys):
    prepared("linear", reviews, text="review")
    assert "The other columns are not inputs: 'stars', 'food'" in capsys.readouterr().err
    prepared("linear", reviews)
    assert "pass --text 'review'" in capsys.readouterr().err
    prepared("linear", reviews, without=["review"])
    assert "--text" not in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_lists_of_words_in_place_of_texts_get_a_warning(suffix, reviews, tmp_path, capsys):
    prepared("linear", reviews, text="review")
    assert "look like lists" not in capsys.readouterr().err
    rows = pd.read_csv(reviews)
    WRITERS[suffix](rows.assign(review=rows.review.str.split()), data := tmp_path / f"t.{suffix}")
    prepared("linear", data, text="review")
    assert "look like lists" in capsys.readouterr().err


def test_copies_share_a_drawn_split_whatever_their_labels(capsys):
    texts = [f"note number {n}" for n in range(60)]
    texts += [f" NOTE  number {n}\n" for n in range(60)]
    frame = pd.DataFrame({"note": texts, "mood": [*"ab" * 30, *"aabb" * 15]})
    splits = prepared("linear", frame, text="note").splits.values()
    numbers = [{one.content.split()[-1] for one in split.examples} for split in splits]
    assert sum(map(len, numbers)) == 60
    assert "Warning" not in capsys.readouterr().err


def test_one_copy_costs_no_small_class_its_training_examples():
    rows = [(f"note {label} {n}", f"c{label}") for label in range(40) for n in range(3)]
    frame = pd.DataFrame([*rows, rows[0]], columns=["note", "mood"])
    dataset = prepared("linear", frame, text="note", test_fraction=0, val_fraction=0.4)
    assert len(set(dataset.splits["train"].labels)) == len(set(dataset.splits["val"].labels)) == 40


def test_even_one_copy_across_given_splits_is_reported(capsys):
    frame = pd.DataFrame({"note": [f"note {n}" for n in range(400)], "mood": [*"ab" * 200]})
    frame["split"] = ["train"] * 150 + ["val"] * 50 + ["test"] * 200
    frame.loc[399, "note"] = "Note  7"
    prepared("linear", frame, text="note")
    said = capsys.readouterr().err
    assert "1 of the 200 test examples are copies of training texts" in said
    assert "position 399 and the DataFrame, position 7" in said


@pytest.mark.parametrize("family", ["linear", "cbm"])
@pytest.mark.parametrize(
    ("options", "score", "least"),
    [
        ({"task": "regression", "label": "stars", "weights": "weight"}, "test_r2", 0.5),
        (
            {"task": "multilabel", "label": "tags", "group": None, "time": "original"},
            "test_auc",
            0.7,
        ),
        (
            {"label": "glad", "positive": True, "costs": (3, 1), "settings": {"folds": 2}},
            "test_auc",
            0.8,
        ),
    ],
    ids=["regression", "multilabel", "threshold"],
)
def test_texts_have_the_targets_that_tables_have(family, options, score, least, reviews, tmp_path):
    frame = pd.read_csv(reviews)
    frame["weight"], frame["glad"] = 1 + frame.original % 3, frame.stars > 3
    frame["tags"] = [[mood, food] for mood, food in zip(frame.mood, frame.food, strict=True)]
    WRITERS["jsonl"](frame, data := tmp_path / "reviews.jsonl")
    (tmp_path / "encoder").symlink_to(reviews.with_name("encoder"))
    bundle = made_up_reviews.train(family, data, out=tmp_path, checkpoints=tmp_path, **options)
    assert open_bundle(bundle).manifest.metrics[score] > least


def test_a_phrase_is_scored_by_the_sentence_that_fits_it_best(reviews):
    encoder, phrases = str(reviews.with_name("encoder")), ["The soup was stale.", "Careless staff."]
    texts = ["We sat down. The soup was stale.", "we sat down " * 200 + ". Careless staff.", "Hi"]
    scores = phrase_scores(texts, phrases, encoder, "cpu")
    assert np.isclose(scores, 1, atol=1e-5).tolist() == [[True, False], [False, True], [False] * 2]
    assert phrase_scores(texts[2:], phrases, encoder, "cpu") == pytest.approx(scores[2:], abs=1e-5)


def test_an_entailment_model_may_label(reviews, tmp_path):
    encoder, labels = reviews.with_name("encoder"), {0: "neutral", 1: "ENTAILMENT"}
    config = BertConfig.from_pretrained(encoder, id2label=labels, initializer_range=0.5)
    (model := BertForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(encoder)).save_pretrained(tmp_path)
    texts, phrases = ["We sat down. Careless staff.", "soup " * 99], ["rude", "tasty soup"]
    with torch.no_grad():
        logits = model(**tokenizer(texts[0], phrases[1], return_tensors="pt")).logits
    scores = phrase_scores(texts, phrases, str(tmp_path), "cpu")
    assert scores[0, 1] == pytest.approx(float(logits.log_softmax(1)[0, 1]), abs=1e-4)


def test_a_cbm_learns_from_phrases_alone(reviews, tmp_path):
    encoder = str(reviews.with_name("encoder"))
    bundle = conceptserve_training.train(
        "cbm",
        reviews,
        text="review",
        label="mood",
        concept_names=["Attentive staff. | service=good", "Careless staff. | service=bad"],
        settings={"backbone": encoder, "labeller": encoder, "learning_rate": 0.02, "min_fit": 0},
        out=tmp_path,
        checkpoints=tmp_path,
    )
    manifest = open_bundle(bundle).manifest
    assert [concept.model_labelled for concept in manifest.concepts] == [True, True]
    # A labeller with random weights knows no meanings, but the concepts must follow its labels.
    assert manifest.metrics["val_phrase_fit/Careless staff."] > 0.5
    assert "test_phrase_auc/Careless staff." in manifest.metrics


def test_a_language_without_spaces_is_explained(capsys):
    from conceptserve_training.inputs.texts.tokenizing import words_spec

    texts = [f"อาหารอร่อย{chr(0xE01 + index)}" for index in range(20)]
    with pytest.raises(InvalidInputError, match="If the language has no spaces"):
        words_spec(texts)
    words_spec([*texts, "มาก", "มาก"])
    assert "91% of the words are too rare" in "".join(capsys.readouterr())


def test_every_file_that_is_not_utf_8_is_named(tmp_path):
    write(tmp_path / "good/1.txt", "crème".encode("utf-16"))
    write(tmp_path / "bad/2.txt", "crème".encode("cp1252"))
    with pytest.raises(InvalidInputError, match=r"(?s)2 examples .*2\.txt: .*1\.txt: got the byte"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("good/screenshot.png", "Ignoring 2 .txt files, since there are images, such as"),
        ("index.csv", "Reading the table index.csv, and not the folders of .txt files"),
    ],
)
def test_training_names_the_file_that_it_reads_in_place_of_texts(stray, message, tmp_path, capsys):
    for name in ("good/1.txt", "bad/2.txt", stray):
        write(tmp_path / name, "file,author\n1.txt,Ann\n")
    read_source(tmp_path)
    assert message in capsys.readouterr().err


def test_a_split_in_json_lines_is_not_left_out_silently(tmp_path, capsys):
    write(tmp_path / "train.csv", "note,label\nfrom the CSV,a\n")
    for name in ("train", "test", "notes"):
        write(tmp_path / f"{name}.jsonl", json.dumps({"note": name, "label": "a"}))
    assert texts_in(tmp_path) == ["from the CSV"]
    assert "Ignoring 'test.jsonl'. Save" in capsys.readouterr().err


def test_a_file_with_no_header_is_told_of_columns(tmp_path):
    with pytest.raises(InvalidInputError, match=r"no text column 'note'.*no header.*--columns"):
        texts_in(write(tmp_path / "t.csv", "The soup was stale.,bad\nA tasty pasta!,good\n"))


def test_a_last_column_of_ids_is_named_as_the_label(reviews):
    frame = pd.read_csv(reviews).drop_duplicates("review").reset_index()[["review", "index"]]
    with pytest.raises(InvalidInputError, match=r"'index', with .* as the label; .* --label"):
        prepared("linear", frame, None, text="review")


def test_only_families_that_read_texts_are_advised_for_a_task(reviews):
    with pytest.raises(InvalidInputError, match=r"These families can: 'cbm', 'linear'$"):
        prepared("protonet", reviews, "stars", text="review", task="regression")


def test_a_few_right_answers_are_not_called_chance(where, capsys):
    rows = [(f"{mood} soup number {n}", mood) for mood in ("tasty", "stale") for n in range(6)]
    frame = pd.DataFrame(rows, columns=["note", "label"])
    conceptserve_training.train("linear", frame, text="note", settings={"folds": 0}, **where)
    said = " ".join(capsys.readouterr().err.split())
    assert "too few validation examples (2) to tell whether the model, with accuracy 100.0%" in said
    assert "stuck at chance" not in said
