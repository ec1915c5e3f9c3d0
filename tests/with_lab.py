"""Run a command that needs the lab: `with_lab.py [--pyverbs] COMMAND...`.

Without the lab's packages it says so and succeeds; in CI it fails.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "rdma": "iproute2",
    "rping": "rdmacm-utils",
    "ibv_rc_pingpong": "ibverbs-utils",
}

command = sys.argv[1:]
path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
missing = [package for name, package in PROGRAMS.items() if not shutil.which(name, path=path)]
if not Path("/usr/include/rdma/rdma_cma.h").exists():
    missing.append("librdmacm-dev")
if command[0] == "--pyverbs":
    del command[0]
    if importlib.util.find_spec("pyverbs") is None:
        missing.append("python3-pyverbs")
if missing:
    print(f"THE LAB WAS LEFT OUT, so this did not test real verbs. Install {' '.join(missing)}.")
    sys.exit(1 if os.environ.get("CI") else 0)
os.execvp(command[0], command)
