"""`train --from`: the concepts that survive keep their names and ids, and stay disabled."""

from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from conceptserve import InvalidInputError, load
from conceptserve.bundle.manifest import ACTIVATIONS, LOGITS, PATCH_SIMILARITIES, ConceptSpec
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.demo import demo_directory
from conceptserve.predictor import Predictor
from conceptserve_training import export, train
from conceptserve_training.exporting.stored_marks import read_marks, with_marks
from conceptserve_training.families.linear import Linear
from conceptserve_training.revise.inherited_settings import inherited_settings
from conceptserve_training.revise.matching import match_concepts
from conceptserve_training.revise.renaming import rename
from conceptserve_training.revise.unlearning import revise
from json_reports import run
from test_new_settings import Changed


def customers(seed=0, regions=("north", "south"), rows=400):
    random = np.random.default_rng(seed)
    age, debt, tenure, noise = random.normal(size=(4, rows))
    region = random.choice(regions, rows)
    left = age + debt - tenure + (region == "south") + 0.3 * noise > 0.5
    columns = {"left": np.where(left, "yes", "no"), "age": age, "region": region}
    return pd.DataFrame(columns | {"debt": debt, "tenure": tenure})


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


def concepts(bundle):
    return open_bundle(bundle).manifest.concepts


def names(bundle):
    return [concept.name for concept in concepts(bundle)]


def disabled(bundle):
    return {concept.name for concept in concepts(bundle) if concept.disabled and not concept.gone}


def outputs(bundle, inputs):
    return Predictor(open_bundle(bundle), "cpu").compute(inputs, maps=True)


def as_trained(where, number, **options):
    (checkpoint,) = where["checkpoints"].glob(f"*-{number}.safetensors")
    return export(checkpoint, out=where["out"].with_name("plain"), **options)


def test_columns_keep_their_names_ids_and_state(where, tmp_path, capsys):
    data = saved(customers(), tmp_path / "first.csv")
    first = train("linear", data, name="churn", label="left", positive="yes", **where)
    assert names(first) == ["age", "region=north", "region=south", "debt", "tenure"]
    run("rename", first, "debt", "what is owed")
    run("disable", first.parent, data, "region")
    later = customers(1, ("east", "north", "south")).drop(columns="age").iloc[:, ::-1]
    later.insert(0, "income", np.arange(400) % 7)
    capsys.readouterr()

    new = train("linear", later, from_bundle=first.parent, **where)
    assert new == first.with_name("4")  # and no version came between
    assert names(new) == [
        *("age (gone)", "region=north", "region=south", "what is owed", "tenure"),
        *("income", "region=east"),
    ]
    assert disabled(new) == {"region=north", "region=south", "region=east"}
    notes = capsys.readouterr().err
    for line in ("positive=yes", "survived (4)", "new (2): 'income'", "gone (1): 'age'"):
        assert line in notes
    model, row = load(new), later.iloc[0].to_dict()
    replies = [model.predict(row | {"region": one}, top_k=7) for one in ("east", "south")]
    assert replies[0].explanation.logit == pytest.approx(replies[1].explanation.logit)
    assert {t.concept_id for t in replies[0].explanation.terms if t.contribution} >= {3, 4}
    assert model.predict(row, interventions={"what is owed": 9}).label == "yes"
    with pytest.raises(InvalidInputError, match="'age'"):
        model.predict(row, interventions={"age": 1})

    # The empty id is free in the version after, and the name lasts.
    again = train("linear", later.assign(visits=np.arange(400) % 3), from_bundle=new, **where)
    assert names(again) == ["visits", *names(new)[1:]]
    assert disabled(again) == disabled(new)


@pytest.mark.parametrize(
    ("family", "settings"), [("gam", {"folds": 3, "learning_rate": 0.2}), ("senn", {"epochs": 10})]
)
def test_moving_concepts_changes_no_answer(family, settings, where, tmp_path):
    first = train(family, customers(), label="left", settings=settings, **where)
    later = customers(1)[["tenure", "left", "debt", "age"]]
    data = saved(later, tmp_path / "later.csv")
    new = train(family, data, from_bundle=first, **where)
    for name in ("age", "debt", "tenure"):
        assert names(new).index(name) == names(first).index(name)
    assert concepts(new)[1].gone
    row, plain = later.iloc[0].to_dict(), as_trained(where, 2)
    ours, theirs = (load(one).predict(row, top_k=3, counterfactual=True) for one in (new, plain))
    assert ours.classes == theirs.classes
    assert [(t.concept_name, t.value, t.contribution) for t in ours.explanation.terms] == [
        (t.concept_name, t.value, t.contribution) for t in theirs.explanation.terms
    ]
    shapes = [load(one).get_concept(names(one).index("age")).shape for one in (new, plain)]
    assert shapes[0] == shapes[1]
    assert load(new).get_concept(1).disabled
    assert run("audit", new, data, "--effort", 0.05, "--out", tmp_path / "card.html")


