"""A run from start to end: boot the guests, run the command, stop the guests."""

import dataclasses
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import _host, _init, _initramfs, _kernel, _relay, _siw
from ._errors import LabError, TimeLimitError
from ._guest import Guest
from ._kernel import Kernel
from ._options import Options

_KVM_PROBE_SECONDS = 15


class _Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._start = time.monotonic()

    def remaining(self) -> float | None:
        if self._seconds is None:
            return None
        if (left := self._start + self._seconds - time.monotonic()) <= 0:
            raise self.error()
        return left

    def error(self) -> TimeLimitError:
        return TimeLimitError(f"stopped at the time limit of {self._seconds:g} s (see --timeout)")


def run(command: Sequence[str], options: Options) -> int:
    """Run `command` in the lab on this process's standard streams, and return its exit status.

    Raises:
        LabError: something is missing, a guest died or time ran out.
    """
    try:
        _relay.reserve_standard_fds()
        _check_directories(options)
        _host.check()
        kernel = _kernel.choose(options.kernel)
        modules = _modules(kernel, options)
        kvm = _kvm_works(kernel, options)
        deadline = _Deadline(options.timeout)
        with _boot(command, options, kernel, modules, deadline, kvm=kvm) as (first, *others):
            status = _converse(first, deadline)
            # A command may power a peer off on purpose, so this is news only after a failure.
            for peer in others:
                if status and not peer.alive:
                    print(f"aiordma lab: {_died(peer, 'during the run')}", file=sys.stderr)
            return status
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        raise LabError(str(error)) from error


def _check_directories(options: Options) -> None:
    for directory in (Path.cwd(), *options.writable):
        if any(directory.is_relative_to(own) for own in ("/dev", "/proc", "/sys")):
            raise LabError(f"a guest cannot see {directory}: it has its own /dev, /proc and /sys")
    if Path("/") in options.writable:
        raise LabError("/ cannot be --writable: name the directories that the command writes to")


def _modules(kernel: Kernel, options: Options) -> list[Path]:
    nic = "dummy" if options.hosts == 1 else "virtio_net"
    if options.device == "siw":
        return _siw.module_files(kernel, nic)
    return kernel.module_files(nic, *_kernel.RXE_MODULES)


def _kvm_works(kernel: Kernel, options: Options) -> bool:
    """Some nested hypervisors offer a KVM whose guests crash, and only a boot shows it."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    verdict = _host.cache_directory() / f"kvm-{os.uname().release}-{kernel.release}"
    if not verdict.exists():
        plain = dataclasses.replace(
            options, device="rxe", hosts=1, cpus=2, memory_mib=512, writable=()
        )
        modules = _modules(kernel, plain)
        try:
            with _boot(["true"], plain, kernel, modules, _Deadline(_KVM_PROBE_SECONDS), kvm=True):
                answer = "works"
        except LabError:
            answer = "broken"
        draft = verdict.with_name(f"partial-{os.getpid()}")
        draft.write_text(answer)
        draft.replace(verdict)
    return verdict.read_text() == "works"


@contextmanager
def _boot(
    command: Sequence[str],
    options: Options,
    kernel: Kernel,
    modules: Sequence[Path],
    deadline: _Deadline,
    *,
    kvm: bool,
) -> Iterator[list[Guest]]:
    """Yield the guests once all are ready."""
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aiordma-lab-")))
        # Two hosts have two cables: one for RDMA, and one for lab-peer.
        count = 2 if options.hosts == 2 else 0
        cables = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(count)]
        guests = []
        for host in range(1, options.hosts + 1):
            scripts = _init.files(host, command, options, kernel)
            initramfs = _initramfs.build(work / f"host{host}", modules, scripts)
            links = [cable[host - 1] for cable in cables]
            guest = Guest(host, kernel.image, initramfs, links, options, kvm=kvm)
            guests.append(stack.enter_context(closing(guest)))
        for guest in guests:
            try:
                if not _read_line(guest, deadline):
                    raise _died(guest, "while booting")
            except TimeLimitError as error:
                raise TimeLimitError(
                    f"{error}, while host {guest.host} was booting. "
                    f"Its console ends:\n{guest.console_tail()}"
                ) from None
        # The scripts hold the caller's environment. Gone now, they cannot outlast a SIGKILL.
        shutil.rmtree(work)
        yield guests


def _converse(guest: Guest, deadline: _Deadline) -> int:
    control = guest.ports["control"]
    _relay.forward_input(guest.ports["stdin"])
    outputs = [
        _relay.Output(guest.ports["stdout"], 1, control),
        _relay.Output(guest.ports["stderr"], 2, control),
    ]
    control.sendall(b"go\n")
    report = [int(word) for word in _read_line(guest, deadline).split()]
    # A guest that died gave no sizes: take all that it wrote.
    sizes: Sequence[float] = report[1:] if report else (math.inf, math.inf)
    for output, size in zip(outputs, sizes, strict=True):
        if not any(each.error for each in outputs) and not output.wait(size, deadline.remaining()):
            raise deadline.error()
    for output in outputs:
        if output.error:
            raise output.error
    if not report:
        raise _died(guest, "before the command ended")
    return report[0]


def _read_line(guest: Guest, deadline: _Deadline) -> bytes:
    """The guest's next line on its control port, or nothing if it has died."""
    control = guest.ports["control"]
    line = b""
    while not line.endswith(b"\n"):
        control.settimeout(deadline.remaining())
        try:
            data = control.recv(256)
        except TimeoutError:
            raise deadline.error() from None
        except ConnectionResetError:
            data = b""
        if not data:
            return b""
        line += data
    return line


def _died(guest: Guest, when: str) -> LabError:
    return LabError(f"host {guest.host} died {when}. Its console ends:\n{guest.console_tail()}")
