"""Each profile enforces its NIC's limits and traps, on a program that has no engine to stop it."""

import errno
import mmap
from contextlib import ExitStack, asynccontextmanager
from ipaddress import ip_address
from typing import NamedTuple

import pytest
from helpers import turns, until

import aiordma
from aiordma import Access, Status
from aiordma._drivers import soft_driver
from aiordma._drivers.interface import AsyncEvent, Capacity, Endpoint, GidType, PathParams, Route
from aiordma._drivers.interface import CmEventType as Event
from aiordma._engine import address_of
from aiordma._loops import running_loop, wrap_loop
from aiordma.testing import Faults, Quirk, connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.one_loop]

WRITE, WRITE_IMM, SEND, SEND_IMM, READ, COMPARE_SWAP, FETCH_ADD = range(7)
SIGNALED, INLINE = 2, 8
GIB = 1 << 30
PATH = PathParams(
    mtu=1024, ack_timeout=14, retries=7, rnr_delay=1, rnr_retries=7, reads_out=1, reads_in=1,
    traffic_class=0, service_level=0,
)  # fmt: skip


class Row(NamedTuple):
    transport: str
    inline: int
    sges: int
    read_sges: int
    max_message: int
    lacks: tuple[int, ...]


ROWS = {
    "soft": Row("roce", 96, 4, 4, GIB, ()),
    "soft:mlx5-ib": Row("infiniband", 96, 30, 30, GIB, ()),
    "soft:mlx5-roce": Row("roce", 96, 30, 30, GIB, ()),
    "soft:bnxt": Row("roce", 96, 6, 6, GIB, ()),
    "soft:irdma-iwarp": Row("iwarp", 101, 13, 13, 2 * GIB - 1, (SEND_IMM, COMPARE_SWAP, FETCH_ADD)),
    "soft:cxgb4": Row("iwarp", 280, 4, 1, 4 * GIB - 1, (SEND_IMM, COMPARE_SWAP, FETCH_ADD)),
    "soft:mana": Row("roce", 0, 4, 4, GIB, (COMPARE_SWAP, FETCH_ADD)),
}
on_each = pytest.mark.parametrize("name", ROWS)
on_iwarp = pytest.mark.parametrize("name", ["soft:irdma-iwarp", "soft:cxgb4"])


def is_iwarp(name):
    return ROWS[name].transport == "iwarp"


def invalid():
    return pytest.raises(OSError, check=lambda error: error.errno == errno.EINVAL)


class End:
    """One process's verbs objects and rdma_cm id."""

    def __init__(self, name, stack):
        driver, loop, row = soft_driver(name), wrap_loop(running_loop()), ROWS[name]

        def owned(thing):
            stack.callback(thing.destroy)
            return thing

        self.owned = owned
        self.nic = owned(driver.open(name, loop))
        self.channel = owned(self.nic.create_channel())
        self.cq = owned(self.nic.create_cq(64, self.channel))
        self.pd = owned(self.nic.alloc_pd())
        self.memory = memoryview(mmap.mmap(-1, 4096))
        self.mr = self.register(15)
        self.capacity = Capacity(16, 16, row.sges, row.sges, row.inline)
        self.qp = owned(self.pd.create_qp(self.cq, self.cq, self.capacity, 1))
        self.cm = owned(driver.create_cm_channel(loop))
        self.id = owned(self.cm.create_id())

    def register(self, access):
        return self.owned(self.pd.register(address_of(self.memory), 4096, access))

    def sges(self, parts=1, size=8, mr=None):
        return [(self.mr.addr, size, (mr or self.mr).lkey)] * parts

    def post(self, opcode, peer, sges=None, flags=0):
        target = peer.mr.addr, peer.mr.rkey, 0, 0
        self.qp.post_send(1, opcode, SIGNALED | flags, sges or self.sges(), 7, target)

    async def status(self):
        await until(lambda: self.cq.entries)
        return self.cq.poll(1)[0][1]

    async def event(self, kind):
        await until(lambda: self.cm.events)
        event = self.cm.get_event()
        assert Event(event.type) is kind
        return event

    async def dial(self, address, private_data=b""):
        self.id.resolve_address(None, address, 1)
        await self.event(Event.ADDR_RESOLVED)
        self.id.connect(self.qp, PATH, private_data)


@asynccontextmanager
async def knocking(name, server_name=None):
    """A client, and a server that has its request."""
    with ExitStack() as stack:
        client, server = End(name, stack), End(server_name or name, stack)
        server.id.listen(Endpoint("127.0.0.1", 0), 1, False)
        await client.dial(server.id.local, b"hello")
        server.request = await server.event(Event.CONNECT_REQUEST)
        server.id = server.owned(server.request.id)
        yield client, server


@asynccontextmanager
async def connected(name, server_name=None):
    async with knocking(name, server_name) as (client, server):
        server.id.attach(server.qp, PATH)
        server.id.accept(server.qp, PATH, b"welcome")
        if is_iwarp(name):
            client.answer = await client.event(Event.ESTABLISHED)
        else:
            client.answer = await client.event(Event.CONNECT_RESPONSE)
            client.id.attach(client.qp, PATH)
            client.id.establish()
        await server.event(Event.ESTABLISHED)
        yield client, server


