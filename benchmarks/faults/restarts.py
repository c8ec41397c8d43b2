"""SIGTERM under load: on one server, and on each of three behind nginx."""

import asyncio
import re
import socket
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.faults.ports import reserved_port
from benchmarks.faults.rig import Rig, until
from conceptserve import AsyncClient

_NGINX_CONFIGURATION = Path(__file__).parents[2] / "deploy" / "nginx.conf"


async def sigterm(rig: Rig, rounds: int = 10, callers: int = 64) -> dict:
    """Compares the calls that the server logged with the replies that callers received."""
    logged, seen, exits, in_flight = Counter(), Counter(), Counter(), 0

    async def caller(client: AsyncClient, index: int):
        outcome = "right"
        while outcome == "right":
            seen[outcome := await rig.call(client, index)] += 1

    for _ in range(rounds):
        with rig.server() as server:
            async with AsyncClient(server.address, retries=0) as client:
                enough = seen["right"] + callers
                tasks = [asyncio.create_task(caller(client, i)) for i in range(callers)]
                await until(lambda enough=enough: seen["right"] >= enough)
                exits[await server.stop()] += 1
                await asyncio.gather(*tasks)
            log = server.log()
        logged.update(line["code"] for line in log if "code" in line)
        stopping = [line["message"] for line in log].index("stopping")
        in_flight += sum(line.get("code") == "OK" for line in log[stopping:])
    # UNAVAILABLE is the refusal of a call that came after the signal.
    accepted = logged.total() - logged["UNAVAILABLE"]
    return {
        "exit_codes": exits,
        "accepted": accepted,
        "answered_after_the_signal": in_flight,
        "lost": accepted - seen["right"],
        "outcomes": seen,
    }


async def rolling_restart(rig: Rig, rounds: int = 5, callers: int = 16) -> dict:
    exits, served = Counter(), []
    with ExitStack() as stack:
        front, *ports = (stack.enter_context(reserved_port()) for _ in range(4))

        def start(port: int):
            return stack.enter_context(rig.server(port=port))

        servers = [start(port) for port in ports]
        address = stack.enter_context(_nginx(rig.folder, front, ports))
        async with rig.load(address, callers) as outcomes:
            for index in list(range(3)) * rounds:
                await asyncio.sleep(1.5)  # longer than nginx avoids a replica that was down
                await until(servers[index].has_answered)
                exits[await servers[index].stop()] += 1
                served.append(sum(line.get("code") == "OK" for line in servers[index].log()))
                servers[index] = await asyncio.to_thread(start, ports[index])
    return {"exit_codes": exits, "least_served_by_a_replica": min(served), "outcomes": outcomes}


@contextmanager
def _nginx(folder: Path, front: int, ports: list[int]):
    """The shipped configuration, with our ports in place of its own."""
    free = iter([*ports, front])
    text = re.sub(
        r"(127\.0\.0\.1):\d+", lambda m: f"{m[1]}:{next(free)}", _NGINX_CONFIGURATION.read_text()
    )
    (folder / "nginx.conf").write_text(text)
    command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "nginx.log", "-g", "daemon off;"]
    with subprocess.Popen(command) as nginx:
        try:
            while nginx.poll() is None and not _listens(front):
                time.sleep(0.05)
            if nginx.poll() is not None:
                raise RuntimeError(f"nginx exited:\n{(folder / 'nginx.log').read_text()}")
            yield f"127.0.0.1:{front}"
        finally:
            nginx.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
