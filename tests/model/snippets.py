"""Running Python on the model NIC, in a process of its own. See benchmarks/README.md."""

import subprocess
import sys
import tempfile
import textwrap

from helpers import PYTHON, ROOT

# The snippet may use `await` at its top level, and finds these names imported.
_RUNNER = """
import ast, asyncio, errno, faulthandler, os, pathlib, sys
import aiordma, aiordma.messages, aiordma.rpc, model_nic

faulthandler.dump_traceback_later(60, exit=True)
_source = pathlib.Path(sys.argv[1]).read_text()
_result = eval(compile(_source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if _result is not None:
    asyncio.run(_result)
"""


def launch(*command, personality=None, **settings):
    """Run a command on the model, with its log of calls on, and return the finished process."""
    words = [f"--personality={personality}"] if personality else []
    for name, value in {"log": True, **settings}.items():
        words.append(f"--set={name}={int(value) if isinstance(value, bool) else value}")
    launcher = [sys.executable, ROOT / "benchmarks/on_model_nic.py", *words, "--"]
    return subprocess.run([*launcher, *command], capture_output=True, text=True)


def on_model(snippet, personality=None, *, stderr_ok=False, **settings):
    """Run a snippet under asyncio, and return what it printed.

    It fails the test if it raises, or if it writes to stderr, as a warning or a logged error does.
    """
    __tracebackhide__ = True
    command = [*PYTHON, "-X", "faulthandler", "-W", "default", "-c", _RUNNER]
    with tempfile.NamedTemporaryFile("w", prefix="snippet", suffix=".py") as file:
        print(textwrap.dedent(snippet), file=file, flush=True)
        done = launch(*command, file.name, personality=personality, **settings)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    assert stderr_ok or not done.stderr, done.stderr
    return done.stdout
