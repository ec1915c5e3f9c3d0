"""Building the model, and putting it in rdma-core's place for a process."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

Value = bool | int | float | str

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parents[1] / "build/model_nic"
LIBRARY = "libibverbs.so.1"
CHECK = "check_link"

_NO_LIMIT = (1 << 32) - 1
_IWARP: dict[str, Value] = {"transport": "iwarp", "atomics": False, "max_ah": 0, "immediates": 1}
PERSONALITIES: dict[str, dict[str, Value]] = {
    "mlx5-ib": {"vendor_id": 0x02C9, "transport": "infiniband"},
    "mlx5-roce": {"vendor_id": 0x02C9},
    "bnxt": {"vendor_id": 0x14E4, "max_inline": 96, "max_sge": 6, "max_sge_rd": 6},
    "irdma-iwarp": {
        **_IWARP,
        "vendor_id": 0x8086,
        "max_inline": 101,
        "max_sge": 13,
        "max_sge_rd": 13,
        "max_msg_sz": (1 << 31) - 1,
        "max_srq": 0,
        "irdma_trap": True,
    },
    "cxgb4": {
        **_IWARP,
        "vendor_id": 0x1425,
        "max_inline": 280,
        "max_sge": 4,
        "max_sge_rd": 1,
        "max_msg_sz": _NO_LIMIT,
        "dmabuf": False,
    },
    "mana": {"vendor_id": 0x1414, "max_msg_sz": 0, "atomics": False, "max_srq": 0, "max_ah": 0},
    "siw": {
        **_IWARP,
        "vendor_id": 0x626D74,
        "max_inline": 80,
        "max_sge": 6,
        "max_sge_rd": 1,
        "max_msg_sz": _NO_LIMIT,
        "immediates": 0,
        "dmabuf": False,
        "siw_trap": True,
    },
}


def as_text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _compile(folder: Path, flags: list[str]) -> None:
    check = HERE / f"{CHECK}.c"
    sources = sorted(set(HERE.glob("*.c")) - {check})
    linking = f"-Wl,-soname,{LIBRARY},-Bsymbolic,--version-script={HERE / 'versions.map'}"
    commands: list[list[str | Path]] = [
        ["-shared", "-fPIC", "-flto=auto", "-fno-plt", linking, "-o", folder / LIBRARY, *sources],
        ["-o", folder / CHECK, check, folder / LIBRARY],
    ]
    for arguments in commands:
        try:
            subprocess.run(["cc", *flags, *arguments], check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(
                "Cannot build the model NIC. It needs a C compiler and rdma-core's headers: "
                "`apt install gcc libibverbs-dev librdmacm-dev`."
            )
    (folder / "librdmacm.so.1").symlink_to(LIBRARY)  # the loader sees that they are one library


def build() -> Path:
    """The folder with the libraries, built if need be. `MODEL_CFLAGS` adds compiler flags."""
    flags = ["-O2", "-g", "-Wall", "-pthread", *os.environ.get("MODEL_CFLAGS", "").split()]
    digest = hashlib.sha256(repr(flags).encode())
    for path in sorted(HERE.iterdir()):
        if path.suffix in (".c", ".h", ".map"):
            digest.update(path.read_bytes())
    folder = BUILDS / digest.hexdigest()[:12]
    if not folder.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            _compile(draft, flags)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process built it meanwhile
                    raise
    return folder


def environment(personality: str | None = None, **settings: Value) -> dict[str, str]:
    """This process's environment, changed so that a program runs on the model.

    aiordma uses the model's devices there, and Python can import `model_nic`.
    """
    if personality is not None:
        settings = PERSONALITIES[personality] | settings
    variables = dict(os.environ)
    for name, folder in ("LD_LIBRARY_PATH", build()), ("PYTHONPATH", HERE.parent):
        variables[name] = os.pathsep.join(filter(None, [str(folder), variables.get(name)]))
    variables["AIORDMA_DEVICE"] = "hardware"  # any device that libibverbs lists
    return variables | {f"MODEL_NIC_{name.upper()}": as_text(settings[name]) for name in settings}


def switch_to_it(personality: str | None = None, **settings: Value) -> None:
    """Start this program again on the model, unless it is on it already."""
    if os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)[0] != str(build()):
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, environment(personality, **settings))
