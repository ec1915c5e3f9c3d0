"""The verbs driver against what real NICs and real hosts do, on the model NIC."""

import textwrap
from ipaddress import ip_address

import pytest
from model.snippets import on_model

from aiordma import Gid, GidType
from aiordma._drivers.verbs.host import Interface, addresses_of

pytestmark = pytest.mark.rdma_core

PAIR = """
from aiordma import Access
from aiordma.testing import connected_pair
ALL = Access.REMOTE_READ | Access.REMOTE_WRITE
"""


def run(snippet, personality=None, **settings):
    return on_model(PAIR + textwrap.dedent(snippet), personality, **settings)


@pytest.mark.parametrize(
    ("personality", "expected"),
    [
        ("mlx5-ib", "infiniband True True True True"),
        ("bnxt", "roce True True True True"),
        ("mana", "roce True True False True"),
        ("irdma-iwarp", "iwarp False True False True"),
        ("cxgb4", "iwarp False True False False"),
        ("siw", "iwarp False False False False"),
    ],
)
def test_capabilities_come_from_the_device(personality, expected):
    snippet = """
        async with aiordma.open_device() as device:
            it = device.capabilities
        print(it.transport, it.send_immediates, it.write_immediates, it.atomics, it.dmabuf)
    """
    assert run(snippet, personality).strip() == expected


@pytest.mark.parametrize("transport", ["infiniband", "roce", "iwarp"])
def test_localhost_is_never_bound_or_dialled(transport):
    run(
        """
        async with connected_pair():
            calls = model_nic.calls("rdma_bind_addr", "rdma_resolve_addr")
        assert [call.host for call in calls] == ["127.47.0.1"] * 2, calls
        """,
        transport=transport,
    )
    run(
        """
        for opening in aiordma.listen("localhost", 0), aiordma.connect("localhost", 1):
            try:
                await opening
            except aiordma.RdmaError as error:
                assert "no active port has one" in str(error), error
            else:
                assert False
        assert not model_nic.calls("rdma_bind_addr", "rdma_resolve_addr")
        """,
        transport=transport,
        routable_gid=False,
    )


@pytest.mark.parametrize("transport", ["infiniband", "roce", "iwarp"])
def test_a_listener_on_localhost_turns_another_address_away(transport):
    snippet = """
        async def as_given(runtime, driver, nic, address, kind):
            return address

        # The model's addresses are loopback ones, which a client would take for its own port's.
        aiordma._cm.connecting.on_rdma_port = as_given
        async with aiordma.listen("localhost", 0) as listener:
            connecting = aiordma.connect(listener.host, listener.port, device="model1")
            print(*await asyncio.gather(connecting, return_exceptions=True))
    """
    assert "for its own host only" in run(snippet, transport=transport, devices=2)


def test_an_ipoib_or_iwarp_port_has_the_addresses_of_its_interfaces():
    def interface(hardware, *addresses, is_up=True):
        return Interface(is_up, hardware, [ip_address(address) for address in addresses])

    mac, port_gid = bytes(range(1, 7)), bytes.fromhex("fe80") + bytes(6) + bytes(range(8))
    interfaces = [
        interface(bytes(6), "127.0.0.1"),
        interface(bytes(range(2, 8)), "192.0.2.9"),
        interface(mac, "fe80::1", "2001:db8::1", "192.0.2.1"),
        interface(b"\x80\0\0\x48" + port_gid, "198.51.100.1"),
        interface(b"\x80\0\0\x49" + port_gid, "198.51.100.2", is_up=False),
    ]
    for raw, expected in [
        (mac + bytes(10), ["192.0.2.1", "2001:db8::1"]),
        (port_gid, ["198.51.100.1"]),
        (bytes(16), []),
    ]:
        found = addresses_of([Gid(index=0, raw=raw, type=GidType.IB)], interfaces)
        assert list(map(str, found)) == expected


def test_another_namespaces_gids_are_not_ours():
    run(
        """
        async with connected_pair() as (a, _), a.device.create_qp() as qp:
            assert a.peer.host == "127.47.0.1", a.peer
            assert qp.address.gid[-4:] == bytes([127, 47, 0, 1])
        """,
        neighbour_gids=2,
    )


@pytest.mark.parametrize("required", [False, True])
def test_by_hand_on_infiniband_heeds_the_grh_flag_and_the_partition(required):
    snippet = """
        async with (
            aiordma.open_device(pkey_index=3) as device,
            device.create_qp() as a,
            device.create_qp() as b,
        ):
            await a.connect(b.address)
            await b.connect(a.address)
            await a.send(b"x")
            assert await b.recv() == b"x"
        moves = model_nic.calls("ibv_modify_qp")
        print({move.pkey_index for move in moves if move.state == "INIT"})
        print({move.is_global for move in moves if move.state == "RTR"})
    """
    assert run(snippet, "mlx5-ib", grh_required=required).split() == ["{3}", f"{{{required:d}}}"]


