"""Measures us beside other servers and methods, in turns, with every reply checked.

Needs Linux, `unshare`, `ip` and pycurl. __init__.py has the commands and the method.
"""

import argparse
import csv
import os
import platform
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.speed import costs, growth, local, servers, texts
from benchmarks.speed.contenders import Work, install_peers
from conceptserve.inputs.raw import RawInput
from conceptserve.runtime.cores import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = ["install", "tables", "growth", "local", "images", "jpeg", "explanation", "post-hoc"]
    rows += ["texts"]
    parser.add_argument("row", choices=rows)
    parser.add_argument("bundles", nargs="*", type=Path, help="images takes float32, then int8")
    parser.add_argument("--data", type=Path, help="a CSV file, or a folder of JPEGs")
    parser.add_argument("--peers", type=Path, default=Path(".venv/peers"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    if given.row == "install":
        install_peers(given.peers)
        return
    if given.row in ("tables", "images"):
        _cut_off_from_the_network()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{usable_cores()} cores of {processor[1] if processor else platform.machine()}")
    pace = given.rounds, given.seconds
    if given.row == "tables":
        servers.tables(_table_work(given.bundles[0], given.data), given.peers, *pace)
        return
    if given.row == "growth":
        work = _table_work(given.bundles[0], given.data)
        growth.workers(work, *pace)
        growth.call_sizes(work, *pace)
        return
    if given.row == "local":
        work = _table_work(given.bundles[0], given.data)
        local.in_process(given.bundles[0], work.inputs, given.rounds)
        local.command(given.bundles[0], given.data, given.rounds)
        return
    if given.row == "texts":
        with given.data.open(newline="", encoding="utf-8") as file:
            found = [RawInput("text", row[0]) for row in csv.reader(file)][1:]
        texts.served(Work(given.bundles[0], random.Random(0).sample(found, 256)), *pace)
        return
    photos = sorted(given.data.rglob("*.jpg"))
    files = [photo.read_bytes() for photo in photos[:: max(len(photos) // 32, 1)]]
    match given.row:
        case "images":
            servers.images(*(Work(one, files) for one in given.bundles), given.peers, *pace)
        case "jpeg":
            costs.large_jpeg(files)
        case "explanation":
            costs.explanation(files)
        case "post-hoc":
            costs.post_hoc(given.bundles[0], files)


def _table_work(bundle: Path, data: Path) -> Work:
    from conceptserve.bundle.reading import open_bundle

    header = data.read_text().partition("\n")[0].split(",")
    columns = [header.index(column.name) for column in open_bundle(bundle).manifest.input.columns]
    return Work(bundle, np.loadtxt(data, np.float32, delimiter=",", skiprows=1, usecols=columns))


def _cut_off_from_the_network() -> None:
    """KServe listens on every interface, so everything runs where loopback is the only one."""
    if "SPEED_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {"SPEED_NAMESPACE": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


main()
