"""Datagrams through the verbs driver, with slow and failing control calls."""

import pytest
from model.snippets import on_model

pytestmark = pytest.mark.rdma_core

START = """
        import logging
        from aiordma import DatagramAddress

        async def until(condition):
            while not condition():
                await asyncio.sleep(0)

        def count(name):
            return model_nic.counters()[name]

        def is_all_gone():
            return not any(map(count, ("qps", "ahs", "cm_ids", "cm_channels", "pds", "contexts")))

        devices = [await aiordma.open_device(f"model{n}") for n in range(2)]
        a, b = [await device.create_datagram_qp(recv_depth=300) for device in devices]
"""
END = """
        for device in devices:
            await device.aclose()
        await until(is_all_gone)
"""


def run(middle, personality=None, **settings):
    on_model(START + middle + END, personality, devices=2, **settings)


def test_an_unreachable_peer_delays_nobody():
    run(
        """
        logging.disable()
        nowhere = [DatagramAddress(qp_num=2, gid=f"127.47.1.{n}") for n in range(8)]
        for address in nowhere:  # more than there are threads for control calls
            await a.send(b"x", address)
        resolving = [asyncio.create_task(ud.resolve(nowhere[0])) for ud in (a, b)]
        await until(lambda: count("blocked_calls") == 9)

        await a.send(b"to a new host", b.address)
        assert (await b.recv()).source == a.address
        await devices[1].aclose()
        assert count("blocked_calls") == 9

        model_nic.configure(neighbour_seconds=0)
        errors = await asyncio.gather(*resolving, return_exceptions=True)
        assert [type(error) for error in errors] == [aiordma.ConnectError, aiordma.ClosedError]
        await until(lambda: a.stats().dropped == 8)
        assert not any(call.main_thread for call in model_nic.calls("ibv_create_ah"))
        """,
        neighbour_seconds=600,
    )


def test_parked_datagrams_are_bounded_and_keep_their_order():
    run(
        """
        with model_nic.held("ibv_create_ah"):
            for number in range(260):
                await a.send(b"", b.address, imm=number)
            assert (a.stats().sends, a.stats().dropped) == (0, 4)
        await a.resolve(b.address)
        await a.send(b"", b.address, imm=256)
        assert [(await b.recv()).imm for _ in range(257)] == list(range(257))
        assert len(model_nic.calls("ibv_create_ah")) == 1
        """
    )


@pytest.mark.parametrize(("personality", "gbps"), [("mlx5-ib", 0), ("mlx5-roce", 100)])
def test_sources_groups_and_joins_that_do_not_finish(personality, gbps):
    run(
        """
        model_nic.fail("ibv_attach_mcast", errno.ENOMEM)
        [error] = await asyncio.gather(a.join("239.1.1.1"), return_exceptions=True)
        assert "joining 239.1.1.1 failed (ibv_attach_mcast" in str(error), error
        with model_nic.held("rdma_join_multicast"):
            joining = asyncio.create_task(a.join("239.1.1.1"))
            await until(lambda: count("blocked_calls"))
            joining.cancel()
            await asyncio.wait([joining])
        group = await a.join("239.1.1.1")
        assert count("cm_ids") == 1
        await b.send(b"to all", group.address)
        datagram = await a.recv()
        assert (datagram.data, datagram.source) == (b"to all", b.address)
        await a.send(b"answer", datagram.source)
        assert (await b.recv()).source == a.address
        """,
        personality,
        gbps=gbps,
    )


def test_a_transport_sends_all_though_asyncio_run_ends_at_once():
    on_model(
        """
        from aiordma import streams, sync

        async def send_and_leave(address):
            transport, _ = await streams.create_datagram_endpoint(
                asyncio.DatagramProtocol, send_depth=1, cancel_grace=50
            )
            model_nic.configure(control_delay_ms=10)
            for data in b"one", b"two", b"three":
                transport.sendto(data, address)
            transport.close()

        with sync.open_device() as device, device.create_datagram_qp() as ud:
            asyncio.run(send_and_leave(ud.address))
            assert [ud.recv().data for _ in range(3)] == [b"one", b"two", b"three"]
        """
    )