# The names.


@on_each
async def test_a_device_reports_its_row(name):
    row = ROWS[name]
    async with aiordma.open_device(name) as device:
        can = device.capabilities
        assert (device.name, can.transport) == (name, row.transport)
        assert (can.sges, can.read_sges) == (row.sges, row.read_sges)
        assert can.send_immediates == (SEND_IMM not in row.lacks)
        assert can.write_immediates
        assert can.atomics == (FETCH_ADD not in row.lacks)


@on_each
async def test_the_environment_chooses_a_profile(name, monkeypatch):
    monkeypatch.setenv("AIORDMA_DEVICE", name)
    async with connected_pair() as (a, b):
        assert a.device.name == b.device.name == name
        await a.send(b"ping")
        assert await b.recv() == b"ping"


@pytest.mark.parametrize("name", ["soft:mlx6", "soft:", "soft:all"])
async def test_an_unknown_profile_is_an_error_that_lists_them(name):
    with pytest.raises(aiordma.RdmaError, match=f"no profile '{name[5:]}'") as caught:
        await aiordma.open_device(name)
    assert all(known in str(caught.value) for known in ROWS)


def test_only_plain_soft_is_listed(monkeypatch):
    monkeypatch.setenv("AIORDMA_DEVICE", "soft:cxgb4")
    assert [device.name for device in aiordma.list_devices() if device.soft] == ["soft"]


# The rows.


@on_each
async def test_a_qp_past_the_limits_is_refused(name):
    with ExitStack() as stack:
        end = End(name, stack)  # at the limits
        for field in ("inline", "send_sges", "recv_sges"):
            more = end.capacity._replace(**{field: getattr(end.capacity, field) + 1})
            with invalid():
                end.pd.create_qp(end.cq, end.cq, more, 1)


@on_each
async def test_a_request_past_the_limits_is_refused(name):
    row = ROWS[name]
    async with connected(name) as (a, b):
        for opcode, flags, most, too_much in (
            (WRITE, 0, a.sges(row.sges), a.sges(row.sges + 1)),
            (READ, 0, a.sges(row.read_sges), a.sges(row.read_sges + 1)),
            (WRITE, INLINE, a.sges(size=row.inline), a.sges(size=row.inline + 1)),
        ):
            with invalid():
                a.post(opcode, b, too_much, flags)
            a.post(opcode, b, most, flags)
            assert await a.status() == Status.SUCCESS


@on_each
@pytest.mark.parametrize("excess", [0, 1])
async def test_the_largest_message(name, excess):
    async with connected(name) as (a, b):
        assert a.nic.query_port(1).max_message == ROWS[name].max_message
        a.post(READ, b, a.sges(size=ROWS[name].max_message + excess))
        # One that is not too long gets as far as the peer, whose region is smaller.
        assert await a.status() == (Status.LOC_LEN_ERR if excess else Status.REM_ACCESS_ERR)


@on_each
async def test_an_operation_that_the_nic_lacks_is_refused(name):
    async with connected(name) as (a, b):
        for opcode in range(7):
            b.qp.post_recv(2, b.sges())
            if opcode in ROWS[name].lacks:
                with invalid():
                    a.post(opcode, b)
            else:
                a.post(opcode, b)
                assert await a.status() == Status.SUCCESS


async def test_a_nic_does_not_serve_what_it_lacks():
    async with connected("soft", "soft:mana") as (a, b):
        a.post(FETCH_ADD, b)
        assert await a.status() == Status.REM_INV_REQ_ERR


# The traps of single NICs.


@on_each
async def test_bnxt_defers_an_arm_until_the_next_poll(name):
    async with connected(name) as (a, b):
        a.cq.arm()
        a.post(WRITE, b)
        await a.status()
        a.channel.get_event().ack_event()
        a.cq.arm()
        a.post(WRITE, b)
        await until(lambda: a.cq.entries)
        assert (not a.channel.events) == (name == "soft:bnxt")


async def test_faults_add_to_a_profiles_quirks():
    async with aiordma.open_device("soft:bnxt") as device:
        faults = Faults(device)
        faults.set_quirks(Quirk.LATE_EVENT | Quirk.INSTANT_REUSE)
        assert len(faults._nic.behaviour.quirks) == 3
        faults.set_quirks()
        assert faults._nic.behaviour.quirks == {Quirk.DEFERRED_ARM}


@on_each
async def test_mana_faults_when_armed_again_before_a_poll(name):
    async with connected(name) as (a, b):
        a.cq.arm()
        a.post(WRITE, b)
        await until(lambda: a.channel.events)
        a.channel.get_event().ack_event()
        if name == "soft:mana":
            with pytest.raises(OSError, match="ibv_req_notify_cq"):
                a.cq.arm()
            await a.status()
        a.cq.arm()


# The transports.


