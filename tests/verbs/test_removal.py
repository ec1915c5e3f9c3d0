"""A real device is removed under traffic. It is a second rxe device, so the others can go on."""

import subprocess

import anyio
import pytest
from helpers import ALL_ACCESS

import aiordma
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.lab_root]
ADDRESS = "10.48.0.1"


@pytest.fixture
def spare_nic():
    script = f"""
        ip link add spare type dummy && ip addr add {ADDRESS}/24 dev spare && ip link set spare up
        rdma link add rxe9 type rxe netdev spare
    """
    subprocess.run(["sh", "-ec", script], check=True)
    yield "rxe9"
    subprocess.run(["ip", "link", "delete", "spare"], check=True)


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


async def test_with_qps_connected_by_hand(spare_nic):
    async with (
        aiordma.open_device(spare_nic) as device,
        device.create_qp() as a,
        device.create_qp() as b,
    ):
        await a.connect(b.address)
        await b.connect(a.address)
        await remove_under_traffic(spare_nic, a, b)


async def test_a_port_that_is_down_is_an_error(spare_nic):
    await anyio.run_process(["ip", "link", "set", "spare", "down"])
    with pytest.raises(aiordma.RdmaError, match="no port of rxe9 is active"):
        await aiordma.open_device(spare_nic)
