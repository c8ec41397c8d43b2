"""Small inputs that could take minutes or gigabytes: long text, and thin pictures."""

import difflib
import io
import re
import struct
import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from conceptserve import InvalidInputError, load
from conceptserve.bundle.manifest import ImageSpec
from conceptserve.cli import scores
from conceptserve.cli.demo import demo_directory
from conceptserve.errors import listed, quoted
from conceptserve.inputs.images import decode_image, decode_pixels, encode_image
from conceptserve.inputs.raw import raw_input
from conceptserve.tables.cells import canonical
from conceptserve.tables.table import Table
from conceptserve_training.data.dataset import Example
from conceptserve_training.inputs.images.kind import open_example
from test_dicom import dicom

MARKS = "a" + "\u0301" * 3000 + "\u0316" * 3000
SPEC = ImageSpec(height=8, width=8, channels=1)
TOO_LONG = "expected at most 1,000,000 a side"


@pytest.fixture(scope="module")
def penguins():
    return load(demo_directory() / "penguins")


@pytest.fixture
def normalised(monkeypatch):
    """The length of each text that is normalised."""
    lengths, normalize = [], unicodedata.normalize

    def recorded(form, text):
        lengths.append(len(text))
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", recorded)
    return lengths


def test_a_long_cell_or_name_is_answered_without_normalising_it(penguins, penguin_rows, normalised):
    answer = penguins.predict(penguin_rows[0] | {"island": MARKS, MARKS: 1})
    assert "which is not one of" in answer.warnings[0]
    assert max(normalised) <= 1000


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"year": MARKS}, {}),
        ({}, {"interventions": {"island": MARKS}}),
        ({}, {"interventions": {"year": MARKS}}),
        ({}, {"interventions": {MARKS: 1}}),
        ({}, {"label": MARKS}),
    ],
)
def test_long_text_is_refused_in_few_words(penguins, penguin_rows, normalised, cells, options):
    with pytest.raises(InvalidInputError) as raised:
        penguins.predict(penguin_rows[0] | cells, **options)
    assert len(str(raised.value)) < 500
    assert max(normalised, default=0) <= 1000


def test_padding_and_long_names_still_match():
    assert canonical(" " * 5000 + "Ｄream" + "\n" * 5000) == "dream"
    assert canonical("É" * 1000) == "é" * 1000
    assert canonical(f" {MARKS} ") == canonical(MARKS) != canonical(MARKS + "b")


def test_suggestions_compare_the_starts_of_a_few_names(monkeypatch):
    compared, set_seq1 = [], difflib.SequenceMatcher.set_seq1

    def recorded(matcher, name):
        compared.append(name)
        set_seq1(matcher, name)

    monkeypatch.setattr(difflib.SequenceMatcher, "set_seq1", recorded)
    names = [*(f"column {index}" for index in range(5000)), "mass_g" * 9999, "body_mas_g"]
    assert re.fullmatch("'body_mas_g', .* and 4994 more", listed(names, "body_mass_g"))
    assert sum(map(len, compared)) < 10_000


def test_quoting_copies_only_what_it_shows():
    text = "\x01" * 10**6
    tracemalloc.start()
    shown, (_, peak) = quoted(text), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shown == repr(text)[:57] + "..."
    assert peak < len(text)


def test_a_first_row_of_very_long_integers_gets_a_message(tmp_path):
    (tmp_path / "t.csv").write_text(f"{'1' * 5000},{'2' * 5000}\n1,2\n3,4\n")
    with pytest.raises(InvalidInputError, match="looks like data"):
        Table(tmp_path / "t.csv")


@given(st.text(' \t\r\n;"=@a', max_size=12))
def test_an_apostrophe_stands_wherever_a_formula_could_start(text):
    expected = re.sub(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=@])', "'", text)
    assert scores._escaped(text) in (expected, '"' + expected.replace('"', '""') + '"')


@pytest.mark.parametrize("size", [(1_000_001, 1), (1, 1_000_001)])
@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_a_thin_picture_is_refused_before_its_pixels_are_read(size, mode, tmp_path):
    header = encode_image(Image.new(mode, size))[:60]
    (tmp_path / "thin.png").write_bytes(header)
    for read in (
        lambda: decode_image(header, SPEC),
        lambda: raw_input(Image.open(io.BytesIO(header))),
        lambda: decode_pixels(bytes(1_000_001), (size[1], size[0], 1), SPEC),
        lambda: open_example(Example(tmp_path / "thin.png", "a", None, ""), at_least=1),
    ):
        with pytest.raises(InvalidInputError, match=f"{size[0]} × {size[1]} pixels; {TOO_LONG}"):
            read()


def test_a_dicom_file_that_states_a_long_side_is_refused():
    columns = b"\x28\x00\x11\x00"  # the tag, whose usual type can't hold such a number
    file = dicom(np.zeros((1, 2), np.uint8)).replace(
        columns + b"US" + struct.pack("<HH", 2, 2), columns + b"UL" + struct.pack("<HI", 4, 10**7)
    )
    with pytest.raises(InvalidInputError, match=TOO_LONG):
        decode_image(file, SPEC)


def test_the_longest_side_is_resized_like_any_other():
    image = Image.fromarray((np.arange(10**6) // 4000).astype(np.uint8)[None])
    pixels, size = decode_image(encode_image(image), SPEC)
    assert size == image.size
    assert (pixels[..., 0] == image.resize((8, 8), Image.Resampling.BICUBIC)).all()