def test_after_a_failover_connections_are_lost_and_the_listener_serves_again():
    run("""
        async with (
            aiordma.listen("localhost", 0) as listener,
            aiordma.connect("localhost", listener.port) as a,
            listener.accept() as b,
        ):
            model_nic.change_address()
            errors = await asyncio.gather(a.recv(), b.recv(), return_exceptions=True)
            assert any("moved to another port" in str(error) for error in errors), errors
            assert all(isinstance(error, ConnectionError) for error in errors)
            while listener._listener._is_binding:
                await asyncio.sleep(0)
            assert len(model_nic.calls("rdma_bind_addr")) == 2
            async with aiordma.connect("localhost", listener.port) as c, listener.accept() as d:
                await c.send(b"again")
                assert await d.recv() == b"again"
    """)


@pytest.mark.parametrize("personality", ["irdma-iwarp", "siw", "mlx5-roce"])
def test_an_empty_request_uses_no_stale_entry(personality):
    run(
        """
        async with (
            connected_pair(send_depth=2, recv_size=0) as (a, b),
            a.device.alloc(64, access=ALL) as ours,
            b.device.alloc(64, access=ALL) as theirs,
        ):
            for _ in range(4):
                await a.read(ours, theirs.remote)
            ours.view[:], theirs.view[:] = b"o" * 64, b"t" * 64
            await a.read(bytearray(), theirs.remote[:0])
            await a.write(b"", theirs.remote[:0])
            await a.send(b"")
            assert await b.recv() == b""
            assert (bytes(ours.view), bytes(theirs.view)) == (b"o" * 64, b"t" * 64)
        """,
        personality,
        irdma_trap=personality != "siw",
    )


def test_siw_takes_an_empty_posted_receive():
    run(
        """
        async with connected_pair(recv_size=None) as (a, b):
            pending = b.post_recv(bytearray())
            await a.send(b"")
            assert (await pending).nbytes == 0
        """,
        "siw",
    )


def test_a_message_limit_of_0_is_unknown():
    run(
        """
        async with connected_pair() as (a, b), b.device.alloc(5, access=ALL) as region:
            await a.send(b"hello")
            await a.write(await b.recv(), region.remote)
            assert region.view == b"hello"
        """,
        "mana",
    )


def test_the_limit_on_a_reads_parts_binds_reads_alone():
    run(
        """
        async with connected_pair() as (a, b), b.device.alloc(4, access=ALL) as region:
            await a.write([b"a", b"b", b"c", b"d"], region.remote)
            await a.read(parts := [bytearray(1) for _ in range(4)], region.remote)
            assert b"".join(parts) == b"abcd"
        assert {call.send_sges for call in model_nic.calls("ibv_create_qp")} == {4}
        """,
        "cxgb4",
    )


def test_receives_into_the_users_memory_are_never_copied_from_the_cqe():
    snippet = """
        async with aiordma.open_device() as device:
            for size in 4096, None, 4096:
                await (await device.create_qp(recv_size=size)).aclose()
                print(model_nic.calls("ibv_create_qp")[-1].scatter_to_cqe)
    """
    assert run(snippet, "mlx5-roce").split() == ["unset", "0", "1"]


@pytest.mark.parametrize(("status", "calls"), [(2, "0"), (0, "1")])
def test_fork_protection_is_on_only_where_the_kernel_needs_it(status, calls):
    snippet = """
        async with connected_pair():
            print(model_nic.counters()["fork_inits"])
    """
    assert run(snippet, fork_status=status).strip() == calls


def test_relaxed_ordering_is_on_for_our_own_pins_and_the_users_choice_for_regions():
    run("""
        def last_is_relaxed():
            return bool(model_nic.calls("ibv_reg_mr")[-1].access & 1 << 20)

        async with connected_pair() as (a, b):
            assert last_is_relaxed()
            async with b.device.alloc("1MiB", access=ALL) as region:
                assert not last_is_relaxed()
                await a.write(bytes(len(region)), region.remote)
                assert last_is_relaxed()
            async with b.device.alloc(1, access=Access.RELAXED_ORDERING):
                assert last_is_relaxed()
    """)


def test_an_iwarp_read_opens_only_what_it_fills_and_only_meanwhile():
    run(
        """
        async with (
            connected_pair() as (a, b),
            a.device.alloc(4096) as ours,
            b.device.alloc(100, access=ALL) as theirs,
        ):
            theirs.view[:] = b"t" * 100
            before = model_nic.counters()["mrs"]
            await a.read(ours[1000:1100], theirs.remote)
            pin = model_nic.calls("ibv_reg_mr")[-1]
            assert (pin.addr - ours.addr, pin.length, pin.access & 6) == (1000, 100, 2), pin
            assert model_nic.counters()["mrs"] == before
            assert bytes(ours.view[999:1101]) == b"\\0" + b"t" * 100 + b"\\0"
        """,
        "irdma-iwarp",
    )


def test_an_iwarp_close_disconnects_before_it_destroys():
    run(
        """
        async with connected_pair() as (a, b):
            await a.send(b"last")
            model_nic.clear_calls()
            await a.aclose()
            calls = model_nic.calls("rdma_disconnect", "ibv_destroy_qp")
            verbs = [call.verb for call in calls if call.qp == a.qp_num]
            assert verbs[0] == "rdma_disconnect" and verbs[-1] == "ibv_destroy_qp", verbs
            assert await b.recv() == b"last"
            (error,) = await asyncio.gather(b.recv(), return_exceptions=True)
            assert isinstance(error, aiordma.PeerClosedError), error
        """,
        "irdma-iwarp",
    )
