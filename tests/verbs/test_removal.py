"""A real device is removed, or goes down. It is a second one, so the other tests can go on."""

import subprocess
from contextlib import asynccontextmanager

import anyio
import pytest
from helpers import ALL_ACCESS, until
from inside import nic_of

import aiordma
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.lab_root, pytest.mark.last]
ADDRESS = "10.48.0.1"


@pytest.fixture
def spare_nic():
    script = f"""
        ip link add spare type dummy && ip addr add {ADDRESS}/24 dev spare && ip link set spare up
        rdma link add rxe9 type rxe netdev spare
    """
    subprocess.run(["sh", "-ec", script], check=True)
    yield "rxe9"
    subprocess.run(["sh", "-c", "rdma link delete rxe9 2>/dev/null; ip link del spare"], check=True)


async def remove_under_traffic(nic, a, b, *others):
    errors = []

    async def keep_calling(call, *args):
        try:
            while True:
                await call(*args)
        except aiordma.RdmaError as error:
            errors.append(error)

    async with b.device.alloc(4096, access=ALL_ACCESS) as region:
        calls = [
            (a.send, b"x"),
            (b.recv,),
            (a.recv,),
            (a.write, bytes(4096), region.remote),
            *others,
        ]
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(keep_calling, *call)
            # It returns only when we have let go, and we close nothing until then.
            await anyio.run_process(["rdma", "link", "delete", nic])
    assert len(errors) == len(calls)
    assert all(isinstance(error, aiordma.ConnectionLostError) for error in errors), errors
    assert any("removed" in str(error) for error in errors)


async def test_with_connections_of_rdma_cm(spare_nic, rdma_device):
    async with (
        connected_pair() as (c, d),
        aiordma.listen(ADDRESS, 0, device=spare_nic) as listener,
        aiordma.connect(ADDRESS, listener.port, device=spare_nic) as a,
        listener.accept() as b,
    ):
        await remove_under_traffic(spare_nic, a, b, (listener.accept,))
        await c.send(b"another NIC")
        assert await d.recv() == b"another NIC"


@asynccontextmanager
async def by_hand(device, **options):
    async with device.create_qp(**options) as a, device.create_qp(**options) as b:
        await a.connect(b.address)
        await b.connect(a.address)
        yield a, b


async def test_with_qps_connected_by_hand(spare_nic):
    async with aiordma.open_device(spare_nic) as device, by_hand(device) as (a, b):
        await remove_under_traffic(spare_nic, a, b)


async def test_an_interface_goes_down_and_comes_back(spare_nic):
    async with aiordma.open_device(spare_nic) as device:
        async with by_hand(device, ack_timeout=0.01) as (a, _):
            await anyio.run_process(["ip", "link", "set", "spare", "down"])
            with pytest.raises(aiordma.RdmaError, match="link"):
                await a.send(b"into the void")
        with pytest.raises(aiordma.RdmaError, match="no port of rxe9 is active"):
            await aiordma.open_device(spare_nic)
        await anyio.run_process(["ip", "link", "set", "spare", "up"])
        await until(lambda: ADDRESS in [str(gid.ip) for gid in nic_of(device).query_gids(1)])
        async with by_hand(device) as (a, b):
            await a.send(b"back")
            assert await b.recv() == b"back"
