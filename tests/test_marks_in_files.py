"""Score files and pictures mark model-labelled concepts."""

import csv
import json
from unittest import mock

import pyarrow.parquet
import pytest
from PIL import ImageDraw
from typer.testing import CliRunner

from conceptserve import load
from conceptserve.cli.app import app
from conceptserve.display.picture import draw_picture
from conceptserve.display.steps import MODEL_LABELLED
from servers import edit_manifest


@pytest.fixture(params=[True, False])
def is_marked(request):
    return request.param


@pytest.fixture
def bundle(directory, is_marked):
    bundle = directory / "fashion" / "1"
    concepts = json.loads((bundle / "manifest.json").read_text())["concepts"]
    edit_manifest(bundle, concepts=[one | {"model_labelled": is_marked} for one in concepts])
    return bundle


def test_a_score_file_has_the_column_only_if_it_is_needed(bundle, is_marked, garment, tmp_path):
    (good := tmp_path / "good.png").write_bytes(garment)
    (bad := tmp_path / "bad.png").write_bytes(b"damaged")
    for name in ("scores.csv", "scores.parquet"):
        CliRunner().invoke(
            app, [*map(str, ["predict", bundle, good, bad, "--out", tmp_path / name])]
        )
    with (tmp_path / "scores.csv").open() as file:
        cells = [row.get("model_labelled") for row in csv.DictReader(file)]
    assert cells == (["true", ""] if is_marked else [None, None])
    columns = pyarrow.parquet.read_table(tmp_path / "scores.parquet").to_pydict()
    assert columns.get("model_labelled") == ([True, None] if is_marked else None)


def test_the_picture_has_stars_and_their_footnote(bundle, is_marked, garment):
    model = load(bundle)
    prediction = model.predict(garment)
    with mock.patch.object(ImageDraw.ImageDraw, "text") as text:
        picture = draw_picture(garment, prediction, model.get_concept)
    places = {call.args[1]: call.args[0] for call in text.call_args_list}
    starred = f"{prediction.explanation.terms[0].concept_name}*:"
    assert any(line.startswith(starred) for line in places) == is_marked
    assert (MODEL_LABELLED in places) == is_marked
    assert max(y for _, y in places.values()) < picture.height - 15
