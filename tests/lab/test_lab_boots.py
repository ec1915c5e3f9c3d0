"""The lab from the outside. A boot takes seconds, so each one checks a good deal."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import aiordma

pytestmark = pytest.mark.boots_lab

LAB = [sys.executable, "-P", "-m", "aiordma", "lab"]

# `ping_across ADDRESS [PREFIX]`: rping from here to a server that PREFIX starts.
PING_ACROSS = """
set -eu
ping_across() {
    ${2-} rping -s -V -C 3 -S 20000 -a $1 >/dev/null 2>&1 &
    until ${2-} rdma resource show cm_id | grep -q LISTEN; do kill -0 $!; done
    rping -c -V -C 3 -S 20000 -a $1 >/dev/null 2>&1
    wait $!
}
"""

# NumPy and OpenBLAS choose their instructions by what they take the CPU to be.
ARITHMETIC = """
import numpy as np
numbers, square = np.random.default_rng(0).permutation(1000), np.ones((100, 100))
print("sorted:", numbers[numbers.argsort()].tolist() == list(range(1000)), (square @ square).sum())
"""

ONE_HOST = """
printf '[%s]' "$@" "$ODD" "$PWD" "$(cat)" "$(ulimit -l)" "$AIORDMA_LAB" $AIORDMA_LAB_DEVICE
echo
echo "routes: $(ip route show default; ip -6 route show default)"
echo links: $(ls /sys/class/net)
"$PYTHON" -c "$ARITHMETIC"
echo complaint >/dev/stderr
echo guest >discarded
echo guest >kept,too/file
ping_across $AIORDMA_LAB_ADDRESS
ping_across $AIORDMA_LAB_ADDRESS6
sleep 1000 &
seq 200000
exit 42
"""

TWO_HOSTS = """
ip link set $AIORDMA_LAB_INTERFACE mtu 9000
lab-peer ip link set $AIORDMA_LAB_INTERFACE mtu 9000
tc qdisc add dev $AIORDMA_LAB_INTERFACE root netem delay 1ms
ping_across $AIORDMA_LAB_PEER_ADDRESS lab-peer
ping_across $AIORDMA_LAB_PEER_ADDRESS6 lab-peer

ip link set $AIORDMA_LAB_INTERFACE down
cd /usr
ODD='a  b' lab-peer sh -c '
    echo "$AIORDMA_LAB_ADDRESS $AIORDMA_LAB_PEER_ADDRESS $PWD $ODD"; echo complaint >&2; exit 7
' || echo "status $?"
seq 200000 | lab-peer cat | tail -n 1

# The line comes back while stdin is open, and the signal reaches the command.
coproc lab-peer cat
caller=$COPROC_PID
echo live >&${COPROC[1]}
head -n 1 <&${COPROC[0]}
kill $caller
wait $caller || echo "status $?"

lab-peer sh -c 'echo o >/proc/sysrq-trigger; sleep 1000' || echo "status $?"
read -r output_arrived
echo c >/proc/sysrq-trigger
"""

SOFT_IWARP = """
for host in "" $1; do
    $host sh -c 'echo $AIORDMA_LAB_DEVICE $(ls /sys/class/infiniband) $(rdma link | cut -d" " -f4)'
done
ping_across ${AIORDMA_LAB_PEER_ADDRESS-$AIORDMA_LAB_ADDRESS} $1
ping_across ${AIORDMA_LAB_PEER_ADDRESS6-$AIORDMA_LAB_ADDRESS6} $1
"""


@pytest.fixture(autouse=True)
def importable_from_anywhere(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(aiordma.__file__).parents[1]))


def test_a_command_runs_on_soft_roce_as_if_it_ran_here(tmp_path):
    directory = tmp_path / "it's here"
    (directory / "kept,too").mkdir(parents=True)
    arguments = ["", "two  words", "'\"$HOME`\\*", "new\nline", "--timeout", "\udcff"]
    log = tmp_path / "log"
    log.write_text("earlier\n")
    command = ["bash", "-c", PING_ACROSS + ONE_HOST, "bash", *arguments]
    numpy = {"PYTHON": sys.executable, "ARITHMETIC": ARITHMETIC, "OPENBLAS_CORETYPE": "Haswell"}
    with log.open("a") as stdout:
        result = subprocess.run(
            [*LAB, "--timeout", "120", "--writable", "kept,too", "--", *command],
            cwd=directory,
            env={**os.environ, **numpy, "ODD": "a='b'\n"},
            input=b"typed",
            stdout=stdout,
            stderr=subprocess.PIPE,
        )

    assert result.returncode == 42, result.stderr
    # On a first run, a note about fetching the kernel comes before it.
    assert result.stderr.splitlines()[-1] == b"complaint"
    seen = [*arguments, "a='b'\n", directory, "typed", "unlimited", "1", "rxe0"]
    machine = "routes: \nlinks: lab0 lo\nsorted: True 1000000.0\n"
    start = "earlier\n" + "".join(f"[{each}]" for each in seen) + "\n" + machine
    output = os.fsdecode(log.read_bytes())
    assert output[: len(start)] == start
    assert output[len(start) :].splitlines() == [str(n + 1) for n in range(200000)]
    assert (directory / "kept,too/file").read_text() == "guest\n"
    assert not (directory / "discarded").exists()


def test_output_is_live_and_the_time_limit_leaves_nothing_behind(tmp_path):
    with subprocess.Popen(
        [*LAB, "--timeout", "30", "--", "sh", "-c", "cat; echo started; sleep 1000"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        preexec_fn=lambda: os.close(0),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as lab:
        assert lab.stdout.readline() == b"started\n"
        (qemu,) = Path(f"/proc/{lab.pid}/task/{lab.pid}/children").read_text().split()
        _, stderr = lab.communicate()

    assert lab.returncode == 124
    assert b"time limit of 30 s" in stderr
    assert not Path("/proc", qemu).exists()
    assert not list(tmp_path.iterdir())


def test_two_hosts_talk_and_either_can_die():
    with subprocess.Popen(
        [*LAB, "--hosts", "2", "--timeout", "180", "--", "bash", "-c", PING_ACROSS + TWO_HOSTS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as lab:
        lines = [lab.stdout.readline().strip() for _ in range(6)]
        _, stderr = lab.communicate("crash now\n")

    assert lines == [
        "10.47.0.2 10.47.0.1 /usr a  b",
        "status 7",
        "200000",
        "live",
        "status 143",
        "status 255",
    ], stderr
    assert "complaint\n" in stderr
    assert lab.returncode == 125
    assert "host 1 died before the command ended" in stderr
    assert "Kernel panic" in stderr


@pytest.mark.parametrize(("hosts", "peer"), [(1, ""), (2, "lab-peer")])
def test_rping_runs_on_soft_iwarp(hosts, peer):
    options = ["--device", "siw", "--hosts", str(hosts), "--timeout", "180"]
    result = subprocess.run(
        [*LAB, *options, "--", "bash", "-c", PING_ACROSS + SOFT_IWARP, "bash", peer],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["siw0 siw0 ACTIVE"] * hosts