def test_a_rule_keeps_a_chosen_name_but_never_an_outdated_threshold(where):
    def table(cut):
        x = np.arange(1000) / 10
        return pd.DataFrame({"x": x, "label": x > cut})

    first = train("tree", table(50), settings={"epochs": 20}, **where)
    old = rename(first, [("0", "chosen")], None)
    new = train("tree", table(50.25), from_bundle=old, **where)
    assert names(new) == ["chosen", *names(as_trained(where, 2, data=table(50.25)))[1:]]
    assert names(new)[1] != names(old)[1]
    assert "chosen" not in names(train("tree", table(20), from_bundle=new, **where))


def test_named_concepts_keep_their_names_when_a_value_is_added(where, tmp_path):
    def table(seed, values):
        frame = customers(seed)
        frame["owes"], frame["stage"] = frame.debt > 0, pd.qcut(frame.age, len(values), values)
        return frame

    data = saved(table(0, ["young", "old"]), tmp_path / "first.csv")
    settings = {"concepts": ["stage", "owes"], "epochs": 20}
    first = train("cbm", data, label="left", settings=settings, **where)
    rename(first, [("stage", "owes"), ("owes", "in debt")], None)
    run("disable", first.parent, data, "in debt")
    later = table(1, ["young", "middle", "old"])
    for _ in range(2):  # the second reads the names from a version that --from made
        new = train("cbm", later, from_bundle=first.parent, **where)
        assert names(new) == ["owes=old", "owes=young", "in debt", "owes=middle"]
        assert disabled(new) == {"in debt"}
    reply = load(new).predict(later.iloc[0].to_dict(), interventions={"owes": "middle"})
    values = {term.concept_id: term.value for term in reply.explanation.terms if term.overridden}
    assert values == {0: "0% likely", 1: "0% likely", 3: "100% likely"}


def test_a_name_gives_way_to_a_new_column(where, capsys):
    first = train("linear", customers(), label="left", **where)
    old = rename(first, [("debt", "income")], None)
    new = train("linear", customers().assign(income=np.arange(400) % 7), from_bundle=old, **where)
    assert names(new) == [*names(first), "income"]
    assert "Can't keep the name 'income'" in capsys.readouterr().err


def marked_pictures(root, labels, seed):
    """Each class has a patch of its own colour, at a random place."""
    random = np.random.default_rng(seed)
    for label in labels:
        (root / label).mkdir(parents=True)
        for index in range(40):
            pixels = random.integers(40, size=(32, 32, 3), dtype=np.uint8)
            y, x = random.integers(26, size=2)
            pixels[y : y + 6, x : x + 6, ["red", "green", "blue"].index(label)] = 255
            Image.fromarray(pixels).save(root / label / f"{index}.png")
    return root


def test_prototypes_are_recognised_by_their_responses(where, tmp_path, capsys):
    data = marked_pictures(tmp_path / "first", ["green", "red"], 0)
    settings = {"joint_epochs": 8, "prototypes_per_class": 1, "augmentation": "none"}
    first = train("protopnet", data, settings=settings, **where)
    rename(first, [("red #1", "ruby")], None)
    old = run("disable", first.parent, data, "green #1")["bundle"]
    # The same data in the same order gives the same prototypes, whatever the classes are called.
    (data / "green").rename(data / "lime")
    new = train("protopnet", data, from_bundle=old, **where)
    assert names(new) == ["green #1 (gone)", "ruby", "lime #1"]
    assert not disabled(new)
    inputs = open_bundle(new).replay()["image"]
    ours, theirs = outputs(new, inputs), outputs(as_trained(where, 2), inputs)
    assert np.array_equal(ours[LOGITS], theirs[LOGITS])
    assert np.array_equal(ours[PATCH_SIMILARITIES][:, [2, 1]], theirs[PATCH_SIMILARITIES])
    # An empty place hides no patch when another concept is disabled.
    revised = run("disable", new, data, "lime #1")["bundle"]
    assert outputs(Path(revised), inputs)[ACTIVATIONS][:, 1].max() == pytest.approx(
        ours[ACTIVATIONS][:, 1].max()
    )
    assert run("audit", revised, data, "--effort", 0.05, "--out", tmp_path / "card.html")

    (data / "lime").rename(data / "green")
    checkpoint = where["checkpoints"] / "first-1.safetensors"
    again = export(checkpoint, from_bundle=old, out=where["out"])
    assert (names(again), disabled(again)) == (["green #1", "ruby"], {"green #1"})
    assert "Every prototype of 'green' is disabled" in capsys.readouterr().err


