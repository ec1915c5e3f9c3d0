"""A release's own code, as the peer of today's and as its user."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PYTHON, on_soft

import aiordma

pytestmark = pytest.mark.release
EITHER_END = Path(__file__).with_name("either_end.py")
LIST_THE_OPTIONS = """
from aiordma.cli import main
for name, command in main.commands.items():
    for parameter in command.params:
        for word in (*parameter.opts, *parameter.secondary_opts):
            print(name, word if word.startswith("-") else "ARGUMENT")
"""


@pytest.mark.parametrize("released_end", ["server", "client"])
def test_messages_rpc_and_streams_between_the_release_and_today(release, released_end):
    pythons = {"server": PYTHON, "client": PYTHON, released_end: release.python}
    with subprocess.Popen(
        [*pythons["server"], EITHER_END, "serve"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            imported = {"server": server.stdout.readline().strip()}
            command = [*pythons["client"], EITHER_END, "call", server.stdout.readline()]
            output = subprocess.check_output(command, text=True, timeout=280)
            server.stdin.close()
            assert server.wait() == 0
        finally:
            server.kill()
    imported["client"], *talks = output.splitlines()
    assert len(talks) == 6
    assert Path(imported.pop(released_end)).is_relative_to(release.environment)
    assert list(imported.values()) == [aiordma.__file__]


@pytest.mark.soft
def test_the_command_keeps_its_options(release):
    then, now = (
        set(subprocess.check_output([*python, "-c", LIST_THE_OPTIONS], text=True).splitlines())
        for python in (release.python, PYTHON)
    )
    assert "lab --hosts" in then
    assert then - now == set()


def test_its_examples_and_its_manual_pass_its_own_tests_of_them(release, pytestconfig):
    tests = ["tests/test_examples.py", "tests/rpc/test_rpc_examples.py"]
    tests += ["examples/test_with_faults.py"] if on_soft() else ["tests/verbs/test_interop.py"]
    device = pytestconfig.getoption("rdma_device") or "soft"
    # Its `aiordma` folder is not built, so importing that in place of today's would fail.
    command = [*PYTHON, "-m", "pytest", "-q", f"--rdma-device={device}", *tests]
    subprocess.run(command, cwd=release.source, check=True)


def output_of_example(release, name):
    command = [sys.executable, release.source / "examples" / name]
    return subprocess.check_output(command, text=True).splitlines()


def test_its_aiohttp_example(release):
    assert output_of_example(release, "aiohttp_over_rdma.py") == ["200 {'hello': 'rdma'}"]


@pytest.mark.pyverbs
def test_its_pyverbs_examples(release):
    examples = sorted((release.source / "examples").glob("pyverbs_[123]*.py"))
    lines = [line for example in examples for line in output_of_example(release, example.name)]
    assert lines == [*["received b'hello'"] * 2, "read back b'world'", "received b'hello'"]
