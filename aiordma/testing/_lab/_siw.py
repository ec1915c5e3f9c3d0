"""Build Soft-iWARP for a Debian kernel, which comes without it."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from . import _host
from ._errors import LabError
from ._kernel import Kernel

# siw asks for crc32c only when it loads, so that is not among its dependencies.
_CHECKSUM = "crc32c_generic"
_DEPENDENCIES = ("ib_uverbs", "libcrc32c")

_SOURCE_DIRECTORY = "drivers/infiniband/sw/siw"
_TOOLS = {"make": "make", "tar": "tar", "xz": "xz-utils", "strip": "binutils"}

# siw_accept sends its reply, and only then has the QP watch the socket. A first message that comes
# in between stays unread until another follows. On one host, with emulated CPUs that stall, that
# happens now and then. So the lab's module watches the socket first.
_SEND_REPLY = re.compile(r"(?s)(\nint siw_accept\(.*?)(\trv = siw_send_mpareqrep\()")
_WATCH_SOCKET = "\tif (!wait_for_peer_rts)\n\t\tsiw_qp_socket_assoc(cep, qp);\n"


def module_files(kernel: Kernel, *extra: str) -> list[Path]:
    """The modules that a guest with siw loads at boot. The first call may build siw."""
    try:
        return kernel.module_files(*extra, _CHECKSUM, "siw")
    except LabError:
        return [*kernel.module_files(*extra, _CHECKSUM, *_DEPENDENCIES), _cached_module(kernel)]


def _cached_module(kernel: Kernel) -> Path:
    version = _package_version(kernel)
    module = _host.cache_directory() / f"siw-{kernel.release}-{version}-patched" / "siw.ko"
    with _host.lock(module.parent.parent / "siw.lock"):
        if not module.exists():
            _build(kernel.release, version, module)
    return module


def _package_version(kernel: Kernel) -> str:
    """The version of Debian's package, from the banner in the image's uncompressed start."""
    with kernel.image.open("rb") as image:
        banner = re.search(rb" Debian (\d[\w.+~-]*) \(", image.read(1 << 16))
    if banner is None:
        raise LabError(
            f"{kernel.image} has no siw, and the lab can build it only for Debian's kernels. "
            "Name one that has CONFIG_RDMA_SIW with --kernel"
        )
    return banner[1].decode()


def _build(release: str, version: str, module: Path) -> None:
    headers = f"linux-headers-{release}"
    source = "linux-source-" + ".".join(release.split(".")[:2])
    common, kbuild, compiler = _needs_of(headers, version)
    _host.require({**_TOOLS, compiler: compiler})

    cache = module.parent.parent
    print(f"aiordma lab: building siw for {release} into {cache}", file=sys.stderr, flush=True)
    # Kbuild cannot work under a path that has spaces or the like.
    parent = cache if re.fullmatch(r"[\w/.+-]+", str(cache)) else None
    with tempfile.TemporaryDirectory(dir=parent, prefix="partial-") as name:
        work = Path(name)
        packages = [f"{package}={version}" for package in (headers, common, kbuild, source)]
        try:
            _host.call("apt-get", "download", *packages, cwd=work)
        except LabError as error:
            raise _unavailable(version, error) from None
        for archive in work.glob("*.deb"):
            _host.call("dpkg", "--extract", archive, work)
        trees = work / "usr/src"
        _host.call(
            "tar",
            *("--extract", "--no-same-owner", "--use-compress-program", "xz --threads=0"),
            *("--file", trees / f"{source}.tar.xz", f"{source}/{_SOURCE_DIRECTORY}"),
            cwd=work,
        )
        _patch(work / source / _SOURCE_DIRECTORY / "siw_cm.c")
        built = _compile(work / source / _SOURCE_DIRECTORY, trees / headers, trees / common)

        # Only a whole module ever appears under its final name.
        module.parent.mkdir(exist_ok=True)
        Path(shutil.copy(built, module.with_suffix(".partial"))).replace(module)


def _patch(file: Path) -> None:
    file.write_text(_SEND_REPLY.sub(rf"\1{_WATCH_SOCKET}\2", file.read_text(), count=1))


def _needs_of(headers: str, version: str) -> tuple[str, str, str]:
    """The packages that `headers` depends on: the common headers, Kbuild and the compiler."""
    try:
        record = _host.call("apt-cache", "show", f"{headers}={version}")
    except LabError as error:
        raise _unavailable(version, error) from None

    def dependency(pattern: str) -> str:
        found = re.search(rf"^Depends:.*?({pattern})", record, re.MULTILINE)
        if found is None:
            raise _unavailable(version, f"apt lists no usable {headers}")
        return found[1]

    return (
        dependency(r"linux-headers-\S+-common[\w-]*"),
        dependency(r"linux-kbuild-[^\s,]+"),
        dependency(r"gcc-\d+"),
    )


def _compile(directory: Path, headers: Path, common: Path) -> Path:
    # The headers' own Makefile would look for the common one in /usr/src. BTF would need pahole.
    # The caller's CFLAGS, MAKEFLAGS and ARCH are not meant for a kernel.
    _host.call(
        "make",
        *("--directory", headers, "--file", common / "Makefile", f"--jobs={os.cpu_count() or 1}"),
        *(f"M={directory}", "CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"),
        env={"PATH": _host.search_path()},
    )
    _host.call("strip", "--strip-debug", directory / "siw.ko")
    return directory / "siw.ko"


def _unavailable(version: str, cause: object) -> LabError:
    return LabError(
        f"cannot get the source and headers of Linux {version} to build siw: {cause}\n"
        "Run: sudo apt-get update. If Debian has replaced that version, upgrade the installed "
        f"kernel, or delete {_host.cache_directory()} to have a newer one fetched"
    )
