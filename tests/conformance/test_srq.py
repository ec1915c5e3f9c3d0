"""Shared receive queues, on every device."""

import os
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from helpers import capabilities, footprint, imm_if_any, until
from inside import link_of

import aiordma
from aiordma import Access

pytestmark = pytest.mark.anyio
has_srqs = pytest.mark.needs("shared_receive_queues")


class Server:
    """A listener on an SRQ. `pair()` connects one more client to it."""

    def __init__(self, srq, listener, stack):
        self.srq, self.device, self.listener, self.stack = srq, srq.device, listener, stack

    async def pair(self):
        enter = self.stack.enter_async_context
        client = await enter(aiordma.connect("localhost", self.listener.port))
        return client, await enter(self.listener.accept())

    async def check_no_slot_is_lost(self):
        """Fill the SRQ while nothing polls it. On iWARP one receive too few ends the connection."""
        client, server = await self.pair()
        numbers = [b"%d" % number for number in range(self.srq.depth)]
        for _ in range(2):
            for sent in [client.post_send(number) for number in numbers]:
                await sent
            assert [await server.recv() for _ in numbers] == numbers


@asynccontextmanager
async def serving(depth=8, recv_size=256, **options):
    async with (
        aiordma.open_device() as device,
        device.create_srq(depth=depth, recv_size=recv_size) as srq,
        aiordma.listen("localhost", 0, srq=srq, **options) as listener,
        AsyncExitStack() as stack,
    ):
        yield Server(srq, listener, stack)


@pytest.mark.lacks("shared_receive_queues")
async def test_a_nic_without_them_says_so():
    async with aiordma.open_device() as device:
        with pytest.raises(aiordma.UnsupportedError, match="no shared receive queues"):
            await device.create_srq()


@has_srqs
@pytest.mark.one_loop
async def test_each_qp_gets_its_own_messages_in_order():
    async def talk(name, client, server):
        for number in range(20):
            message = b"%d:%d" % (name, number)
            await client.send(message, imm=imm_if_any(number))
            got = await server.recv_message()
            assert (got.data, got.imm) == (message, imm_if_any(number))
            await server.send(got.data)
            assert await client.recv() == message

    async with serving() as served, anyio.create_task_group() as tasks:
        pairs = [await served.pair() for _ in range(3)]
        for name, (client, server) in enumerate(pairs):
            assert (server.srq, client.srq) == (served.srq, None)
            assert server.stats().pinned_bytes < client.stats().pinned_bytes
            tasks.start_soon(talk, name, client, server)


@has_srqs
async def test_sizes_immediates_and_the_end():
    async with serving() as served:
        client, server = await served.pair()
        messages = [b"", os.urandom(256), b"last"]
        if capabilities().write_immediates:
            async with served.device.alloc(1000, access=Access.REMOTE_WRITE) as region:
                await client.write(bytes(1000), region.remote, imm=9)
                with pytest.raises(aiordma.RdmaError, match="recv_message"):
                    await server.recv()
                got = await server.recv_message()
                assert (got.is_write, got.nbytes, got.imm, got.data) == (True, 1000, 9, b"")
        for message in messages:
            await client.send(message)
        await client.aclose()
        assert [await server.recv() for _ in messages] == messages
        with pytest.raises(aiordma.PeerClosedError):
            await server.recv()


@has_srqs
async def test_a_qp_that_is_not_read_holds_no_slot_and_fails_past_its_share():
    async with serving(depth=4, recv_depth=6) as served:
        client, deaf = await served.pair()
        for number in range(6):
            await client.send(b"%d" % number)
            await until(lambda: deaf.stats().receives == number + 1)  # noqa: B023
        await served.check_no_slot_is_lost()
        client.post_send(b"one too many")
        await until(lambda: link_of(deaf).error)
        assert [await deaf.recv() for _ in range(6)] == [b"%d" % number for number in range(6)]
        with pytest.raises(aiordma.ConnectionLostError, match="recv_depth=6"):
            await deaf.recv()
        client.abort()
        await served.check_no_slot_is_lost()


@has_srqs
@pytest.mark.one_loop
@pytest.mark.parametrize("ending", ["abort", "abort with a region", "aclose", "too long", "cq"])
async def test_a_qp_that_ends_with_unpolled_receives_gives_them_back(ending):
    async with serving(depth=2) as served:
        if ending == "abort with a region":  # so that aborting blocks
            await served.device.alloc(8, access=Access.REMOTE_WRITE)
        for _ in range(3):
            client, server = await served.pair()
            client.post_send(bytes(257 if ending == "too long" else 1))
            if ending == "too long":
                with pytest.raises(aiordma.RdmaError):
                    await server.recv()
            elif ending == "aclose":
                await server.aclose()
            else:
                (server.cq if ending == "cq" else server).abort()
            client.abort()
        await served.check_no_slot_is_lost()


