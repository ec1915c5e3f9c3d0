"""The core's examples."""

import subprocess

import pytest
from helpers import PYTHON, ROOT, child, read_line


def run(*arguments):
    return subprocess.check_output([*PYTHON, "-Werror", *arguments], text=True, timeout=100)


@pytest.mark.anyio
@pytest.mark.one_loop
async def test_echo():
    async with child(*PYTHON, ROOT / "examples/echo_server.py", "localhost", 0) as server:
        port = (await read_line(server)).split()[-1]
        output = run(ROOT / "examples/echo_client.py", "localhost", port)
    assert output.startswith("b'hello' came back through")


@pytest.mark.one_guest
def test_numpy_transfer():
    assert run(ROOT / "examples/numpy_transfer.py").endswith("equal: True\n")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.one_guest
def test_anyio_echo(backend):
    assert run(ROOT / "examples/anyio_echo.py", backend).startswith("b'hello' came back")
