"""The C contenders. Each sample is a new pair of processes, timed by the program itself."""

import re
import socket
import subprocess
import time
from pathlib import Path

from .contenders import IN_FLIGHT, SMALL
from .processes import PATIENCE, spawn
from .rounds import ContenderError

_CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def pingpong(sleeps: bool, device: str, gid_index: int, count: int, kind: str = "rc") -> float:
    command = f"ibv_{kind}_pingpong -d {device} -g {gid_index} -s {len(SMALL)} -n {max(count, 100)}"
    if sleeps:
        command += " -e"
    return _run(command, r"([\d.]+) usec/iter") / 1e6


def perftest(
    program: str, nbytes: int, chain: int, device: str, gid_index: int, count: int
) -> float:
    """With `chain` above 1 it posts that many requests for each doorbell."""
    count = max(count, 5 if nbytes > len(SMALL) else 16 * IN_FLIGHT)
    command = (
        f"{program} -d {device} -x {gid_index} -s {nbytes} -n {count - count % chain} "
        f"-t {min(count, IN_FLIGHT)} -F -N --report_gbits --output=bandwidth"
    )
    if chain > 1:
        command += f" -l {chain} -Q {chain}"
    return nbytes * 8 / (_run(command, r"(?m)^\s*(\d+\.\d+)\s*$") * 1e9)


def _run(command: str, figure: str) -> float:
    """The two swap addresses over TCP on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command.split(), "-p", str(port)]
    with spawn(words, **_CAPTURED) as server:
        while not _is_listening(port):  # their clients try only once
            if server.poll() is not None:
                raise ContenderError(server.communicate()[0])
            time.sleep(0.02)
        with spawn([*words, "127.0.0.1"], **_CAPTURED) as client:
            try:
                output = client.communicate(timeout=PATIENCE)[0]
            except subprocess.TimeoutExpired:
                raise ContenderError(f"{command} hangs") from None
    match = re.search(figure, output)
    if client.returncode or not match or not float(match[1]):
        raise ContenderError(output)
    return float(match[1])


def _is_listening(port: int) -> bool:
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return bool(re.search(rf":{port:04X} 0+:0000 0A", tables))
