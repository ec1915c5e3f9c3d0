"""Run a command with AddressSanitizer loaded first, as a Python that was built without it needs."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

(engine,) = Path(sysconfig.get_path("platlib")).glob("aiordma/_engine/*.so")
if b"__asan_init" not in engine.read_bytes():
    sys.exit(f"{engine} was built without the sanitizers")
libraries = [
    subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
    for name in ("libasan.so", "libstdc++.so")  # ASan must find C++'s throw, for NumPy
]
os.environ.update(
    LD_PRELOAD=" ".join(libraries),
    ASAN_OPTIONS="detect_leaks=0",  # CPython frees little at exit
    PYTHONMALLOC="malloc",
)
os.execvp(sys.argv[1], sys.argv[1:])