def test_twins_of_a_disabled_concept_are_disabled_unless_an_enabled_one_is_alike():
    def bundle(*states):
        manifest = open_bundle(demo_directory() / "fashion").manifest
        own = [ConceptSpec(name=str(i), disabled=state) for i, state in enumerate(states)]
        return mock.Mock(manifest=manifest.model_copy(update={"concepts": own}))

    scores = np.array([[0.99, 0.9, 0.95, 0.95, 0], [0, 0, 0.9, 0.85, 0]])
    with mock.patch("conceptserve_training.revise.matching.likeness", return_value=scores):
        found = match_concepts(bundle(True, False), bundle(*[False] * 5), None, None)
    assert found == ({0: 0, 2: 1}, {0, 1})


def test_a_mark_is_still_ignored(where, tmp_path):
    def tagged(root, seed):
        for file in marked_pictures(root, ["green", "red"], seed).glob("red/*"):
            pixels = np.array(Image.open(file))
            pixels[:8, :8] = np.kron([[255, 90], [90, 255]], np.ones((4, 4)))[..., None]
            Image.fromarray(pixels).save(file)
        return root

    data, later = tagged(tmp_path / "first", 0), tagged(tmp_path / "later", 1)
    settings = {"joint_epochs": 8, "prototypes_per_class": 2, "augmentation": "none"}
    first = train("protopnet", data, settings=settings, **where)
    old = revise(first, data, regions=[f"{data}/red/0.png:0,0,8,8"]).bundle
    new = train("protopnet", later, from_bundle=old, **where)
    assert new == first.with_name("3")
    (before,), (after,) = (read_marks(open_bundle(one)) for one in (old, new))
    assert np.array_equal(before.mask, after.mask)
    green = np.stack([np.array(Image.open(file)) for file in sorted(later.glob("green/*"))[:16]])
    with_tag = with_marks(green, [after])
    misled = [outputs(one, with_tag)[LOGITS].argmax(1).sum() for one in (new, as_trained(where, 2))]
    assert misled[0] <= 1 < misled[1]


def test_unlike_learned_concepts_get_new_ids_and_names(where, tmp_path):
    data = marked_pictures(tmp_path / "first", ["green", "red"], 0)
    first = train("senn", data, settings={"epochs": 15, "learned_concepts": 2}, **where)
    none_alike = mock.patch("conceptserve_training.revise.likeness.MIN_CORRELATION", 2)
    with none_alike:
        new = train("senn", data, from_bundle=first, **where)
    assert names(new) == ["concept 0 (gone)", "concept 1 (gone)", "concept 2", "concept 3"]
    assert names(train("senn", data, from_bundle=new, **where)) == names(new)


def test_a_centroid_keeps_its_name_and_is_said_to_move(where, tmp_path, capsys):
    data = marked_pictures(tmp_path / "first", ["green", "red"], 0)
    first = train("protonet", data, settings={"episodes": 20}, **where)
    old = rename(first, [("1", "ruby")], None)
    later = marked_pictures(tmp_path / "later", ["blue", "green", "red"], 1)
    assert names(train("protonet", later, from_bundle=old, **where))[2] == "ruby"
    assert "2 of the concepts that survived have another id" in capsys.readouterr().err


def test_nothing_is_published_if_disabling_fails(where, tmp_path):
    data = saved(customers(), tmp_path / "first.csv")
    first = train("linear", data, label="left", **where)
    run("disable", first, data, "age")
    with pytest.raises(InvalidInputError, match="every concept"):
        train("linear", customers()[["age", "left"]], from_bundle=first.parent, **where)
    assert sorted(path.name for path in first.parent.iterdir()) == ["1", "2"]


def test_a_model_without_exemplars_stays_private(where):
    first = train("linear", customers(), label="left", exemplars=False, **where)
    new = train("linear", customers(1), from_bundle=first, **where)
    assert not any(concept.exemplars for concept in concepts(new))


def test_settings_are_inherited_unless_they_are_given(where):
    settings = {"seed": 3, "sparsity": 0.01, "group_copies": True, "without": ["tenure"]}
    options = {"label": "left", "positive": "yes", "threshold": 0.3, "settings": settings}
    old = open_bundle(train("linear", customers(), **options, **where))
    found = inherited_settings(old, Linear, {"seed": 4, "costs": (5, 1), "without": ""})
    assert (found["seed"], found["sparsity"], found["positive"]) == (4, 0.01, "yes")
    assert not {"threshold", "group_copies", "without", "val_fraction"} & found.keys()
    assert inherited_settings(old, Changed, {})["flavour"] == "old"
    with pytest.raises(InvalidInputError, match="is a linear; expected a gam"):
        train("gam", customers(), from_bundle=old.path, **where)


def test_the_command_takes_the_name_and_label(where, tmp_path):
    first = train("linear", customers(), name="churn", label="left", **where)
    later = saved(customers(1).drop(columns="age"), tmp_path / "later.csv")
    places = ["--out", where["out"], "--checkpoints", where["checkpoints"]]
    report = run("train", "linear", later, "--from", first, *places)
    assert (report["model"], report["version"], report["concepts"]) == ("churn", 2, 4)
