"""Short runs of the scenarios in benchmarks/faults. They check outcomes, never times or memory."""

import asyncio
import shutil
import sys

import pytest

from benchmarks.faults.mixed import mixed
from benchmarks.faults.overload import overload
from benchmarks.faults.reloads import reloads
from benchmarks.faults.restarts import rolling_restart, sigterm
from benchmarks.faults.rig import Rig
from conceptserve.cli.demo import demo_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")


@pytest.fixture
def rig(tmp_path):
    return Rig(demo_directory() / "fashion", tmp_path)


def test_overload(rig):
    flags = ["--max-queue-requests", "16"]
    figures = asyncio.run(overload(rig, callers=96, seconds=3, deadline=60, flags=flags))
    assert (figures["outcomes"] + figures["outcomes_in_burst"]).keys() == {
        "right",
        "RESOURCE_EXHAUSTED",
    }
    assert figures["next_request"] == "right"


def test_reloads(rig):
    figures = asyncio.run(reloads(rig, count=16))
    assert figures["outcomes"].keys() == {"right"}
    assert figures["rejected"].keys() == {"incomplete", "checksum", "format", "replay"}


def test_sigterm(rig):
    figures = asyncio.run(sigterm(rig, rounds=2))
    assert (figures["lost"], figures["exit_codes"]) == (0, {0: 2})
    assert figures["outcomes"].keys() == {"right", "UNAVAILABLE"}


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_rolling_restart(rig):
    figures = asyncio.run(rolling_restart(rig, rounds=1))
    assert (figures["outcomes"].keys(), figures["exit_codes"]) == ({"right"}, {0: 3})
    assert figures["least_served_by_a_replica"] > 0


@pytest.mark.parametrize("model", ["fashion", "penguins"])
def test_mixed_requests(tmp_path, model):
    figures = asyncio.run(mixed(Rig(demo_directory() / model, tmp_path), count=1500, limit_mb=1))
    outcomes = {kind: set(counts) for kind, counts in figures["outcomes"].items()}
    assert outcomes.pop("cancelled") <= {"OK", "CANCELLED"}
    assert outcomes.pop("expired") <= {"OK", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
    assert outcomes == {
        "good": {"right"},
        "good batch with a bad input": {"right"},
        "not protobuf": {"INVALID_ARGUMENT"},
        "damaged input": {"INVALID_ARGUMENT"},
        "unknown model": {"NOT_FOUND"},
        "too many inputs": {"INVALID_ARGUMENT"},
        "too large": {"RESOURCE_EXHAUSTED"},
    }
    # A busy machine refuses some of the calls that have almost no time, and warns of it.
    logged = [line for line in figures["errors_logged"] if "refusing" not in line["message"]]
    assert (logged, figures["exit_code"]) == ([], 0)
