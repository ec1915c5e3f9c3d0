"""asyncio's DatagramProtocol on a datagram QP."""

import asyncio

import pytest

import aiordma
from aiordma.streams import create_datagram_endpoint

pytestmark = [pytest.mark.anyio, pytest.mark.asyncio_only, pytest.mark.needs("datagrams")]


class Recorder(asyncio.DatagramProtocol):
    def __init__(self):
        self.events = asyncio.Queue()
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport, self.address = transport, transport.get_extra_info("sockname")

    def datagram_received(self, data, addr):
        self.events.put_nowait((data, addr))
        if data == b"raise":
            raise KeyError

    def error_received(self, error):
        self.events.put_nowait(error)

    def pause_writing(self):
        self.events.put_nowait("paused")

    def resume_writing(self):
        self.events.put_nowait("resumed")

    def connection_lost(self, error):
        self.lost.set_result(error)


@pytest.fixture
async def endpoint(rdma_device):
    made = []

    async def endpoint(**options):
        transport, protocol = await create_datagram_endpoint(Recorder, recv_depth=32, **options)
        assert protocol.transport is transport
        made.append(protocol)
        return protocol

    yield endpoint
    for protocol in made:
        protocol.transport.close()
        await protocol.lost


async def test_a_conversation(endpoint):
    server, stranger = await endpoint(), await endpoint()
    client = await endpoint(remote_addr=server.address)
    assert isinstance(client.transport, asyncio.DatagramTransport)
    assert client.transport.get_extra_info("peername") == server.address
    client.transport.sendto(b"question")
    assert await server.events.get() == (b"question", client.address)
    stranger.transport.sendto(b"not heard", client.address)
    server.transport.sendto(b"", client.address)
    assert await client.events.get() == (b"", server.address)
    with pytest.raises(ValueError, match="remote_addr"):
        client.transport.sendto(b"x", stranger.address)
    with pytest.raises(ValueError, match="max_size"):
        client.transport.sendto(bytes(4097))
    with pytest.raises(TypeError, match="DatagramAddress, not NoneType"):
        server.transport.sendto(b"x")


async def test_flow_control_and_closing_send_all_in_order(endpoint):
    server = await endpoint()
    client = await endpoint(remote_addr=server.address, send_depth=2, cancel_grace=60)
    server.transport.pause_reading()
    client.transport.set_write_buffer_limits(high=100)
    data = bytearray(50)
    for data[0] in range(20):
        client.transport.sendto(data)
    assert client.events.get_nowait() == "paused"
    client.transport.close()
    assert await client.lost is None
    assert client.events.get_nowait() == "resumed"
    assert client.transport.get_extra_info("qp").device.closed
    assert server.events.empty()
    server.transport.resume_reading()
    assert [(await server.events.get())[0][0] for _ in range(20)] == list(range(20))


@pytest.mark.soft
async def test_errors_and_aborting(endpoint, rdma_device, rdma_faults):
    one, two, reports = await endpoint(device=rdma_device), await endpoint(send_depth=1), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reports.append(context))
    rdma_faults.drop(two.transport)
    for data in b"dropped", b"raise", b"goes on":
        two.transport.sendto(data, one.address)
    assert [(await one.events.get())[0] for _ in range(2)] == [b"raise", b"goes on"]
    assert [type(report["exception"]) for report in reports] == [KeyError]

    one.transport.sendto(b"x", aiordma.DatagramAddress(qp_num=2, gid="2001:db8::1"))
    assert isinstance(await one.events.get(), aiordma.ConnectError)

    for _ in range(3):
        two.transport.sendto(b"x", one.address)
    assert two.transport.get_write_buffer_size()
    two.transport.abort()
    assert await two.lost is None
    rdma_faults.remove_device()
    assert isinstance(await one.lost, aiordma.ConnectionLostError)
    assert not rdma_device.closed
