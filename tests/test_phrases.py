"""Concepts from phrases, and names suggested from them. Nothing here downloads a model."""

import csv
import json
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from conceptserve import Client, ConceptServeError, Intervention, InvalidInputError, load
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.app import app
from conceptserve_training import export, train
from conceptserve_training.audit.auditing import audit
from conceptserve_training.data.concepts import MISSING
from conceptserve_training.data.dataset import Example
from conceptserve_training.data.phrases import (
    Phrase,
    concepts_by_phrase,
    parse_phrases,
    read_phrases,
)
from conceptserve_training.inputs import toy_data
from conceptserve_training.inputs.images.kind import ImageKind
from conceptserve_training.inputs.images.siglip import ImageTextModel
from conceptserve_training.inputs.phrase_labels import soft_labels
from conceptserve_training.loop.resuming import ResumeFile
from conceptserve_training.revise.disabling import disable
from conceptserve_training.revise.renaming import rename
from servers import fetch, serving

LINES = ["Across", "a tall bar | down=long,short", "noise", "no bar across | down=none", "wide"]
KEPT = ["Across", "a tall bar", "no bar across", "wide"]
QUICK = {"epochs": 8}


def stand_in(kind, examples, phrases, labeller, device):
    """Measures the toy pictures' bars. It gets "no bar across" wrong, and "noise" is random."""
    lit = [np.asarray(kind.picture(one, 1)[0].convert("L")) > 200 for one in examples]
    width, height = (np.array([one.any(axis).sum() for one in lit]) for axis in (0, 1))
    noise = np.random.default_rng(0).normal(size=len(lit))
    scores = {"across": width, "wide": width, "a tall bar": height, "no bar across": height}
    return np.stack([scores.get(phrase.lower(), noise) for phrase in phrases], 1).astype(float)


