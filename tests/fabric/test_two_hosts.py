"""What a real fabric does, between the lab's two hosts."""

import json
import os
import subprocess
from contextlib import contextmanager

import anyio
import pytest
from helpers import PEER, PYTHON, child, footprint, read_line, until, use_every_operation

import aiordma
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.two_hosts, pytest.mark.one_loop]
HERE, THERE = (os.environ.get(f"AIORDMA_LAB{part}_ADDRESS") for part in ("", "_PEER"))
QUICK = {"ack_timeout": 0.1}
# Soft-RoCE counts each reordering within a message as a retry, and takes 7 as for ever.
PATIENT = QUICK | {"retries": 7}


def here(command):
    subprocess.run(["sh", "-ec", command], check=True)


def there(command):
    subprocess.run(["lab-peer", "sh", "-ec", command], check=True, stdin=subprocess.DEVNULL)


@contextmanager
def changed(host, change, undo):
    host(change)
    try:
        yield
    finally:
        host(undo)


@pytest.fixture(scope="module")
def port():
    command = ["lab-peer", *PYTHON, PEER, "uvloop", "::", json.dumps(PATIENT)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.terminate()


@pytest.fixture(autouse=True)
async def nothing_leaks(rdma_device):
    async with connected_pair():
        pass
    await anyio.run_process(["true"])  # the loop opens some fds for its first child
    before = footprint()
    yield
    assert footprint() == before


async def check_a_new_connection(port, host=THERE):
    async with aiordma.connect(host, port, connect_timeout=60, **QUICK) as qp:
        await use_every_operation(qp)
        return qp.mtu


async def test_ipv4_ipv6_and_a_name(port):
    for host in (THERE, os.environ["AIORDMA_LAB_PEER_ADDRESS6"], "lab2"):
        await check_a_new_connection(port, host)


async def test_a_neighbour_whose_arp_reply_is_slow(port):
    netem = "tc qdisc add dev lab0 root netem delay 600ms"
    with changed(there, netem, "tc qdisc del dev lab0 root"):
        here("ip neigh flush dev lab0")
        async with aiordma.connect(THERE, port, connect_timeout=60) as qp:
            assert aiordma.RemoteRegion.from_bytes(await qp.recv())


async def test_loss_delay_and_reordering(port):
    netem = "tc qdisc add dev lab0 root netem loss 2% delay 2ms 1ms reorder 5%"
    undo = "tc qdisc del dev lab0 root"
    async with aiordma.connect(THERE, port, **PATIENT) as qp:
        with changed(here, netem, undo), changed(there, netem, undo):
            await use_every_operation(qp)
            async with anyio.create_task_group() as tasks:

                async def send_all():
                    for number in range(100):
                        await qp.send(number.to_bytes(2) * 1000)

                tasks.start_soon(send_all)
                for number in range(100):
                    assert await qp.recv() == number.to_bytes(2) * 1000
            assert b"dropped 0," not in subprocess.check_output(
                ["tc", "-s", "qdisc", "show", "dev", "lab0"]
            )


@pytest.mark.parametrize("larger", [here, there])
async def test_the_smaller_mtu_is_used(port, larger):
    with changed(larger, "ip link set lab0 mtu 4500", "ip link set lab0 mtu 1500"):
        ours = aiordma.list_devices()[0].ports[0].mtu
        assert ours == (4096 if larger is here else 1024)
        assert await check_a_new_connection(port) == 1024


async def test_the_smaller_mtu_is_used_by_hand_while_the_gid_table_changes(rdma_device):
    script = """if True:
        import asyncio, sys, aiordma
        async def main():
            async with aiordma.open_device() as device, device.create_qp() as qp:
                await qp.connect(aiordma.QPAddress.from_bytes(bytes.fromhex(sys.argv[1])))
                print(qp.address.to_bytes().hex(), flush=True)
                await qp.send(await qp.recv())
        asyncio.run(main())
    """

    def index_of_ours():
        return [g.index for g in aiordma.list_devices()[0].gids[1] if str(g.ip) == HERE]

    with changed(here, "ip link set lab0 mtu 4500", "ip link set lab0 mtu 1500"):
        async with (
            rdma_device.create_qp() as qp,
            child("lab-peer", *PYTHON, "-c", script, qp.address.to_bytes().hex()) as peer,
        ):
            theirs = aiordma.QPAddress.from_bytes(bytes.fromhex(await read_line(peer)))
            before = index_of_ours()
            here(f"ip addr del {HERE}/24 dev lab0")
            await until(lambda: not index_of_ours())
            with changed(
                here, "ip addr add 10.49.0.1/24 dev lab0", "ip addr del 10.49.0.1/24 dev lab0"
            ):
                here(f"ip addr add {HERE}/24 dev lab0")
                await until(index_of_ours)
                assert index_of_ours() != before
                await qp.connect(theirs)
                await qp.send(data := os.urandom(4096))
                assert (await qp.recv(), qp.mtu) == (data, 1024)


async def test_the_link_goes_down_and_comes_back(port):
    """As a pulled cable. verbs/test_removal.py takes an interface down."""
    cut, mend = "tc qdisc add dev lab0 root netem loss 100%", "tc qdisc del dev lab0 root"
    async with (
        aiordma.connect(THERE, port, **QUICK) as busy,
        aiordma.connect(THERE, port, **QUICK) as idle,
    ):
        await use_every_operation(busy)
        with changed(here, cut, mend), changed(there, cut, mend):
            with pytest.raises(aiordma.ConnectionLostError, match="link"):
                await busy.send(b"into the void")
            with pytest.raises(aiordma.ConnectError):
                await aiordma.connect(THERE, port, connect_timeout=0.5)
        await check_a_new_connection(port)
        await use_every_operation(idle)


async def test_a_listener_on_localhost_turns_other_hosts_away():
    script = """if True:
        import asyncio, sys, aiordma
        asyncio.run(aiordma.connect(sys.argv[1], int(sys.argv[2])))
    """
    async with aiordma.listen("localhost", 0) as listener:
        command = ["lab-peer", *PYTHON, "-c", script, HERE, str(listener.port)]
        result = await anyio.run_process(command, check=False, stdin=subprocess.DEVNULL)
    assert b"for its own host only" in result.stderr
