"""Find or fetch a kernel that has Soft-RoCE."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import _host
from ._errors import LabError

_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "rdma_ucm")

# rdma_rxe asks for crc32 only when a link is added, so it is not among its dependencies.
RXE_MODULES = ("crc32_generic", "rdma_rxe")

# Debian's generic flavour. The cloud one has no rdma_rxe, and meta packages hold no files.
_PACKAGE_PATTERN = r"^linux-image-[0-9]+\.[0-9]+\.[0-9]+(-[0-9]+|\+deb[0-9]+(\+[0-9]+)?)-amd64$"


@dataclass(frozen=True)
class Kernel:
    """A ``boot/vmlinuz-RELEASE`` whose ``lib/modules/RELEASE`` is under the same root."""

    image: Path

    @property
    def release(self) -> str:
        return self.image.name.removeprefix("vmlinuz-")

    @property
    def root(self) -> Path:
        """The directory that holds ``lib/modules``."""
        top = self.image.parent.parent
        return top if (top / "lib/modules" / self.release).is_dir() else top / "usr"

    @property
    def modules(self) -> Path:
        return self.root / "lib/modules" / self.release

    def module_files(self, *extra: str) -> list[Path]:
        """The modules that a guest loads at boot, each after those that it needs."""
        plan = _host.call(
            "modprobe",
            *("--dirname", self.root, "--set-version", self.release, "--config", os.devnull),
            *("--show-depends", "--all", *_MODULES, *extra),
        )
        names = re.findall(r"^insmod (.+\.ko(?:\.\w+)?)(?: |$)", plan, re.MULTILINE)
        return [Path(name) for name in dict.fromkeys(names)]

    def check(self) -> None:
        if not self.modules.is_dir():
            raise LabError(
                f"cannot find the modules of {self.image}. The lab needs "
                "ROOT/boot/vmlinuz-RELEASE with ROOT/lib/modules/RELEASE"
            )
        if not (self.modules / "modules.dep.bin").exists():
            raise LabError(
                f"{self.modules} has no index. To make one: depmod -b {self.root} {self.release}"
            )
        try:
            self.module_files("dummy", "virtio_net", *RXE_MODULES)
        except LabError as error:
            raise LabError(f"{self.image} lacks a module that the lab needs.\n{error}") from None


def choose(image: Path | None) -> Kernel:
    """The kernel at `image`, else an installed one, else a cached one, else a new download."""
    if image is not None:
        kernel = Kernel(image)
        kernel.check()
        return kernel
    if installed := _newest_usable(Path("/boot").glob("vmlinuz-*")):
        return installed
    cache = _host.cache_directory()
    with _host.lock(cache / "fetch.lock"):
        return _newest_usable(cache.glob("linux-image-*/boot/vmlinuz-*")) or _fetch(cache)


def _version(name: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(name))]


def _newest_usable(images: Iterable[Path]) -> Kernel | None:
    for image in sorted(images, key=_version, reverse=True):
        kernel = Kernel(image)
        try:
            kernel.check()
        except LabError:
            continue
        if os.access(image, os.R_OK):
            return kernel
    return None


def _fetch(cache: Path) -> Kernel:
    advice = "On Debian, run: sudo apt-get update. Elsewhere, name a kernel with --kernel"
    try:
        listing = _host.call("apt-cache", "search", "--names-only", _PACKAGE_PATTERN)
        if not listing:
            raise LabError("apt lists no Debian kernel")
        package = max((line.split()[0] for line in listing.splitlines()), key=_version)
        print(f"aiordma lab: fetching {package} into {cache}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as name:
            work = Path(name)
            _host.call("apt-get", "download", package, cwd=work)
            _host.call("dpkg", "--extract", *work.glob("*.deb"), work / "root")
            kernel = Kernel(work / "root/boot" / package.replace("linux-image", "vmlinuz"))
            _host.call("depmod", "--basedir", kernel.root, kernel.release)
            kernel.check()
            # Only a whole kernel ever appears under its final name.
            (work / "root").rename(cache / package)
    except LabError as error:
        raise LabError(f"no kernel with rdma_rxe is at hand: {error}\n{advice}") from None
    return Kernel(cache / package / "boot" / kernel.image.name)
