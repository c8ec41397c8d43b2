"""The manual says what the code does."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

import loans
from conceptserve import Client
from conceptserve.cli.serve import serve
from conceptserve_training.families import FAMILIES
from servers import COMMAND, serve_command, serving

README = Path(__file__).parents[1] / "README.md"
DOCS = README.with_name("docs")


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell(command, server=None, **options):
    """Runs a line as it is written, but against a server on free ports."""
    if server:
        command = command.replace("127.0.0.1:8000", server.http.removeprefix("http://"))
    path = os.pathsep.join([str(COMMAND.parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "NO_PROXY": "*", "no_proxy": "*"}
    done = subprocess.run(
        command, shell=True, env=environment, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


def test_the_readmes_commands_run(digit_folders, penguins_csv, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for digit, flower in enumerate(["daisy", "roses", "tulips"]):  # small, so nothing is downloaded
        (tmp_path / "photos" / flower).mkdir(parents=True)
        for file in sorted(digit_folders.glob(f"train/{digit}/*"))[:30]:
            shutil.copy(file, tmp_path / "photos" / flower)
    Image.open(file).save("tulip.jpg", quality=95)
    Path("patients.csv").write_text(penguins_csv.read_text().replace("species", "diagnosis"))

    printed, server = {}, None
    with ExitStack() as stack:
        for line in "".join(blocks(README, "sh")).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "make":  # this test is a part of one, and test_cli runs the demo
                shell(f"make --dry-run {arguments[0]}", cwd=README.parent)
            elif arguments[0] == "serve":
                _, server, _ = stack.enter_context(serve_command(*arguments[1:]))
            else:
                printed[program] = shell(line, server)
        (example,) = blocks(README, "python")
        exec(example.replace("127.0.0.1:8001", server.grpc), {})
    assert json.loads(printed["curl"])["label"] == "tulips"
    assert "Box(" in capsys.readouterr().out
    assert len(Path("scores.csv").read_text().splitlines()) == 345
    assert Path("exported/flowers/card-1.html").exists()


def test_the_lending_guide_runs(tmp_path, monkeypatch, capsys):
    """On made-up rows with the same columns, and with little effort in the audit."""
    monkeypatch.chdir(tmp_path)
    loans.applications(600).to_csv("credit.csv", index=False)
    (commands,), (example,) = (blocks(DOCS / "lending.md", kind) for kind in ("sh", "python"))
    *lines, last = commands.replace("\\\n", "").splitlines()
    for line in lines:
        shell(line + " --effort 0.05" * (" audit " in line))
    with serve_command(*shlex.split(last)[2:]) as (_, server, _):
        exec(example.replace("127.0.0.1:8001", server.grpc), {})
    headline, *rest = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"bad \d+%, against 25%", headline)
    assert "Reason: Arrears on earlier credit (yes)" in rest
    advice = [line.split()[1] for line in rest if line.startswith("Advice")]
    assert advice
    assert not {"Records", "Age", "Home"}.intersection(advice)


def test_the_curl_examples_run(directory, garment, tmp_path):
    (tmp_path / "shoe.png").write_bytes(garment)
    lines = "".join(blocks(DOCS / "protocols.md", "sh")).splitlines()
    with serving(directory) as server:
        replies = [shell(line, server, cwd=tmp_path) for line in lines if line.startswith("curl")]
    assert [json.loads(reply)["model"] for reply in replies] == ["fashion", "penguins"]


def test_no_link_is_broken():
    broken = []
    for page in (README, *DOCS.rglob("*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link))
    assert broken == []


def test_the_python_example_runs_against_the_demo_models(directory, capsys):
    example = blocks(DOCS / "api.md", "python")[0]
    with serving(directory, only=("penguins",)) as server:
        exec(example.replace("127.0.0.1:8001", server.grpc), {})
    headline, *terms = capsys.readouterr().out.splitlines()
    assert headline.startswith("Chinstrap")
    assert len(terms) == 3


def test_the_example_of_a_family_passes_its_checks_and_is_served(
    penguins_csv, penguin_rows, tmp_path, monkeypatch
):
    example = blocks(DOCS / "own-family.md", "python")[0]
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
    pages = ("training.md", "data.md", "targets.md", "text.md", f"families/{family}.md")
    text = "".join((DOCS / page).read_text() for page in pages)
    assert [
        key for key in FAMILIES[family].recipe_type.model_fields if f"`{key}`" not in text
    ] == []


def test_every_metric_is_documented(directory):
    with serving(directory, only=("penguins",)) as server:
        page = urllib.request.urlopen(f"{server.metrics}/metrics").read().decode()
    names = re.findall(r"# TYPE conceptserve_(?!process_)(\w+)(?<!_created) ", page)
    text = (DOCS / "monitoring.md").read_text()
    assert "drift" in names
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_flag_of_the_server_is_documented():
    flags = [name.replace("_", "-") for name in inspect.signature(serve).parameters][1:]
    assert [flag for flag in flags if f"`--{flag}`" not in (DOCS / "serving.md").read_text()] == []