@on_each
async def test_connecting_by_hand(name):
    with ExitStack() as stack:
        a, b = End(name, stack), End(name, stack)

        def connect(end, peer, gid_index):
            route = Route(
                port=1, gid_index=gid_index, psn=0, remote_qp_num=peer.qp.qp_num, remote_psn=0,
                remote_lid=peer.nic.manual_lid(1), remote_gid=peer.nic.query_gids(1)[0].raw,
            )  # fmt: skip
            end.qp.connect(route, PATH)

        if is_iwarp(name):
            with invalid():
                connect(a, b, 0)
            return
        if ROWS[name].transport == "roce":
            with invalid():
                connect(a, b, None)  # Ethernet needs a global route header
        for end, peer in ((a, b), (b, a)):
            connect(end, peer, 0 if ROWS[name].transport == "roce" else None)
        a.post(WRITE, b)
        assert await a.status() == Status.SUCCESS


@on_each
async def test_only_a_roce_gid_is_an_ip_address(name):
    transport = ROWS[name].transport
    with ExitStack() as stack:
        nic = End(name, stack).nic
        port, [gid] = nic.query_port(1), nic.query_gids(1)
        assert nic.query_addresses(1) == [ip_address("127.0.0.1")]
        assert (gid.ip in nic.query_addresses(1)) == (transport == "roce")
        assert gid.type is (GidType.ROCE_V2 if transport == "roce" else GidType.IB)
        assert (not port.ethernet) == bool(port.lid) == (transport == "infiniband")
        assert gid.ip.is_link_local == (transport == "infiniband")


@on_each
async def test_the_handshake(name):
    async with connected(name) as (client, server):
        said = server.request.private_data, client.answer.private_data
        if is_iwarp(name):
            assert said == (b"hello", b"welcome")
            assert client.id.path_mtu() is server.id.path_mtu() is None
            with invalid():
                client.id.attach(client.qp, PATH)
            with invalid():
                client.id.establish()
        else:
            assert said == (b"hello".ljust(56, b"\0"), b"welcome".ljust(196, b"\0"))
            assert client.id.path_mtu() == server.id.path_mtu() == 4096


@on_each
async def test_the_statuses_of_a_rejection(name):
    async with knocking(name) as (client, server):
        server.id.reject(b"no")
        event = await client.event(Event.REJECTED)
        expected = (-errno.ECONNREFUSED, b"no") if is_iwarp(name) else (28, b"no".ljust(148, b"\0"))
        assert (event.status, event.private_data) == expected
    with ExitStack() as stack:
        client = End(name, stack)
        await client.dial(server.request.listener.local)
        event = await client.event(Event.REJECTED)
        assert event.status == (-errno.ECONNRESET if is_iwarp(name) else 8)


@on_each
async def test_only_iwarp_needs_remote_write_on_a_reads_sink(name):
    async with connected(name) as (a, b):
        b.memory[:8] = b"contents"
        a.post(READ, b, a.sges(mr=a.register(Access.LOCAL_WRITE)))
        expected = (Status.LOC_PROT_ERR, bytes(8)) if is_iwarp(name) else (0, b"contents")
        assert (await a.status(), a.memory[:8]) == expected


@on_each
async def test_only_on_iwarp_a_send_that_finds_no_receive_ends_the_connection(name):
    async with connected(name) as (a, b):
        a.post(SEND, b)
        if is_iwarp(name):
            assert await a.status() == Status.REM_OP_ERR
            assert b.nic.get_async_event() == (AsyncEvent.QP_FATAL, b.qp.handle)
            await a.event(Event.DISCONNECTED)
            await b.event(Event.DISCONNECTED)
        else:
            await until(lambda: a.qp.requester._rnr_naks)
            b.qp.post_recv(2, b.sges())
            assert await a.status() == Status.SUCCESS


@on_iwarp
async def test_an_iwarp_sender_does_not_retry_whoever_its_peer_is(name):
    async with connected(name, "soft") as (a, b):
        a.post(SEND, b)
        assert await a.status() == Status.REM_OP_ERR


@on_each
async def test_only_on_iwarp_a_peers_close_flushes_the_qp_and_does_so_first(name):
    async with connected(name) as (a, b):
        b.qp.post_recv(2, b.sges())
        a.id.destroy()
        if is_iwarp(name):
            assert await b.status() == Status.WR_FLUSH_ERR
            await turns(2)
            assert not b.cm.events
        await b.event(Event.DISCONNECTED)
        assert not b.cq.entries


@on_iwarp
async def test_an_orderly_close_delivers_what_was_sent_and_tells_both_ends(name):
    async with connected(name) as (a, b):
        b.qp.post_recv(2, b.sges())
        a.post(SEND, b)
        link = b.id._link
        b.cm.loop.remove_reader(link._socket.fileno())
        a.id.disconnect()
        await turns(20)
        assert not a.cm.events  # not until the peer has closed too
        b.cm.loop.add_reader(link._socket.fileno(), link._read)
        await a.event(Event.DISCONNECTED)
        await b.event(Event.DISCONNECTED)
        assert await b.status() == Status.SUCCESS


@on_iwarp
async def test_a_qp_in_the_error_state_ends_an_iwarp_connection(name):
    async with connected(name) as (a, b):
        a.qp.to_error()
        await a.event(Event.DISCONNECTED)
        await b.event(Event.DISCONNECTED)
