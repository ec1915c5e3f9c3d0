"""Install each released commit from this clone's history: `releases.py FOLDER`.

`pytest tests/release --releases=FOLDER` then checks today's code against them.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).parent
COMMITS = [
    line for line in (HERE / "commits.txt").read_text().splitlines() if line and line[0] != "#"
]


class Release:
    """A released commit's files, and an environment that has it installed."""

    def __init__(self, folder, commit):
        self.commit = commit
        self.folder = Path(folder).resolve() / commit[:7]
        self.source = self.folder / "source"
        self.environment = self.folder / "environment"
        # -I keeps PYTHONPATH and the working directory, which hold today's code, off the path.
        self.python = [str(self.environment / "bin/python"), "-I"]

    def install(self):
        done = self.folder / "installed"
        if done.exists():
            return
        archive = subprocess.run(
            ["git", "archive", self.commit], cwd=HERE.parent.parent, stdout=subprocess.PIPE
        )
        if archive.returncode:
            sys.exit(f"git cannot find {self.commit}. Use a clone that has the whole history.")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.source.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", self.source], input=archive.stdout, check=True)
        venv.create(self.environment, with_pip=True, symlinks=True)
        # pip's build steps are child processes, which -I does not reach.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(
            [*self.python, "-m", "pip", "install", "-q", self.source, "numpy"],
            env=variables | {"CFLAGS": "-O0"},
            check=True,
        )
        done.touch()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for commit in COMMITS:
        Release(sys.argv[1], commit).install()
