"""What the lab needs from the host: its programs and a cache directory."""

import fcntl
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ._errors import LabError

QEMU = "qemu-system-x86_64"

_PACKAGES = {
    QEMU: "qemu-system-x86",
    "busybox": "busybox-static",
    "modprobe": "kmod",
    "rdma": "iproute2",
    "setpriv": "util-linux",
}


def search_path() -> str:
    """The caller's PATH, followed by the directories that only root usually has on it."""
    entries = os.environ.get("PATH", os.defpath).split(os.pathsep)
    return os.pathsep.join(entries + [d for d in ("/usr/sbin", "/sbin") if d not in entries])


def find(program: str) -> str:
    path = shutil.which(program, path=search_path())
    if path is None:
        raise LabError(f"cannot find {program}")
    return os.path.abspath(path)


def call(
    program: str,
    *arguments: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a program and return its output."""
    result = subprocess.run(
        [find(program), *arguments],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )
    if result.returncode:
        raise LabError(f"{program} failed: {result.stderr.strip()}")
    return result.stdout


def require(packages: dict[str, str]) -> None:
    """Name every missing program at once, with the command that installs their packages."""
    missing = [name for name in packages if not shutil.which(name, path=search_path())]
    if missing:
        names = " ".join(packages[name] for name in missing)
        raise LabError(
            f"cannot find {', '.join(missing)}. To install: sudo apt-get install {names}"
        )


def check() -> None:
    """Raise unless this host can boot a guest."""
    if platform.machine() != "x86_64":
        raise LabError(f"the lab needs an x86-64 host, and this one is {platform.machine()}")
    require(_PACKAGES)
    # The initramfs has no C library. ldd succeeds only on a program that needs one.
    if subprocess.run([find("ldd"), find("busybox")], capture_output=True).returncode == 0:
        raise LabError(
            f"{find('busybox')} is not a static build. "
            "To install one: sudo apt-get install busybox-static"
        )


def cache_directory() -> Path:
    try:
        import platformdirs
    except ImportError:
        raise LabError("cannot find platformdirs. To install: pip install 'aiordma[lab]'") from None
    path = platformdirs.user_cache_path("aiordma") / "lab"
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def lock(path: Path) -> Iterator[None]:
    """Wait for other labs that hold `path`, so that only one fills an entry of the cache."""
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
