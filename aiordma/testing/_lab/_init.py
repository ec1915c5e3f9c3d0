"""The shell script that is a guest's process 1.

It talks to the host in lines on the port named ``control``. Every guest says ``ready``. The
first then waits for ``go``, runs the command, and says ``STATUS STDOUT_BYTES STDERR_BYTES``.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _host, _network
from ._kernel import Kernel
from ._options import Options

# The script waits for the last port's name, by when the others are connected.
PORTS = ("stdin", "stdout", "stderr", "control")

# Moved from the initramfs into the guest's own /dev, where it hides none of the host's files.
_HOME = "/dev/.lab"

_BOOT = """\
#!/busybox sh
set -e
/busybox mkdir -p /dev /proc /sys /lower /scratch /guest /bin
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod $module; done

# The host's files are cached for good: a round trip to QEMU is what makes 9p slow.
nine_p=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $nine_p,ro,cache=loose,noxattr root /lower
mount -t tmpfs -o mode=755 scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work overlay /guest

# With these in their usual places, other modules load on demand and the host's name resolves.
mkdir -p /guest/lib/modules/{release}
mount -o bind /lower{modules} /guest/lib/modules/{release}
rm -f /guest/etc/hosts
printf %s {hosts_file} >/guest/etc/hosts
{writable_mounts}

mkdir /dev/pts /dev/shm {home} {home}/bin
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
cp -a /busybox /lab/* {home}
for directory in dev sys proc; do mount -o move /$directory /guest/$directory; done
exec /busybox switch_root /guest {home}/busybox sh {home}/main
"""

_MAIN = """\
set -e
export PATH={home}/applets
{home}/busybox mkdir $PATH
{home}/busybox --install -s $PATH
ulimit -l unlimited
ulimit -n 1048576
hostname {hostname}

ip link set lo up
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
echo 0 >/proc/sys/net/ipv6/conf/all/accept_dad
echo 1 >/proc/sys/net/ipv6/conf/all/keep_addr_on_down
ip link set {nic} name {interface}
echo 0 >/proc/sys/net/ipv6/conf/{interface}/accept_dad
ip address add {address}/24 dev {interface}
ip address add {address6}/64 dev {interface}
ip link set {interface} up

# The kernel brings the port up, fills the GID table and names the ports in the background.
await() {{ until grep -qs "$@"; do usleep 1000; done; }}
# siw's port stays down if the carrier comes after the device is added.
await 1 /sys/class/net/{interface}/carrier
{rdma} link add {device} type {driver} netdev {interface}
await ACTIVE /sys/class/infiniband/{device}/ports/1/state
for gid in {gids}; do await $gid /sys/class/infiniband/{device}/ports/1/gids/[0-3]; done
await control /sys/class/virtio-ports/*/name
# The kernel patches its code at its first TCP connection, which two emulated CPUs may not survive.
for address in {address} {address6}; do nc $address 1 </dev/null 2>/dev/null || :; done
for cpu in /sys/devices/system/cpu/cpu[1-9]*/online; do [ ! -e $cpu ] || echo 1 >$cpu; done

cd {home}
for port in /sys/class/virtio-ports/*; do
    read name <$port/name
    ln -s /dev/${{port##*/}} $name.port
done
exec 3<>control.port
"""

_CONTROL_LINK = """\
ip link set eth1 name {interface}
echo 1 >/proc/sys/net/ipv6/conf/{interface}/disable_ipv6
ip address add {address}/24 dev {interface}
ip link set {interface} up
"""

# A port can be open only once, so the command gets pipes, on which /dev/stdout works.
# The byte counts tell the host when it has all of the output.
_RUN_COMMAND = """\
echo ready >&3
read go <&3
set +e
mkfifo stdin stdout stderr
relay() {{ tee $1.port <$1 | wc -c >$1.size; }}
relay stdout & relays=$!
relay stderr & relays="$relays $!"
cat stdin.port >stdin &
(exec <stdin >stdout 2>stderr 3>&- && cd {cwd} && exec setsid {command})
status=$?

# What the command left running may hold its output open. Only this script and the kernel's
# threads are in session 0.
until [ "$survivors" = none ]; do
    survivors=none
    for process in /proc/[0-9]*; do
        read -r stat <$process/stat || continue
        set -- ${{stat##*) }}
        [ $4 != 0 ] && kill -9 ${{process##*/}} && [ $1 != Z ] && survivors=some
    done
done 2>/dev/null
wait $relays
sync
echo $status $(cat stdout.size stderr.size) >&3
exec sleep 1000d
"""


def files(host: int, command: Sequence[str], options: Options, kernel: Kernel) -> dict[str, str]:
    """The scripts of one guest, by their paths in its initramfs."""
    addresses = (_network.address(host), _network.address6(host))
    main = _MAIN.format(
        home=_HOME,
        hostname=_network.hostname(host),
        nic="dummy0" if options.hosts == 1 else "eth0",
        interface=_network.INTERFACE,
        address=_network.address(host),
        address6=_network.address6(host),
        device=options.device_name,
        driver=options.device,
        # An iWARP port's only GID is its MAC address.
        gids=" ".join(map(_network.gid, addresses)) if options.device == "rxe" else "",
        rdma=shlex.quote(_host.find("rdma")),
    )
    scripts = {"init": _boot(options, kernel)}
    if options.hosts == 2:
        main += _CONTROL_LINK.format(
            interface=_network.CONTROL_INTERFACE, address=_network.control_address(host)
        )
    if host == 1:
        main += _RUN_COMMAND.format(
            cwd=shlex.quote(os.getcwd()), command=_with_environment(command, options)
        )
        if options.hosts == 2:
            scripts["lab/bin/lab-peer"] = f'#!/bin/sh\nexec {_peer("call")} "$@"\n'
    else:
        values = [f"{name}={value}" for name, value in _network.variables(2, options).items()]
        # The shell stays, as process 1, to reap orphans.
        main += f"{_peer('serve')} {shlex.join(values)} >&3\nexit\n"
    return {**scripts, "lab/main": main}


def _boot(options: Options, kernel: Kernel) -> str:
    names = ["127.0.0.1 localhost", "::1 localhost ip6-localhost"]
    names += [f"{_network.address(n + 1)} {_network.hostname(n + 1)}" for n in range(options.hosts)]
    return _BOOT.format(
        home=_HOME,
        release=shlex.quote(kernel.release),
        modules=shlex.quote(str(kernel.modules)),
        hosts_file=shlex.quote("\n".join(names) + "\n"),
        writable_mounts="\n".join(
            f"mount -t 9p -o $nine_p writable{index} /guest{shlex.quote(str(directory))}"
            for index, directory in enumerate(options.writable)
        ),
    )


def _with_environment(command: Sequence[str], options: Options) -> str:
    environment = {**os.environ, **_network.variables(1, options)}
    environment["PATH"] = _host.search_path()
    # Bytecode written in a guest stays there, and compiling again in each process is slow.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # It names the host's CPU, whose instructions an emulated one may lack.
    environment.pop("OPENBLAS_CORETYPE", None)
    if options.hosts == 2:
        environment["PATH"] += f":{_HOME}/bin"
    # The host's env, because busybox would run its own applet in place of a program.
    assignments = (f"{name}={value}" for name, value in environment.items())
    return shlex.join(["/usr/bin/env", "-i", "--", *assignments, *command])


def _peer(role: str) -> str:
    program = str(Path(__file__).with_name("_peer.py"))
    return shlex.join([sys.executable, "-I", "-S", program, role, _network.control_address(2)])
