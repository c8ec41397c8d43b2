"""A row that gives one column two values is refused, however it arrives."""

import json

import numpy as np
import pandas as pd
import pytest

from conceptserve import Client, InvalidInputError, load
from conceptserve.bundle.reading import open_bundle
from conceptserve.cli.demo import demo_directory
from conceptserve.cli.input_files import InputReader
from conceptserve.inputs.table_kind import TableKind
from servers import serving

BOTH = "got 'YEAR' as .* and 'year' as .*; expected one value for each column"


@pytest.fixture(scope="module")
def penguins():
    return load(demo_directory() / "penguins")


@pytest.mark.parametrize("island", ["island", "Island"])
def test_another_columns_spelling_makes_no_difference(penguins, penguin_rows, island):
    row = {island if name == "island" else name: cell for name, cell in penguin_rows[0].items()}
    with pytest.raises(InvalidInputError, match=BOTH):
        penguins.predict(row | {"YEAR": 1990})
    agreeing = row | {"YEAR": row["year"], "note": 1, "NOTE": 2}
    assert penguins.predict(agreeing) == penguins.predict(row)


def test_in_a_batch_only_that_row_fails(directory, penguins, penguin_rows):
    rows = [row | {"YEAR": row["year"]} for row in penguin_rows[:40]]
    rows[7]["YEAR"] = "1990"
    with serving(directory) as server, Client(server.grpc) as client:
        for inputs in (rows, pd.DataFrame(rows)):
            for answers in (
                penguins.predict_batch(inputs),
                client.predict_batch("penguins", inputs),
            ):
                assert [i for i, one in enumerate(answers) if isinstance(one, Exception)] == [7]
                assert "expected one value for each column" in str(answers[7])


@pytest.mark.parametrize("count", [1, 40])
def test_tensors_by_column_are_checked_too(penguin_rows, count):
    kind = TableKind(open_bundle(demo_directory() / "penguins").manifest)
    row = penguin_rows[0] | {"YEAR": "1990"}
    tensors = {name: np.full(count, str(cell).encode(), object) for name, cell in row.items()}
    errors = kind.decode(kind.from_tensors(tensors)).errors
    assert len(errors) == count
    with pytest.raises(InvalidInputError, match=BOTH):
        raise errors[0]


@pytest.mark.parametrize(
    ("name", "layout"), [("in.jsonl", "{}\n{}\n{}"), ("in.json", "[{},{},{}]")]
)
def test_a_json_key_with_two_values_fails_its_row(tmp_path, name, layout):
    texts = ['{"a": 1, "a": 2}', '{"a": 1, "a": 1}', '{"a": {"b": 1, "b": 2}}']
    (tmp_path / name).write_text(layout.format(*texts))
    bad, *good = (item.value for item in InputReader().read(str(tmp_path / name)))
    assert str(bad).startswith("got 'a' twice, with different values")
    assert good == list(map(json.loads, texts[1:]))
