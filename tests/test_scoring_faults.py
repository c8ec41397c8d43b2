"""`predict --out` accounts for every row of a damaged file, and leaves nothing when stopped."""

import json
import signal
import subprocess
import sys

import pyarrow.parquet
import pytest

from conceptserve.cli.demo import demo_directory
from servers import eventually
from test_scoring_files import predict, read

MODEL = demo_directory() / "penguins"
HEADER = "id,island,bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g,sex,year\n"
LINE = "Zoë,Dream,49.5,19,200,3800,male,2008\n"
OPENED = LINE.replace("Dream", '"Dream')


def scored(tmp_path, count, changed):
    """The scores of a file of `count` rows, of which some are `changed`, and the summary."""
    lines = [changed.get(index, LINE) for index in range(count)]
    (tmp_path / "in.csv").write_text(HEADER + "".join(lines), "utf-8")
    result = predict(MODEL, tmp_path / "in.csv", "--keep=id", "--out", tmp_path / "out.csv")
    return read(tmp_path / "out.csv"), result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("count", "changed", "failed"),
    [
        pytest.param(30, {0: OPENED}, [0], id="to the end"),
        pytest.param(4000, {5: OPENED}, [5], id="past the longest cell"),
        pytest.param(30, {5: OPENED, 9: OPENED}, [5, 9], id="twice"),
        pytest.param(30, {5: OPENED, 9: LINE.replace("Zoë", '"Zoë\n"')}, [5], id="a real cell"),
        pytest.param(30, {5: OPENED, 9: LINE.replace("Dream", 'Dream"')}, [5], id="closed later"),
        pytest.param(30, {5: OPENED, 6: LINE.replace("Zoë", 'Zoë"')}, [5], id="in another column"),
        pytest.param(300, {5: LINE.replace("Zoë", "\0")}, [5], id="an early NUL"),
        pytest.param(300, {299: LINE.replace("Zoë", "\0")}, [299], id="a late NUL"),
        pytest.param(30, {5: LINE.replace("Zoë", "x" * 140_000)}, [5], id="a long cell"),
    ],
)
def test_only_the_damaged_rows_fail(tmp_path, count, changed, failed):
    scores, summary = scored(tmp_path, count, changed)
    assert [index for index, score in enumerate(scores) if score["error"]] == failed
    assert summary.endswith(f": {count - len(failed)} scored, {len(failed)} failed.")
    assert {score["id"] for score in scores if not score["error"]} <= {"Zoë", 'Zoë"'}
    assert scores[failed[0]]["input"].endswith(f"line {failed[0] + 2}")
    assert len(scores) == count


def test_kept_numbers_that_json_lacks_are_written_as_blanks_and_text(penguin_rows, tmp_path):
    ids = [float("nan"), float("inf"), -float("inf"), 1.5, {"a": [float("nan")]}]
    (tmp_path / "in.json").write_text(json.dumps([penguin_rows[0] | {"id": one} for one in ids]))
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        predict(MODEL, tmp_path / "in.json", "--keep=id", "--out", tmp_path / name)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    kept = [json.loads(line, parse_constant=pytest.fail)["kept"]["id"] for line in lines]
    assert kept == [None, "Infinity", "-Infinity", 1.5, {"a": [None]}]
    assert [row["id"] for row in read(tmp_path / "out.csv")[:2]] == ["", "Infinity"]
    typed = pyarrow.parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist()
    assert typed[:4] == [None, "Infinity", "-Infinity", "1.5"]


def test_a_kept_column_prefers_its_exact_name(penguin_rows):
    row = json.dumps(penguin_rows[0] | {"id": 1, "ID": 2, "Note": 3})
    kept = json.loads(predict(MODEL, row, "--keep=id,note", "--json").stdout)["kept"]
    assert kept == {"id": 1, "note": 3}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_command_leaves_the_folder_as_it_was(tmp_path, number):
    (tmp_path / "in.csv").write_text(HEADER + LINE * 2000, "utf-8")
    (tmp_path / "out.csv").write_text("earlier")
    command = [sys.executable, "-m", "conceptserve", "predict", MODEL, "in.csv", "--out=out.csv"]
    # Nothing reads the pipe yet, so the command can't finish before the signal.
    with subprocess.Popen(
        [*command, "--json"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the tests may run under nohup
    ) as process:
        eventually(lambda: any(draft.stat().st_size for draft in tmp_path.glob(".*")))
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == -number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_a_second_signal_doesnt_interrupt_the_cleaning_up():
    program = (
        "import signal\n"
        "from conceptserve.cli.stopping import cleaning_up_on_signals\n"
        "with cleaning_up_on_signals():\n"
        "    try: signal.raise_signal(signal.SIGTERM); print('went on')\n"
        "    finally: signal.raise_signal(signal.SIGTERM); print('cleaned')\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "cleaned\n", "")
