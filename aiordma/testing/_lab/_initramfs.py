"""Pack busybox, kernel modules and scripts into an initramfs."""

import gzip
import lzma
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import _host


def build(tree: Path, modules: Sequence[Path], scripts: Mapping[str, str]) -> Path:
    """Fill the new directory `tree`, and return the archive made of it.

    Nothing is left compressed: the host unpacks far faster than an emulated guest.
    """
    (tree / "modules").mkdir(parents=True)
    shutil.copy(_host.find("busybox"), tree / "busybox")
    for index, module in enumerate(modules):
        (tree / f"modules/{index:03}-{module.name.split('.')[0]}.ko").write_bytes(_unpack(module))
    for name, text in scripts.items():
        path = tree / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))
        path.chmod(0o755)

    archive = tree.with_suffix(".cpio")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with archive.open("wb") as output:
        subprocess.run(
            [_host.find("busybox"), "cpio", "-o", "-H", "newc"],
            input=names.encode(),
            stdout=output,
            cwd=tree,
            check=True,
        )
    return archive


def _unpack(module: Path) -> bytes:
    match module.suffix:
        case ".xz":
            return lzma.decompress(module.read_bytes())
        case ".gz":
            return gzip.decompress(module.read_bytes())
        case ".zst":
            _host.require({"zstd": "zstd"})
            return subprocess.check_output([_host.find("zstd"), "-dc", module])
    return module.read_bytes()
