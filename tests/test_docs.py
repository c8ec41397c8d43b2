"""The manual says what the code does."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import pandas
import pytest
import typer
from PIL import Image

import loans
from conceptserve import Client
from conceptserve.cli.app import app
from conceptserve.cli.serve import serve
from conceptserve_training.families import FAMILIES
from servers import COMMAND, serve_command, serving

README = Path(__file__).parents[1] / "README.md"
DOCS = README.with_name("docs")
PAGES = (README, *sorted(DOCS.rglob("*.md")))
MAX_WORDS = 16_000


def blocks(page, language, *sections):
    """The code under these headings, or on the whole page. `language` may be a pattern."""
    text = page.read_text()
    if sections:
        parts = dict(part.split("\n", 1) for part in re.split("^#+ ", text, flags=re.M)[1:])
        text = "".join(parts[section] for section in sections)
    return re.findall(f"```({language})\n(.*?)```", text, re.DOTALL)


def commands(block):
    return block.replace("\\\n", "").splitlines()


def shell(command, **options):
    path = os.pathsep.join([str(COMMAND.parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "NO_PROXY": "*", "no_proxy": "*"}
    done = subprocess.run(
        command, shell=True, env=environment, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def follow(page, *sections, add=None, server=None):
    """Runs a page's code in order, as it is written but on free ports. Returns what each printed.

    `add` has flags for the commands that contain its keys, to save time or a download.
    """
    add = {"conceptserve audit": "--effort 0.05"} | (add or {})
    printed = []

    def here(code):
        if server is None:
            return code
        code = code.replace("127.0.0.1:8000", server.http.removeprefix("http://"))
        return code.replace("127.0.0.1:8001", server.grpc)

    with ExitStack() as stack:
        for language, block in blocks(DOCS / page, "sh|python", *sections):
            if language == "python":
                with redirect_stdout(StringIO()) as output:
                    exec(here(block), {"__name__": "example"})
                printed.append(output.getvalue())
                continue
            for line in commands(block):
                program, name, *arguments = shlex.split(line, comments=True)
                if (program, name) == ("conceptserve", "serve"):
                    _, server, _ = stack.enter_context(serve_command(*arguments))
                    continue
                if server and name in ("models", "predict"):
                    line += f" --server {server.grpc}"
                line += "".join(f" {flags}" for key, flags in add.items() if key in line)
                printed.append(shell(here(line)))
    return printed


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_shows_a_real_reply(directory):
    ((_, block),) = blocks(README, "console")
    command, shown = re.fullmatch(r"\$ (.*?'.*?')\n(.*)", block, re.DOTALL).groups()
    directory.rename("exported")

    def figures(text):  # the bars depend on the terminal, and the rounding error on the CPU
        return re.sub("[│█]|within .*", "", text).split()

    assert figures(shell(command)) == figures(shown)


def test_the_make_targets_exist():
    targets = {one for page in PAGES for one in re.findall(r"[`\n]make ([\w-]+)", page.read_text())}
    assert targets >= {"demo", "install", "test"}
    shell(f"make --dry-run {' '.join(targets)}", cwd=README.parent)


def test_every_command_has_the_flags_that_it_is_shown_with():
    """This also covers the examples that need a download, a certificate or a cloud."""
    known = typer.main.get_command(app).commands
    lines = [line for page in PAGES for _, one in blocks(page, "sh") for line in commands(one)]
    calls = [shlex.split(line)[1:] for line in lines if line.startswith("conceptserve ")]
    assert calls
    for name, *arguments in calls:
        flags = {flag for one in known[name].params for flag in one.opts + one.secondary_opts}
        assert {word for word in arguments if word.startswith("--")} <= flags, name


def test_the_quick_start_runs():
    follow("quickstart.md")
    assert len(Path("scores.csv").read_text().splitlines()) == 345
    assert Path("exported/species/card-1.html").exists()


def test_the_guides_to_tables_and_releasing_run():
    """On made-up rows with the same columns."""
    loans.applications(600).to_csv("credit.csv", index=False)
    *_, reply, _ = follow("tables.md")
    headline, *rest = reply.splitlines()
    assert re.fullmatch(r"bad \d+%, against 25%", headline)
    assert "Reason: Arrears on earlier credit (yes)" in rest
    advice = [line.split()[1] for line in rest if line.startswith("Advice")]
    assert advice
    assert not {"Records", "Age", "Home"}.intersection(advice)
    assert len(Path("decisions.csv").read_text().splitlines()) == 601
    follow("api.md", "Notebooks")

    loans.applications(1500, seed=1).to_csv("all-loans.csv", index=False)
    loans.applications(1000, seed=2).to_csv("recent.csv", index=False)
    follow("releasing.md")
    assert Path("flips.csv").exists()
    assert pandas.read_csv("new.csv").Status.tolist() == ["bad"]
    assert Path("exported/credit/pinned-version").read_text().strip() == "1"


def test_the_guide_to_pictures_runs(digit_folders):
    """On small digits, so that nothing is downloaded."""
    folders = ["photos/daisy", "photos/roses", "orchids", "photos/tulips"]
    for digit, folder in enumerate(folders):
        Path(folder).mkdir(parents=True)
        for file in sorted(digit_folders.glob(f"train/{digit}/*"))[:30]:
            shutil.copy(file, folder)
    Image.open(file).save("tulip.jpg", quality=95)
    sections = "Train, look and check", "Classes that keep arriving"
    _, reply, *_ = follow("pictures.md", *sections, add={"train protonet": "--set episodes=50"})
    assert reply.startswith("tulip.jpg: tulips")
    for path in ("why.png", "exported/flowers/card-1.html", "exported/flowers/3"):
        assert Path(path).exists()
    assert "orchid" in Path("exported/plants/2/manifest.json").read_text()


def test_the_example_of_concepts_in_pictures_runs(digit_list, digit_files):
    shutil.copytree(digit_list.parent, "cells")
    table = digit_list.read_text().replace("loop,stroke", "granules,nucleus")
    Path("cells/labels.csv").write_text(table)
    Image.open(digit_files[0]).save("smear.jpg", quality=95)
    _, reply = follow("pictures.md", "Your own concepts", add={"train cbm": "--set epochs=3"})
    assert "uncorrected" in reply
    assert "Worth checking" in reply


def test_the_guide_to_text_runs(reviews):
    """With a toy encoder, whose random weights need a higher learning rate."""
    shutil.copy(reviews, "reviews.csv")
    toy = f"--backbone {shlex.quote(str(reviews.with_name('encoder')))} --set learning_rate=0.03"
    _, reply, _, passages, _, corrected = follow("text.md", add={"conceptserve train": toy})
    assert re.search(r": happy \d", reply)
    assert re.search("delicious|friendly", passages)
    assert Path("exported/reviews/card-1.html").exists()
    assert "uncorrected: happy" in corrected


def test_the_guide_to_serving_runs(directory, garment):
    directory.rename("exported")
    Path("shoe.png").write_bytes(garment)
    sections = "Start and call", "Make it faster"
    models, _, *replies, terms, _ = follow("serving.md", *sections, add={"bench": "--seconds 0.2"})
    assert "penguins" in models
    assert [json.loads(reply)["model"] for reply in replies] == ["fashion", "penguins"]
    assert terms.count("Box(") == 3


def test_the_example_of_the_open_inference_protocol_runs(directory):
    with serving(directory, only=("penguins",)) as server:
        (reply,) = follow("api.md", "The Open Inference Protocol", server=server)
    outputs = {output["name"]: output["data"] for output in json.loads(reply)["outputs"]}
    assert outputs["label"] == ["Adelie"]
    assert [name for name in outputs if f"`{name}`" not in (DOCS / "api.md").read_text()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORDS


def test_no_link_is_broken():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link))
    assert broken == []


def test_the_example_of_a_family_passes_its_checks_and_is_served(
    penguins_csv, penguin_rows, tmp_path
):
    shutil.copy(penguins_csv, "penguins.csv")
    follow("settings.md", "A family of your own")
    with serving(tmp_path / "exported") as server, Client(server.grpc) as client:
        prediction = client.predict("penguins", penguin_rows[0], top_k=99)
    assert prediction.label == "Adelie"
    assert ("bill_length_mm", "39.1") in [
        (term.concept_name, term.value) for term in prediction.explanation.terms
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_documented(family):
    text = "".join((DOCS / page).read_text() for page in ("settings.md", "data.md"))
    assert [
        key for key in FAMILIES[family].recipe_type.model_fields if f"`{key}`" not in text
    ] == []


def test_every_metric_is_documented(directory):
    with serving(directory, only=("penguins",)) as server:
        page = urllib.request.urlopen(f"{server.metrics}/metrics").read().decode()
    names = re.findall(r"# TYPE conceptserve_(?!process_)(\w+)(?<!_created) ", page)
    text = (DOCS / "operating.md").read_text()
    assert "drift" in names
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_flag_of_the_server_is_documented():
    flags = [name.replace("_", "-") for name in inspect.signature(serve).parameters][1:]
    text = "".join(
        (DOCS / f"{page}.md").read_text() for page in ("operating", "deployment", "serving")
    )
    assert [flag for flag in flags if not re.search(f"`--(no-)?{flag}[` ]", text)] == []
