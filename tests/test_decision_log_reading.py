"""`verify` reads a rotated log in any order, and reports any damage to a record as a problem."""

import gzip
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from conceptserve import Client, InvalidInputError
from conceptserve.cli.app import app
from conceptserve.cli.demo import demo_directory
from conceptserve.decisions.verifying import Verifier
from servers import serving

ODD_VALUES = [None, True, -1, 0, 10**400, 1e308, -1e308, float("nan"), "", "\ud800", [], {}, [{}]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def records(folder, penguin_rows, garment):
    models, log = shutil.copytree(demo_directory(), folder / "models"), folder / "log"
    with serving(models, decision_log=log) as server, Client(server.grpc) as client:
        client.predict("penguins", penguin_rows[0], against="Gentoo", top_k=2)
        client.predict("penguins", penguin_rows[0], interventions={"year": 2009}, top_k=2)
        client.predict("fashion", garment, top_k=2)
    return list(map(json.loads, log.read_text().splitlines()))


def written(path, record, places):
    lines = (json.dumps(record | {"writer": w, "sequence": n}) + "\n" for w, n in places)
    path.write_text("".join(lines))
    return path


@given(st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=5), st.data())
def test_files_join_in_any_order_and_a_missing_one_is_counted(folder, records, writers, data):
    """Each text is a file, and each letter is a record by that worker. All have the same time."""
    counts, files = dict.fromkeys("abc", 0), []
    for letters in ["abc", *writers, "abc"]:
        places = []
        for writer in letters:
            counts[writer] += 1
            places.append((writer, counts[writer]))
        files.append(written(folder / f"log.{len(files)}", records[0], places))
    assert list(Verifier(None, list).check(*data.draw(st.permutations(files)))) == []
    del files[1]
    problems = Verifier(None, list).check(*data.draw(st.permutations(files)))
    missing = [int(one.message.removesuffix(" records are missing")) for one in problems]
    assert sum(missing) == len(writers[0])


def test_a_rotated_file_may_be_gzipped(tmp_path, records):
    older = written(tmp_path / "log.1.gz", records[0], [("a", 1), ("a", 2)])
    older.write_bytes(gzip.compress(older.read_bytes()))
    verifier = Verifier(None, list)
    assert list(verifier.check(written(tmp_path / "log", records[0], [("a", 3)]), older)) == []
    assert verifier.tally.records == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data[:-8] + bytes(8),
        lambda data: data[:10] + b"\xff" + data[11:],
    ],
    ids=["cut short", "wrong checksum", "overwritten"],
)
def test_a_damaged_gzip_file_is_a_problem_and_the_next_file_is_checked(tmp_path, records, damage):
    older = written(tmp_path / "log.1.gz", records[0], [("a", 1)])
    older.write_bytes(damage(gzip.compress(older.read_bytes())))
    newer = written(tmp_path / "log", records[0], [("b", 1), ("b", 3)])
    problems = [(one.where, one.kind) for one in Verifier(None, list).check(older, newer)]
    assert problems == [(str(older), "unreadable"), (f"{newer}, line 2", "gap")]


def test_a_pipe_is_refused_before_any_store_is_asked(tmp_path):
    os.mkfifo(log := tmp_path / "log")
    arguments = ["verify", str(log), "--models=s3://bucket/models"]
    with pytest.raises(InvalidInputError, match=r"got the pipe .*; expected a file"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_command_takes_a_shells_order_and_names_the_place_of_a_problem(tmp_path, records):
    for age in range(12):  # as logrotate numbers them, with the newest first
        written(tmp_path / f"log.{age}", records[0], [("a", 23 - 2 * age), ("a", 24 - 2 * age)])

    def verify():
        result = CliRunner().invoke(
            app, ["verify", "--json", *sorted(map(str, tmp_path.iterdir()))]
        )
        problems = json.loads(result.stdout)["first_problems"]
        return result.exit_code, [(one["where"], one["message"]) for one in problems]

    assert verify() == (0, [])
    shutil.copy(tmp_path / "log.5", tmp_path / "log.5.copy")
    (tmp_path / "log.10").unlink()
    assert verify() == (
        1,
        [
            (f"{tmp_path / 'log.9'}, line 1", "2 records are missing"),
            (f"{tmp_path / 'log.5.copy'}, line 1", "the record is repeated or out of order"),
        ],
    )


@pytest.fixture(scope="module")
def problems_in(folder, records, penguin_rows, garment):
    verifier = Verifier(folder / "models", lambda: [penguin_rows[0], garment])

    def check(line):
        (folder / "damaged").write_bytes(line)
        return [one for one in verifier.check(folder / "damaged") if one.kind != "gap"]

    return check


def fields_of(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from fields_of(value[key])


@pytest.mark.parametrize("odd", ODD_VALUES, ids=lambda odd: ascii(odd)[:10])
def test_any_value_in_any_field_gives_at_most_one_short_problem(records, problems_in, odd):
    for record in json.loads(json.dumps(records)):
        for owner, key in list(fields_of(record)):
            own, owner[key] = owner[key], odd
            problems = problems_in(json.dumps(record).encode())
            owner[key] = own
            assert len(problems) <= 1
            assert all(len(one.message.encode()) < 300 for one in problems)


@settings(max_examples=200)
@given(st.data())
def test_a_line_that_is_cut_or_overwritten_is_unreadable(records, problems_in, data):
    line = json.dumps(data.draw(st.sampled_from(records))).encode()
    assert problems_in(line) == []
    cut = line[: data.draw(st.integers(1, len(line) - 1))]
    tail = data.draw(st.sampled_from([b"", b"\0" * 9, b"\xff", line]))
    assert [problem.kind for problem in problems_in(cut + tail)] == ["unreadable"]