@contextmanager
def scoring():
    with mock.patch.object(ImageKind, "phrase_scores", stand_in):
        yield


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a run by the command line, and what it printed."""
    root = tmp_path_factory.mktemp("phrases")
    data = toy_data.write("image", root, with_concepts=True)
    (root / "phrases.txt").write_text("\n".join(LINES))
    folders = ["--out", root / "exported", "--checkpoints", root / "checkpoints"]
    options = ["--concept-names", root / "phrases.txt", "--set", "epochs=8", *folders]
    with scoring():
        return root, command("train", "cbm", data, *options)


@pytest.fixture
def root(trained):
    with mock.patch.object(ImageKind, "phrase_scores", side_effect=AssertionError("scored again")):
        yield trained[0]


@pytest.fixture
def bundle(root):
    return root / "exported" / "easy" / "1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding, end):
    lines = ["a café", "", "# birds", " - red\xa0 wing ", "RED WING | wing=red", "2. tail\tlong\t"]
    (file := tmp_path / "phrases.txt").write_bytes(end.join(lines).encode(encoding))
    assert read_phrases(file) == [("a café", ""), ("red wing", "wing=red"), ("tail", "long")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n# nothing\r\n", "got no phrase"),
        (b"red, blue, green", "got only 'red, blue, green'; expected two or more"),
        (b"red\n| wing", "line 2: .* expected a phrase"),
        (b"red | a\nblue\nred | b", "line 3: .* expected one tie each"),
        (b"{\\rtf1 red\nblue}", "Save it as a UTF-8"),
        (b"PK\x03\x04\x00\x00", "Save it as a UTF-8"),
        ("красный\nсиний".encode("windows-1251"), "Save it as a UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (file := tmp_path / "phrases.txt").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_phrases(file)


def examples_with(**columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [Example(row, "", None, "", row) for row in rows]


def test_phrases_are_tied_to_columns_values_and_classes(tmp_path, capsys):
    (by_class := tmp_path / "classes.csv").write_text("class,flies\nemu,0\nowl,1\n")
    rows = examples_with(red_wing=["1.0", "no", ""], size=["Big", "small", "NA"])
    lines = ["Red wing", "large | size=big", "in the air | flies", "size", "old | age=2"]
    vocabulary = concepts_by_phrase(parse_phrases(lines), rows, ["emu", "owl"], by_class)
    unknown = [MISSING] * 3
    labels = vocabulary.encode(rows, np.array([1, 0, 1])).T.tolist()
    assert labels == [[1, 0, MISSING], [1, 0, MISSING], [1, 0, 1], unknown, unknown]
    assert "tied to 'age', which the data lacks" in capsys.readouterr().err
    assert vocabulary.concepts[-1].tied_labels(examples_with(Age=["2.0", "3"])) == [1, 0]


@pytest.mark.parametrize("tie", ["size", "size=huge"])
def test_a_tie_needs_a_value_that_its_column_has(tie):
    with pytest.raises(InvalidInputError, match="expected size=VALUE, with one of 'big', 'small'"):
        concepts_by_phrase(
            [Phrase("large", tie)], examples_with(size=["big", "small"]), ["a"], None
        )


def test_labels_ignore_what_all_phrases_share_and_any_later_examples():
    scores = np.random.default_rng(0).normal(size=(50, 10))
    labels = soft_labels(scores, 40)
    np.testing.assert_allclose(soft_labels(scores + np.arange(50)[:, None], 40), labels, atol=1e-6)
    np.testing.assert_array_equal(soft_labels(scores[:40], 40), labels[:40])


def test_training_drops_and_reports_what_it_cannot_fit(trained, bundle):
    manifest = open_bundle(bundle).manifest
    assert [(one.name, one.model_labelled) for one in manifest.concepts] == [
        (n, True) for n in KEPT
    ]
    metrics = manifest.metrics
    assert metrics["val_phrase_fit/noise"] < 0.5 < metrics["val_phrase_fit/wide"]
    assert metrics["test_accuracy"] > 0.9
    assert metrics["test_phrase_auc/Across"] > 0.95 > 0.2 > metrics["test_phrase_auc/no bar across"]
    assert "test_phrase_auc/wide" not in metrics
    assert f"model-labelled by {ImageKind.default_labeller}" in trained[1]
    assert "Dropped 1 of 5 phrases: 'noise'" in trained[1]
    assert "3 of 4 have true labels" in trained[1]


def logits(bundle, root):
    outcomes = load(bundle).predict_batch([root / f"{index}.png" for index in range(6)])
    return [one.explanation.logit for one in outcomes]


def test_a_resumed_run_without_ties_gives_the_same_model(root, bundle, where):
    """So true labels have no part in training. It stops after the phrases have been dropped."""
    untied = [line.partition("|")[0] for line in LINES]
    options = {"concept_names": untied, "settings": QUICK, **where}
    with scoring():
        stop = mock.patch("torch.onnx.export", side_effect=KeyboardInterrupt)
        with stop, pytest.raises(KeyboardInterrupt):
            train("cbm", root / "easy.csv", **options)
        with pytest.raises(InvalidInputError, match=r"the unfinished run .* had phrases="):
            train("cbm", root / "easy.csv", resume=True, **options | {"concept_names": KEPT})
        with mock.patch.object(ResumeFile, "save") as save:
            resumed = train("cbm", root / "easy.csv", resume=True, **options)
    assert not save.called
    assert logits(resumed, root) == pytest.approx(logits(bundle, root), abs=1e-5)


def test_export_evaluate_and_disable_do_without_the_labeller(root, bundle, tmp_path, capsys):
    again = export(root / "checkpoints" / "easy-1.safetensors", out=tmp_path)
    old, new = (open_bundle(path).manifest for path in (bundle, again))
    assert (new.concepts, new.named_concepts) == (old.concepts, old.named_concepts)
    scores = json.loads(command("evaluate", again, root / "easy.csv", "--json"))
    assert scores["accuracy"] == pytest.approx(old.metrics["test_accuracy"])
    result = disable(again, root / "easy.csv", ["no bar across"], None)
    assert "differs from the model's training data" not in capsys.readouterr().err
    assert result.accuracy["test"] > 0.9
    terms = load(result.bundle).predict(root / "0.png").explanation.terms
    assert {one.concept_name for one in terms} == set(KEPT) - {"no bar across"}


def test_hard_concepts_a_baseline_and_folds_work_with_phrases(root, where):
    settings = {"epochs": 4, "hard": True, "folds": 2}
    with scoring():
        bundle = train(
            "cbm", root / "easy.csv", concept_names=LINES, settings=settings, baseline=True, **where
        )
    manifest = open_bundle(bundle).manifest
    assert {one.measure for one in manifest.concepts} == {"presence"}
    assert min(manifest.metrics[key] for key in ("cv_accuracy", "test_baseline_accuracy")) > 0.6


def test_a_senn_on_these_concepts_keeps_the_marks(root, where):
    cbm = root / "checkpoints" / "easy-1.safetensors"
    train("senn", root / "easy.csv", concepts_from=cbm, settings=QUICK, **where)
    again = export(where["checkpoints"] / "easy-1.safetensors", out=where["out"])
    concepts = open_bundle(again).manifest.concepts
    assert [(one.name, one.model_labelled) for one in concepts] == [(name, True) for name in KEPT]


def test_corrections_change_the_label(root, bundle):
    values = {"Across": "no", "wide": False, "a tall bar": "yes", "no bar across": 0.9}
    interventions = [Intervention(name, value=value) for name, value in values.items()]
    prediction = load(bundle).predict(root / "0.png", interventions=interventions)
    assert (prediction.original.label, prediction.label) == ("dash", "pole")


def test_the_mark_is_on_the_wire(root, directory, garment):
    shutil.copytree(root / "exported" / "easy", directory / "easy")
    with serving(directory) as server, Client(server.grpc) as client:
        for name, expected in (("easy", True), ("fashion", False)):
            terms = client.predict(name, garment).explanation.terms
            shown = [*terms, *client.get_model(name).concepts, client.get_concept(name, 0)]
            assert {one.model_labelled for one in shown} == {expected}
            concepts = fetch(server, f"/v1/models/{name}").json["model"]["concepts"]
            assert {one["modelLabelled"] for one in concepts} == {expected}


def test_the_mark_is_shown_in_a_terminal_and_a_notebook(root, bundle):
    model, note = load(bundle), "* Model-labelled"
    predictions = model.predict_batch([root / "0.png"])
    printed = command("predict", bundle, root / "0.png")
    assert "a tall bar: absent*" in printed
    assert "% match" in printed
    assert note in printed
    for result in (predictions, predictions[0], model.get_model()):
        assert note in result._repr_html_()
        assert result.to_dataframe()["model_labelled"].dropna().all()
    assert all(note in one.plot().get_xlabel() for one in (predictions[0], model.get_model()))
    assert "model-labelled" in model.get_concept(0)._repr_html_()


def test_the_audit_gives_each_phrases_agreement(root, bundle, tmp_path):
    renamed = rename(bundle, [("Across", "a bar across")], tmp_path)
    card = audit(renamed, root / "easy.csv", effort=0.05)
    areas = {name: one.auc for name, one in card.report.named.concepts.items()}
    assert areas["wide"] is None
    assert areas["no bar across"] < 0.2 < 0.95 < min(areas["a bar across"], areas["a tall bar"])
    findings = {one.check: one.message for one in card.report.findings}
    assert "1 of the 3 model-labelled" in findings["agreement"]
    assert "'no bar across'" in findings["agreement"]
    assert findings["model-labelled"].endswith("may be wrong: 'wide'.")
    assert "Agreement with true labels" in card.html.read_text()


def test_the_audit_finds_labels_that_training_lacked(root, bundle, tmp_path):
    with (root / "easy.csv").open() as file:
        rows = [[root / r["path"], r["across"], r["label"]] for r in csv.DictReader(file)]
    with (tmp_path / "later.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "Wide", "label"], *rows[:60]])
    concepts = audit(
        bundle, tmp_path / "later.csv", out=tmp_path, effort=0.05
    ).report.named.concepts
    assert [name for name, one in concepts.items() if one.auc is not None] == ["wide"]
    assert concepts["wide"].auc > 0.95


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("protopnet", {}, "protopnet takes no --concept-names"),
        ("cbm", {"concepts": ["across"]}, "both as --concept-names and in another way"),
        ("cbm", {"mode": "joint"}, "expected 'sequential' with phrases"),
        ("cbm", {"min_fit": 1, "epochs": 1}, "no phrase could be fitted: .* lower min_fit"),
    ],
)
def test_options_that_do_not_suit_phrases_are_refused(root, where, family, settings, message):
    with scoring(), pytest.raises(InvalidInputError, match=message):
        train(family, root / "easy.csv", concept_names=LINES, settings=settings, **where)


def test_a_table_takes_no_phrases(penguins_csv, where):
    with pytest.raises(InvalidInputError, match="got table data; expected image"):
        train("cbm", penguins_csv, label="species", concept_names=LINES, **where)


def test_suggested_names_are_marked_until_a_person_renames_them(directory, tmp_path):
    def by_brightness(kind, examples, phrases, labeller, device):
        levels = np.array([one.content.mean() for one in examples])
        assert max(one.content.shape[0] for one in examples) <= 28
        return np.outer(levels - np.median(levels), [1, -1])

    (file := tmp_path / "phrases.txt").write_text("light\ndark\n")
    model, options = directory / "fashion", ["--suggest", file, "--labeller", "mine"]
    with mock.patch.object(ImageKind, "phrase_scores", by_brightness):
        assert "Nothing was renamed" in command("rename", model, *options)
        assert open_bundle(model).version == 1
        found = json.loads(command("rename", model, *options, "--apply", "--json", 0, 1, 2))
    best = [next(iter(one["phrases"])) for one in found["suggestions"]]
    assert set(best) == {"light", "dark"}
    manifest = open_bundle(model).manifest
    names = [f"{name} #{i}" if best.count(name) > 1 else name for i, name in enumerate(best)]
    assert [one.name for one in manifest.concepts if one.model_labelled] == names
    assert manifest.provenance.changes[-1].endswith("as mine suggested")
    concepts = open_bundle(rename(model, [("1", "collar")], None)).manifest.concepts
    assert [i for i, one in enumerate(concepts) if one.model_labelled] == [0, 2]


def test_only_learned_concepts_with_pictures_get_suggestions(root, bundle, directory):
    for model in (bundle, directory / "penguins"):
        with pytest.raises(
            InvalidInputError, match="no concept is a learned concept with pictures"
        ):
            command("rename", model, "--suggest", root / "phrases.txt")


@pytest.fixture
def tiny_siglip(tmp_path):
    """The folder of a SigLIP with random weights."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "red": 2, "blue": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    images = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 4, "max_position_embeddings": 4},
        vision_config=sizes | {"image_size": 16, "patch_size": 8},
    )
    transformers.SiglipModel(config).save_pretrained(folder := tmp_path / "siglip")
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder)
    return str(folder)


