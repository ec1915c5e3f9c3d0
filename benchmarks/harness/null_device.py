"""Building the null device, and putting it in libibverbs' place."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = HERE.parents[1] / "build/null/libibverbs.so.1"


def _build() -> None:
    source, versions = HERE / "null_verbs.c", HERE / "null_verbs.map"
    changed = max(source.stat().st_mtime, versions.stat().st_mtime)
    if LIBRARY.exists() and LIBRARY.stat().st_mtime > changed:
        return
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    draft = LIBRARY.with_suffix(f".{os.getpid()}")  # another run may have the old one mapped
    flags = ["-O2", "-g", "-Wall", "-shared", "-fPIC", f"-Wl,--version-script={versions}"]
    if subprocess.call(["cc", *flags, "-o", draft, source]):
        sys.exit("The null device needs rdma-core's headers: `apt install libibverbs-dev`.")
    draft.replace(LIBRARY)


def switch_to_it() -> None:
    """Starts this program again, unless the loader looks in the right place already."""
    _build()
    folders = list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    if not folders or Path(folders[0]).resolve() != LIBRARY.parent.resolve():
        os.environ["LD_LIBRARY_PATH"] = ":".join([str(LIBRARY.parent), *folders])
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
