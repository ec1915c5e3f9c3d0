"""One QEMU process."""

import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import _host
from ._init import PORTS
from ._options import Options

# A guest holds nothing to protect from its own root, so checks and hardening only cost time.
# With norandmaps, QEMU can reuse one process's translated code for the next.
# A booting kernel patches its own code, and a second emulated CPU can trip over a half-made patch
# ("Oops: int3"). So the other CPUs start only once the modules are loaded.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 mitigations=off nokaslr init_on_alloc=0 audit=0 apparmor=0 "
    "cryptomgr.notests no_timer_check tsc=reliable nowatchdog norandmaps maxcpus=1"
)

# Nehalem is the least that x86-64-v2 wheels run on. Do not add AVX2: with QEMU 7.2's, NumPy's
# argsort is silently wrong. With rdrand, the kernel has entropy at once.
_EMULATED = ("-accel", "tcg,thread=multi", "-cpu", "Nehalem,+rdrand")
_KVM = ("-accel", "kvm", "-cpu", "host")


class Guest:
    """A running guest. `links` are datagram sockets, each the cable of one NIC."""

    def __init__(
        self,
        host: int,
        image: Path,
        initramfs: Path,
        links: Sequence[socket.socket],
        options: Options,
        *,
        kvm: bool,
    ) -> None:
        self.host = host
        self._console = initramfs.with_suffix(".console").open("a+b")
        pairs = {name: socket.socketpair() for name in PORTS}
        self.ports = {name: ours for name, (ours, _) in pairs.items()}

        # The parent-death signal leaves no orphan even if we are killed outright.
        argv = [_host.find("setpriv"), "--pdeathsig", "KILL", _host.find(_host.QEMU)]
        argv += _KVM if kvm else _EMULATED
        argv += ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]
        argv += ["-smp", str(options.cpus), "-m", str(options.memory_mib), "-serial", "stdio"]
        argv += ["-kernel", str(image), "-initrd", str(initramfs), "-append", _KERNEL_ARGUMENTS]
        argv += ["-virtfs", _share(Path("/"), "root") + ",readonly=on"]
        for index, directory in enumerate(options.writable):
            argv += ["-virtfs", _share(directory, f"writable{index}")]
        argv += ["-device", f"virtio-serial-pci,max_ports={len(PORTS) + 1}"]
        for name, (_, theirs) in pairs.items():
            argv += ["-chardev", f"socket,id={name},fd={theirs.fileno()}"]
            argv += ["-device", f"virtserialport,chardev={name},name={name}"]
        for index, link in enumerate(links):
            mac = f"52:54:00:47:{index:02x}:{host:02x}"
            argv += ["-netdev", f"dgram,id=net{index},local.type=fd,local.str={link.fileno()}"]
            argv += ["-device", f"virtio-net-pci,netdev=net{index},mac={mac},romfile="]

        inherited = [*links, *(theirs for _, theirs in pairs.values())]
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=self._console,
            stderr=self._console,
            pass_fds=[each.fileno() for each in inherited],
            start_new_session=True,
        )
        for each in inherited:
            each.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def console_tail(self) -> str:
        self._console.seek(0)
        lines = self._console.read().decode(errors="replace").splitlines()
        # A stack trace's guessed frames can be so many that they push the cause out of view.
        kept = [line for line in lines if line and "]  ? " not in line]
        return "\n".join(f"  {line}" for line in kept[-60:]) or "  (nothing)"

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._console.close()
        for port in self.ports.values():
            port.close()


def _share(directory: Path, tag: str) -> str:
    path = str(directory).replace(",", ",,")
    return f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap"
