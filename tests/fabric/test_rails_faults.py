"""Two rails between the lab's two hosts, each of which fails in turn under traffic.

The rails have interfaces and devices of their own, and both ends are child processes. So removing a
device leaves nothing behind in this process's librdmacm, or for the other tests.
"""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from helpers import PYTHON

pytestmark = pytest.mark.two_hosts
ENDS = Path(__file__).with_name("rails_ends.py")
FAULTS = ["remove-ours", "remove-theirs", "link-down", "drop-all"]

STATE = "ls /sys/class/infiniband /sys/class/net; ip -4 route"
# Tunnels, as the kernel would give the addresses of a VLAN or a macvlan to lab0's device too.
ADD = """
    for n in 0 1; do
        ip link add wire$n type vxlan id 5$n remote $AIORDMA_LAB_PEER_ADDRESS dstport 4789
        ip address add 10.5$n.0.${AIORDMA_LAB_ADDRESS##*.}/24 dev wire$n
        ip link set wire$n up
        rdma link add rail$n type ${AIORDMA_LAB_DEVICE%0} netdev wire$n
    done
"""
REMOVE = """
    for n in 0 1; do
        rdma link delete rail$n 2>/dev/null || true
        ip link delete wire$n
    done
"""


@contextmanager
def two_more_devices(*host):
    def run(script):
        return subprocess.check_output([*host, "sh", "-ec", script], stdin=subprocess.DEVNULL)

    before = run(STATE + ADD)
    try:
        yield
    finally:
        assert run(REMOVE + STATE) == before


def test_transfers_and_messages_survive_each_fault_and_the_rail_rejoins():
    with ExitStack() as stack:
        stack.enter_context(two_more_devices())
        stack.enter_context(two_more_devices("lab-peer"))
        command = ["lab-peer", *PYTHON, ENDS, "server"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        stack.enter_context(server)
        stack.callback(server.terminate)
        port = str(int(server.stdout.readline()))
        output = subprocess.check_output([*PYTHON, ENDS, "client", port, *FAULTS], text=True)
        assert server.wait() == 0
    print(output)
    reports = {report["fault"]: report for report in map(json.loads, output.splitlines())}
    assert list(reports) == FAULTS
    assert reports["drop-all"]["slices_lost"]
