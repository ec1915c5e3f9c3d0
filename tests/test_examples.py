"""The core's examples, and the code in the README and the tutorial."""

import re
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


def test_numpy_transfer():
    assert run(ROOT / "examples/numpy_transfer.py").endswith("equal: True\n")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_anyio_echo(backend):
    assert run(ROOT / "examples/anyio_echo.py", backend).startswith("b'hello' came back")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_manual_prints_what_it_says(page):
    """Each Python block is a whole program, and the text block after it is its output."""
    text = (ROOT / page).read_text()
    programs = re.findall(
        r"```python\n(.*?)```\s+(?:[^`\n]*\n+)?```text\n(.*?)```", text, re.DOTALL
    )
    assert len(programs) == text.count("```python") > 0
    driver = "import sys\nfor code in sys.argv[1:]: exec(code, {'__name__': '__main__'})"
    codes, outputs = zip(*programs, strict=True)
    assert run("-c", driver, *codes) == "".join(outputs)
