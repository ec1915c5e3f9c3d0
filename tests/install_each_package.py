"""Install the sdist, the wheel and a git URL, each into an empty environment, and run the bench."""

import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def install(folder, requirement):
    venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin/pip", "install", "-q", requirement], check=True, cwd=folder)
    return folder


with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
    scratch = Path(name)
    from_git = threads.submit(install, scratch / "git", f"git+{ROOT.resolve().as_uri()}")
    # The wheel is built from the sdist, so that a file missing there shows.
    build = [sys.executable, "-m", "build", "--outdir", scratch, ROOT]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL, cwd=scratch)
    (sdist,), (wheel,) = scratch.glob("*.tar.gz"), scratch.glob("*.whl")
    installed = threads.map(install, [scratch / "sdist", scratch / "wheel"], [sdist, wheel])
    # The last runs in the checkout, whose source folder must not hide the installed package.
    for folder, cwd in zip([*installed, from_git.result()], [scratch, scratch, ROOT], strict=True):
        environment = os.environ | {"AIORDMA_DEVICE": "soft"}
        output = subprocess.check_output(
            [folder / "bin/aiordma", "bench"], cwd=cwd, env=environment
        )
        if b"soft" not in output:
            sys.exit(f"the bench from the {folder.name} does not name its device:\n{output}")
        print(f"{folder.name}: installed, and the bench ran")
