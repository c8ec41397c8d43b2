"""`outcomes` finds each input as the version that answered it encoded it."""

# ruff: noqa: F811

import csv
import json
import shutil

import pytest

from object_stores import relay, run, s3_port, store  # noqa: F401
from servers import edit_manifest
from test_reloads import watching

ISLANDS = ["Biscoe", "Dream", "Torgersen"]


@pytest.fixture
def model(directory):
    """Version 2 has the islands in another order, as if training had found a new one."""
    newer = shutil.copytree(directory / "penguins" / "1", directory / "penguins" / "2")
    spec = json.loads((newer / "manifest.json").read_text())["input"]
    spec["columns"][0]["categories"] = ISLANDS[::-1]
    edit_manifest(newer, input=spec)
    return newer.parent


@pytest.fixture
def tabled(model, penguin_rows, tmp_path):
    """Each version gets an outcome. The function gives what `outcomes` said, and its labels."""
    rows = {island: penguin_rows[0] | {"island": island} for island in ISLANDS}
    (sent := tmp_path / "sent.json").write_text(json.dumps(list(rows.values())))
    log, out = tmp_path / "log", tmp_path / "new.csv"
    with watching(model, decision_log=log) as (_, client):
        for island, version, label in [("Torgersen", 1, "Adelie"), ("Dream", 2, "Gentoo")]:
            reply = client.predict("penguins", rows[island], version=version)
            client.feedback("penguins", reply.request_id, label=label)

    def tabled(place):
        said = run("outcomes", place, log, "--inputs", sent, "--out", out)
        written = csv.DictReader(out.read_text().splitlines())
        return said, {row["island"]: row["species"] for row in written}

    return tabled


def test_an_outcome_stays_with_its_row_when_categories_are_renumbered(model, tabled):
    said, labels = tabled(model)
    assert labels == {"Torgersen": "Adelie", "Dream": "Gentoo"}
    assert "Wrote 2 of the 2 outcomes" in said


def test_a_deleted_version_is_named(model, tabled):
    shutil.rmtree(model / "2")
    assert "lacks version 2" in tabled(model)[0]


def test_a_stores_earlier_versions_are_fetched(model, tabled, store):
    for version in (1, 2):
        store.copy(model / str(version), f"penguins/{version}")
    assert tabled(f"{store.url}/penguins")[1] == {"Torgersen": "Adelie", "Dream": "Gentoo"}
