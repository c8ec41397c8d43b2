"""Settings that only one family or only a new run takes, and the format that they need."""

from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from conceptserve import InvalidInputError
from conceptserve.bundle.manifest import optional
from conceptserve.cli.app import app
from conceptserve.tables.table import NO_HINTS
from conceptserve_training import train
from conceptserve_training.families.linear import Linear, LinearRecipe
from conceptserve_training.families.pcn import Pcn
from conceptserve_training.loop.checkpoint import read_checkpoint
from conceptserve_training.loop.preparation import prepare_run
from released.test_released_checkpoints import stopping_before_onnx


class ChangedRecipe(LinearRecipe):
    for_new_runs: ClassVar = {"flavour": "new"}
    flavour: str = optional("old")


class Changed(Linear):
    recipe_type = ChangedRecipe


def describe(family, data, label=None, **settings):
    return prepare_run(family, data, NO_HINTS, "model", label, settings, None, None)[2]


@pytest.mark.parametrize("option", ["normal", "masks"])
def test_other_families_refuse_the_options_of_protopnet(option, digit_folders, where):
    with pytest.raises(InvalidInputError, match=f"pcn takes no --{option}; .* protopnet"):
        train("pcn", digit_folders, **{option: "0"}, **where)


def test_the_options_become_settings(digit_folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--normal", "0", "--masks", "masks", "--set", "image_size=[448,224]"]
    with mock.patch("conceptserve_training.api.prepare_run", side_effect=EOFError) as prepare:
        CliRunner().invoke(app, ["train", "protopnet", str(digit_folders), *options])
    masks = str(tmp_path.resolve() / "masks")
    assert prepare.call_args.args[5] == {"normal": "0", "masks": masks, "image_size": [448, 224]}


def test_a_new_run_takes_a_changed_default_unless_it_is_overridden(penguins_csv):
    new = describe(Changed, penguins_csv, "species")
    assert (new.recipe["flavour"], new.format_version) == ("new", 2)
    old = describe(Changed, penguins_csv, "species", flavour="old")
    assert ("flavour" in old.recipe, old.format_version) == (False, 1)


@pytest.mark.parametrize("first", [Linear, Changed])
def test_a_run_resumes_with_the_defaults_it_began_with(first, penguins_csv, where, capsys):
    for family, resume in ((first, False), (Changed, True)):
        with stopping_before_onnx():
            train(family, penguins_csv, label="species", resume=resume, **where)
    assert "Resuming from" in capsys.readouterr().err
    resumed = read_checkpoint(where["checkpoints"] / "penguins-2.safetensors")
    assert ("flavour" in resumed.recipe) == (first is Changed)


@pytest.mark.parametrize(("white", "version"), [(4095, 2), (65535, 1)])
def test_a_white_level_needs_format_2(white, version, tmp_path):
    random = np.random.default_rng(0)
    for index in range(20):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        pixels = random.integers(white, size=(16, 16), dtype=np.uint16)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    assert describe(Pcn, tmp_path).format_version == version