@pytest.mark.needs("shared_receive_queues", "rnr_retries")
@pytest.mark.one_loop
async def test_a_peer_that_dies_in_the_middle_of_a_message_costs_no_slot():
    """Soft-RoCE never completes that receive."""
    async with serving(depth=2, recv_size="2M") as served:
        for _ in range(4):
            client, server = await served.pair()
            await client.send(b"first")
            assert await server.recv() == b"first"
            client.post_send(bytes(2 << 20))
            client.abort()
            await server.aclose()
        await served.check_no_slot_is_lost()


@pytest.mark.needs("shared_receive_queues", "rnr_retries")
@pytest.mark.one_loop
async def test_senders_wait_for_an_empty_srq():
    async with serving(depth=1, recv_depth=40) as served:
        pairs = [await served.pair() for _ in range(2)]
        numbers = [b"%d" % number for number in range(10)]
        for number in numbers:
            for client, _ in pairs:
                client.post_send(number)
        for _, server in pairs:
            assert [await server.recv() for _ in numbers] == numbers


@pytest.mark.needs("shared_receive_queues", "connects_by_hand")
async def test_by_hand_on_a_cq_that_counts_the_srq_once():
    async with aiordma.open_device() as device, device.create_cq(size=16 + 2 * 4) as cq:
        async with device.create_srq(depth=16) as srq:
            a, b = [await device.create_qp(srq=srq, cq=cq, send_depth=4) for _ in range(2)]
            with pytest.raises(ValueError, match="needs 1 entries, and the CQ has 0"):
                await device.create_qp(srq=srq, cq=cq, send_depth=1)
            await a.connect(b.address)
            await b.connect(a.address)
            await a.send(b"to b")
            await b.send(b"to a")
            assert (await a.recv(), await b.recv()) == (b"to a", b"to b")
            a.abort()
            await device.create_qp(srq=srq, cq=cq, send_depth=4)
        assert b.closed
        await device.create_qp(cq=cq, send_depth=12, recv_depth=12)


@has_srqs
@pytest.mark.one_loop
async def test_a_client_can_use_one_and_many_qps_get_more_cqs():
    async with serving() as served:
        client = await aiordma.connect("localhost", served.listener.port, srq=served.srq)
        server = await served.listener.accept()
        await client.send(b"ping")
        await server.send(await server.recv())
        assert await client.recv() == b"ping"
        qps = [await served.device.create_qp(srq=served.srq, send_depth=128) for _ in range(9)]
        assert len({qp.cq for qp in qps}) == 2


@has_srqs
@pytest.mark.one_loop
@pytest.mark.parametrize("closed", ["srq", "device"])
async def test_closing_it_closes_its_qps_and_leaves_nothing(closed):
    async with serving() as served:
        await served.pair()
    before = footprint()
    async with serving() as served:
        client, server = await served.pair()
        getattr(served, closed).abort()
        with pytest.raises(aiordma.ClosedError):
            await server.recv()
        with pytest.raises(aiordma.ClosedError):
            await served.device.create_qp(srq=served.srq)
        with pytest.raises(aiordma.PeerClosedError):
            await client.recv()
    assert footprint() == before


@has_srqs
@pytest.mark.one_loop
async def test_wrong_arguments():
    async with (
        aiordma.open_device() as device,
        aiordma.open_device() as other,
        device.create_srq(depth=4, recv_size="1k") as srq,
    ):
        assert isinstance(srq, aiordma.SRQ)
        assert (srq.depth, srq.recv_size, srq.device) == (4, 1024, device)
        for options in {"depth": 0}, {"depth": 1 << 20}, {"recv_size": 0}:
            with pytest.raises(ValueError, match=next(iter(options))):
                await device.create_srq(**options)
        with pytest.raises(TypeError, match="must be an SRQ"):
            await device.create_qp(srq=device)
        with pytest.raises(ValueError, match="give it to create_srq"):
            await device.create_qp(srq=srq, recv_size=None)
        with pytest.raises(ValueError, match="another Device"):
            await other.create_qp(srq=srq)
        with pytest.raises(ValueError, match="another Device"):
            await aiordma.listen("localhost", 0, device=other, srq=srq)
        with pytest.raises(ValueError, match="the SRQ's own Device"):
            await aiordma.connect("localhost", 1, device=device.name, srq=srq)
        async with device.create_qp(srq=srq) as qp:
            with pytest.raises(ValueError, match="use recv"):
                qp.post_recv(bytearray(8))
