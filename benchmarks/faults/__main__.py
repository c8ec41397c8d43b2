"""python -m benchmarks.faults SCENARIO BUNDLE [--images FOLDER]"""

import json
import tempfile
from pathlib import Path
from typing import Literal

import typer
import uvloop

from benchmarks.faults.mixed import mixed
from benchmarks.faults.overload import overload
from benchmarks.faults.reloads import reloads
from benchmarks.faults.restarts import rolling_restart, sigterm
from benchmarks.faults.rig import Rig

SCENARIOS = {
    "overload": overload,
    "reloads": reloads,
    "sigterm": sigterm,
    "rolling-restart": rolling_restart,
    "mixed": mixed,
}


def main(
    scenario: Literal["overload", "reloads", "sigterm", "rolling-restart", "mixed"],
    bundle: Path,
    images: Path | None = None,
) -> None:
    """Runs one scenario on copies of BUNDLE, with JPEGs from --images or else its own examples."""
    with tempfile.TemporaryDirectory() as folder:
        figures = uvloop.run(SCENARIOS[scenario](Rig(bundle, Path(folder), images)))
    print(json.dumps(figures, indent=1))


typer.run(main)
