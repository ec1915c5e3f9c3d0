"""Checks of the host: what must hold before any device can be opened."""

import ctypes
import os
import resource
from collections.abc import Generator
from pathlib import Path

from aiordma._drivers import may_exceed_locked_memory_limit

from .._kinds import DESCRIPTIONS, SYSFS, kind_of
from .finding import Finding, Verdict

_LIBRARIES = {
    "libibverbs.so.1": "`apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`.",
    "librdmacm.so.1": "`apt install librdmacm1` or `dnf install librdmacm`.",
}
_DEVICE_FILES = Path("/dev/infiniband")
_TOO_LITTLE_MEMORY = 1 << 20  # a few connections, with nothing left for their data
_AMPLE_MEMORY = 1 << 30


def check_libraries() -> Generator[Finding, None, bool]:
    """Returns whether all of them load."""
    all_load = True
    for name, cure in _LIBRARIES.items():
        try:
            ctypes.CDLL(name)
        except OSError as error:
            all_load = False
            yield Finding(Verdict.FAIL, "libraries", f"cannot load {name} ({error}).", cure)
        else:
            yield Finding(Verdict.OK, "libraries", name)
    return all_load


def check_kernel(wanted: str | None) -> Generator[Finding, None, list[str]]:
    """Returns the devices to examine."""
    names = sorted(path.name for path in SYSFS.glob("*"))
    if not names:
        yield Finding(
            Verdict.FAIL,
            "devices",
            "the kernel has no RDMA device.",
            "With a NIC, load its driver (such as `modprobe mlx5_ib`); give a container the "
            "host's network. Without one, add Soft-RoCE (`modprobe rdma_rxe; rdma link add rxe0 "
            "type rxe netdev INTERFACE`), run under `aiordma lab`, or set AIORDMA_DEVICE=soft to "
            "use TCP.",
        )
        return []
    if wanted is not None and wanted not in names:
        yield Finding(
            Verdict.FAIL,
            "devices",
            f"there is no device {wanted!r}.",
            f"Give --device or AIORDMA_DEVICE one of: {', '.join(names)}.",
        )
        return []
    names = [wanted] if wanted else names
    for name in names:
        yield Finding(Verdict.OK, "devices", f"{name} ({DESCRIPTIONS[kind_of(name)]})")
    return names


def check_device_files(nics: list[str]) -> Generator[Finding, None, list[str]]:
    """Returns the devices that this process can open."""
    if not nics:
        return []
    files = {
        path.read_text().strip(): path.parent.name
        for path in Path("/sys/class/infiniband_verbs").glob("*/ibdev")
    }
    findings = {nic: _check_file(files.get(nic), nic, "ib_uverbs") for nic in nics}
    usable = [nic for nic, finding in findings.items() if finding.verdict is Verdict.OK]
    for finding in findings.values():
        # A container is often given one NIC of many.
        spared = usable and finding.verdict is Verdict.FAIL
        yield finding._replace(verdict=Verdict.WARN) if spared else finding
    has_cm = Path("/sys/class/misc/rdma_cm").exists() or (_DEVICE_FILES / "rdma_cm").exists()
    yield _check_file("rdma_cm" if has_cm else None, "rdma_cm", "rdma_ucm")
    return usable


def _check_file(name: str | None, serves: str, module: str) -> Finding:
    def failure(detail: str, cure: str) -> Finding:
        return Finding(Verdict.FAIL, "device files", detail, cure)

    if name is None:
        return failure(f"the kernel offers no file for {serves}.", f"`modprobe {module}`.")
    path = _DEVICE_FILES / name
    try:
        os.close(os.open(path, os.O_RDWR))  # access() would miss a container's device cgroup
    except FileNotFoundError:
        return failure(
            f"{path}, for {serves}, is missing.",
            "Give a container the host's files: `--device /dev/infiniband` under Docker, an RDMA "
            "device plugin under Kubernetes. On a host, check udev.",
        )
    except OSError as error:
        return failure(
            f"cannot open {path}, for {serves} ({error.strerror}).",
            f"`chmod a+rw {path}`, as rdma-core's udev rules do. Give a container the files "
            "with `--device`; a volume is not enough.",
        )
    return Finding(Verdict.OK, "device files", str(path))


def check_locked_memory() -> Finding:
    from humanfriendly import format_size  # slow to import

    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding(Verdict.OK, "locked memory", "unlimited")
    size = format_size(limit, binary=True)
    if may_exceed_locked_memory_limit():
        return Finding(Verdict.OK, "locked memory", f"{size}, which CAP_IPC_LOCK lifts")
    if limit >= _AMPLE_MEMORY:
        return Finding(Verdict.OK, "locked memory", size)
    return Finding(
        Verdict.FAIL if limit < _TOO_LITTLE_MEMORY else Verdict.WARN,
        "locked memory",
        f"the limit is {size}, for all regions and connections together.",
        "`ulimit -l unlimited` (allow it with `* - memlock unlimited` in "
        "/etc/security/limits.conf), LimitMEMLOCK=infinity under systemd, or "
        "`--ulimit memlock=-1` under Docker.",
    )
