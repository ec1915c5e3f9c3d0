"""Install the sdist, the wheel and a git URL, each into an empty environment, and use each.

Each runs the README's programs and `aiordma bench`, with the Python that runs this file.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = re.compile(r"```python\n(.*?)```\s+```text\n(.*?)```", re.DOTALL)


def install(folder, requirement):
    venv.create(folder, with_pip=True)
    command = [folder / "bin/pip", "install", "-q", "--no-compile", requirement, "numpy"]
    subprocess.run(command, check=True, cwd=folder)
    return folder


def output_of(*command, cwd):
    environment = os.environ | {"AIORDMA_DEVICE": "soft"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True, timeout=300)


with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
    scratch = Path(name)
    from_git = threads.submit(install, scratch / "git", f"git+{ROOT.as_uri()}")
    # The wheel is built from the sdist, so that a file missing there shows.
    build = [sys.executable, "-m", "build", "--outdir", scratch, ROOT]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL, cwd=scratch)
    (sdist,), (wheel,) = scratch.glob("*.tar.gz"), scratch.glob("*.whl")
    installed = threads.map(install, [scratch / "sdist", scratch / "wheel"], [sdist, wheel])
    programs = PROGRAM.findall((ROOT / "README.md").read_text())
    assert programs
    for folder in [*installed, from_git.result()]:
        for code, expected in programs:
            assert output_of(folder / "bin/python", "-c", code, cwd=scratch) == expected
        # In the checkout, whose source folder must not hide the installed package.
        assert "soft" in output_of(folder / "bin/aiordma", "bench", cwd=ROOT)
        print(f"{folder.name}: installed; {len(programs)} programs and the bench ran")
