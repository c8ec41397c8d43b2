"""The manual says what the code does."""

import inspect
import re
import shutil
import urllib.request
from pathlib import Path

import pytest

from conceptserve import Client
from conceptserve.cli.demo import demo_directory
from conceptserve.cli.serve import serve
from conceptserve_training.families import FAMILIES
from servers import serving

DOCS = Path(__file__).parents[1] / "docs"


def test_the_python_example_runs_against_the_demo_models(capsys):
    example = re.search(r"```python\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)[1]
    with serving(demo_directory(), only=("penguins",)) as server:
        exec(example.replace("127.0.0.1:8001", server.grpc), {})
    headline, *terms = capsys.readouterr().out.splitlines()
    assert headline.startswith("Chinstrap")
    assert len(terms) == 3


def test_the_example_of_a_family_passes_its_checks_and_is_served(
    penguins_csv, penguin_rows, tmp_path, monkeypatch
):
    example = re.search(r"```python\n(.*?)```", (DOCS / "own-family.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    shutil.copy(penguins_csv, "penguins.csv")
    exec(example, {"__name__": "example"})
    with serving(tmp_path / "exported") as server, Client(server.grpc) as client:
        prediction = client.predict("penguins", penguin_rows[0], top_k=99)
    assert prediction.label == "Adelie"
    assert ("bill_length_mm", "39.1") in [
        (term.concept_name, term.value) for term in prediction.explanation.terms
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_documented(family):
    pages = ("training.md", "data.md", f"families/{family}.md")
    text = "".join((DOCS / page).read_text() for page in pages)
    assert [
        key for key in FAMILIES[family].recipe_type.model_fields if f"`{key}`" not in text
    ] == []


def test_every_metric_is_documented():
    with serving(demo_directory(), only=("penguins",)) as server:
        page = urllib.request.urlopen(f"{server.metrics}/metrics").read().decode()
    names = re.findall(r"# TYPE conceptserve_(?!process_)(\w+)(?<!_created) ", page)
    text = (DOCS / "monitoring.md").read_text()
    assert "drift" in names
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_flag_of_the_server_is_documented():
    flags = [name.replace("_", "-") for name in inspect.signature(serve).parameters][1:]
    assert [flag for flag in flags if f"`--{flag}`" not in (DOCS / "serving.md").read_text()] == []
