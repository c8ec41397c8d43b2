"""An install can leave out the reader of HEIC, and add that of DICOM."""

import subprocess
import sys
from pathlib import Path

import pytest

from conceptserve import InvalidInputError
from conceptserve.inputs.images import open_upright


def requirements(*flags):
    command = [sys.executable, "deploy/image_requirements.py", "cpu", *flags]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).splitlines()
    return {line.partition(">")[0] for line in lines}


def test_the_images_flags_change_one_package_each():
    usual = requirements()
    assert usual - requirements("--heic", "no") == {"pillow-heif"}
    assert requirements("--dicom", "yes") - usual == {"pydicom"}


def test_without_its_reader_heic_is_refused_with_the_licence(monkeypatch, garment):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InvalidInputError, match=r"pip install pillow-heif.*GPL 2\.0"):
        open_upright(b"\0\0\0\x18ftypheic", 1)
    assert open_upright(garment, 1)[1] == (28, 28)
