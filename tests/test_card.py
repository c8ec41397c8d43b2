"""The card's headline, hash and names, the demo models' cards, and the demo's ports."""

import base64
import re
import shutil
import socket
import subprocess
import sys

import pytest

import loan_models
import made_up_reviews
from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.versions import card_path
from conceptserve.cli.demo import demo_directory
from conceptserve_training.revise.renaming import rename
from json_reports import run


def headline(card):
    return re.search('<p class="headline">(.*?)</p>', card)[1]


def test_the_headline_never_counts_training_rows(directory, penguins_csv, tmp_path):
    model, page = directory / "penguins", tmp_path / "card.html"
    report = run("audit", model, penguins_csv, "--split=all", "--effort=0.01", "--out", page)
    assert (report["examples"], report["held_out"]["examples"]) == (344, 52)
    assert report["held_out"]["measured"] == "export"
    assert headline(page.read_text()).startswith("It is right for 100.0% of 52 test examples")
    assert "may include examples that the model was trained on" in page.read_text()


def card_of(model, data, folder):
    run("audit", model, data, "--split=all", "--effort=0.01", "--out", folder / "card.html")
    return (folder / "card.html").read_text("utf-8")


def test_a_renamed_column_has_one_name_in_the_curves(tmp_path, tmp_path_factory):
    exported, loans = loan_models.trained(tmp_path_factory)
    model = shutil.copytree(exported / "curves", tmp_path / "curves")
    rename(model / "1", [("debts", "loans held")], None)
    section = card_of(model, loans, tmp_path).split('<h2 id="model">')[1].split("<h2>Compar")[0]
    plots = "".join(base64.b64decode(one).decode() for one in re.findall('base64,(.*?)"', section))
    assert "<h3>loans held &amp; home</h3>" in section
    assert plots.count(">loans held<") == 2
    assert "debts" not in section + plots


def test_a_renamed_column_has_one_name_in_the_gallery(tmp_path, tmp_path_factory):
    exported, loans = loan_models.trained(tmp_path_factory)
    model = shutil.copytree(exported / "decision", tmp_path / "decision")
    rename(model / "1", [("debts", "loans held")], None)
    gallery = card_of(model, loans, tmp_path).split('<h2 id="gallery">')[1].split("<h2")[0]
    assert re.search(r"loans held \d \(", gallery)
    assert "debts" not in gallery


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_label_that_is_a_number_has_a_word_before_it(reviews, tmp_path, task):
    where = {"out": tmp_path, "checkpoints": tmp_path / "checkpoints"}
    made_up_reviews.train("linear", reviews, label="stars", task=task, **where)
    card = card_of(tmp_path / "linear", reviews, tmp_path)
    assert set(re.findall(r"<small>([a-z ]*)\d</small></blockquote>", card)) == {"stars "}
    assert not re.search(r"favours \d", card)


@pytest.mark.parametrize("model", ["penguins", "fashion"])
def test_a_demo_model_has_its_own_card(model):
    bundle = open_bundle(demo_directory() / model)
    card = card_path(bundle.path).read_text("utf-8")
    assert f'<meta name="conceptserve-sha256" content="{bundle.sha256}">' in card[:256]
    assert f"{bundle.manifest.metrics['test_accuracy']:.1%}" in headline(card)
    assert not re.search(r"\.venv|site-packages|\.csv|-ubyte", card)


def test_the_demo_takes_the_ports_that_it_is_given(free_port):
    command = [sys.executable, "-m", "conceptserve", "demo"]
    ports = {name: free_port() for name in ("http", "grpc", "metrics")}
    with socket.create_server(("127.0.0.1", ports["http"])):
        busy = subprocess.run(
            [*command, f"--http-port={ports['http']}"], capture_output=True, text=True, check=False
        )
    assert busy.returncode == 1
    assert "--http-port" in busy.stderr
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    assert all(f"127.0.0.1:{port}" in done.stdout for port in ports.values())
