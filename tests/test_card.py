"""The card's headline and hash, the demo models' cards, and the demo's ports."""

import re
import socket
import subprocess
import sys

import pytest

from conceptserve.bundle.reading import open_bundle
from conceptserve.bundle.versions import card_path
from conceptserve.cli.demo import demo_directory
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


@pytest.mark.parametrize("model", ["penguins", "fashion"])
def test_a_demo_model_has_its_own_card(model):
    bundle = open_bundle(demo_directory() / model)
    card = card_path(bundle.path).read_text("utf-8")
    assert f'<meta name="conceptserve-sha256" content="{bundle.sha256}">' in card[:256]
    assert f"{bundle.manifest.metrics['test_accuracy']:.1%}" in headline(card)
    assert not re.search(r"\.venv|site-packages|\.csv|-ubyte", card)


def test_the_demo_takes_the_ports_that_it_is_given():
    command = [sys.executable, "-m", "conceptserve", "demo"]
    with socket.socket() as http, socket.socket() as grpc, socket.socket() as metrics:
        ports = {}
        for name, held in {"http": http, "grpc": grpc, "metrics": metrics}.items():
            held.bind(("127.0.0.1", 0))
            ports[name] = held.getsockname()[1]
        http.listen()
        busy = subprocess.run(
            [*command, f"--http-port={ports['http']}"], capture_output=True, text=True, check=False
        )
    assert busy.returncode == 1
    assert "--http-port" in busy.stderr
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    assert all(f"127.0.0.1:{port}" in done.stdout for port in ports.values())