def test_a_local_model_scores_once_and_then_reads_its_cache(tiny_siglip):
    pictures = [Image.new("RGB", (20, 30), "red"), Image.linear_gradient("L")]
    phrases = ["Red", "blue", "blue " * 9]
    scores = ImageTextModel(tiny_siglip).similarities(pictures, 2, phrases)
    assert scores.shape == (2, 3)
    assert len(np.unique(scores)) == 6
    with mock.patch.dict(sys.modules, transformers=None):
        model = ImageTextModel(tiny_siglip)
        again = model.similarities(pictures[::-1], 2, ["blue", "red"])
        np.testing.assert_allclose(again, scores[::-1, 1::-1], atol=1e-6)
        with pytest.raises(ConceptServeError, match=r"pip install '.\[phrases\]'"):
            model.similarities(pictures, 2, ["green"])


def test_training_uses_the_labeller_that_is_set(trained, tiny_siglip, where):
    settings = {"labeller": tiny_siglip, "min_fit": -1, "epochs": 3}
    data = trained[0] / "easy.csv"
    bundle = train(
        "cbm", data, concept_names=["red", "blue", "red blue"], settings=settings, **where
    )
    manifest = open_bundle(bundle).manifest
    assert (len(manifest.concepts), manifest.provenance.recipe["labeller"]) == (3, tiny_siglip)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(ConceptServeError, match=r"labeller: can't load .* expected an image-text"):
        ImageTextModel(str(tmp_path)).similarities([], 0, ["red"])
    with pytest.raises(InvalidInputError, match="is not a folder"):
        ImageTextModel(str(tmp_path / "absent"))
