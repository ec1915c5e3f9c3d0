"""Rails on a device. test_rails_protocol.py has the interleavings, and fabric/ the real faults."""

import errno
import logging
import os
from contextlib import asynccontextmanager
from unittest import mock

import anyio
import numpy as np
import pytest
from helpers import footprint, on_soft, turns, until
from sysfs_trees import make_tree

import aiordma
from aiordma import Access, messages, sync, tensors
from aiordma._core import topology
from aiordma._pipe import dial
from aiordma.tensors import RemoteTensorSet, _homes
from aiordma.tensors._rails import connect, listen, nics, schedule, session, wire
from aiordma.tensors._rails.nics import checked_hosts
from aiordma.testing import Faults

pytestmark = pytest.mark.anyio
BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE
QUICK = {"ack_timeout": 0.002, "retries": 1}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for name, size in ("SMALLEST", 5000), ("EFFICIENT", 8192), ("LARGEST", 16384):
        monkeypatch.setattr(schedule, f"{name}_SLICE", size)
    monkeypatch.setattr(connect, "FIRST_WAIT", 0.001)


def hosts(count):
    """A lab's guest has one address, to which all rails go."""
    return [f"127.0.0.{n + 1}" for n in range(count)] if on_soft() else ["localhost"]


def all_up(*links):
    return all(
        [rail.up for rail in link.stats()] == [True] * len(links[0].stats()) for link in links
    )


@pytest.fixture
def link(rdma_device):
    """`async with link() as (client, server)`, with a `Device` for each NIC at each end."""

    @asynccontextmanager
    async def linked(ours=2, theirs=2, **options):
        addresses, name = hosts(theirs), rdma_device.name
        devices = [name] * ours if isinstance(ours, int) else ours
        async with (
            tensors.listen_rails(
                addresses, 0, devices=[name] * len(addresses), **options
            ) as server,
            tensors.connect_rails(server.hosts, server.port, devices=devices, **options) as a,
            server.accept() as b,
        ):
            await until(lambda: all_up(a, b))
            yield a, b

    return linked


def rail_of(link, slot):
    """`Faults` takes this as a connection."""
    return link._bond.slots[slot].rail


def arrays(seed=None):
    shapes = {"big": (100, 1001), "empty": (0, 3), "scalar": (), "small": (7, 3)}
    if seed is None:
        return {name: np.zeros(shape, np.int16) for name, shape in shapes.items()}
    chance = np.random.default_rng(seed)
    return {name: chance.integers(1, 1 << 15, shape, np.int16) for name, shape in shapes.items()}


def are_equal(these, those):
    return all(np.array_equal(these[name], those[name]) for name in these)


@asynccontextmanager
async def transfer(a, b, kind):
    """Gives the call that moves new data from one end to the other, and checks that it did."""
    source, target = arrays(1), arrays()
    ours, theirs = (target, source) if kind == "pull" else (source, target)
    async with (
        tensors.register(a.devices, ours) as mine,
        tensors.register(b.devices, theirs, access=BOTH) as others,
    ):

        async def move():
            await getattr(mine, kind)(a, RemoteTensorSet.from_bytes(others.remote.to_bytes()))
            assert are_equal(source, target)

        yield move


def moved(link):
    return [rail.bytes_pushed + rail.bytes_pulled for rail in link.stats()]


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (3, 2), (2, 3)])
async def test_every_rail_carries_slices_both_ways(link, ours, theirs):
    async with link(ours, theirs) as (a, b):
        assert (len(a.devices), len(b.devices)) == (ours, len(hosts(theirs)))
        assert len(a.stats()) == max(ours, len(hosts(theirs)))
        for end, peer, kind in (a, b, "pull"), (b, a, "push"):
            async with transfer(end, peer, kind) as move:
                await move()
            assert all(moved(end))
            assert sum(moved(end)) == sum(array.nbytes for array in arrays().values())


@pytest.mark.one_loop
async def test_slices_cut_pages_and_strided_views_anywhere(link):
    source = np.random.default_rng(0).integers(1, 255, (2, 2, 9, 6, 701), np.uint8)
    target = np.zeros((2, 2, 12, 3, 701), np.uint8)
    async with (
        link() as (a, b),
        tensors.register(a.devices, list(source)) as mine,
        tensors.register(b.devices, list(target[:, ::-1]), access=BOTH) as theirs,
    ):
        here, there = [8, 1, 2, 3, 5], [0, 1, 2, 11, 7]
        view = mine.narrow(2, 2, 3).pages(here, dim=1)
        await view.push(a, theirs.remote.pages(there, dim=1))
    expected = np.zeros_like(target)
    expected[:, ::-1][:, :, there] = source[:, :, here, 2:5]
    assert np.array_equal(target, expected)


async def test_messages_of_any_size_then_an_orderly_close(link):
    sizes = [
        0,
        1,
        wire.BODY_BYTES,
        wire.BODY_BYTES + 1,
        *range(2 * wire.WINDOW if on_soft() else 9),
    ]
    sent = [os.urandom(size) for size in sizes]

    async def send_all():
        for message in sent:
            await a.send(message)
        await a.send([b"a", bytearray(b"b"), np.full(2, 99, np.uint8)])
        await a.aclose()

    async with link(max_size="1M") as (a, b), anyio.create_task_group() as tasks:
        with pytest.raises(ValueError, match="max_size of 1048576"):
            await a.send(bytes((1 << 20) + 1))
        tasks.start_soon(send_all)
        assert [message async for message in b] == [*sent, b"abcc"]
        with pytest.raises(aiordma.PeerClosedError):
            await b.send(b"")
        assert not b.connected
    with pytest.raises(aiordma.ClosedError):
        await a.recv()


@pytest.mark.soft
async def test_send_waits_for_the_nic_so_that_closing_loses_nothing(link, rdma_faults):
    async def send_all():
        for number in range(wire.WINDOW):
            await a.send(bytes([number]))
            sent.append(bytes([number]))

    sent = []
    async with link() as (a, b):
        async with anyio.create_task_group() as tasks:
            with rdma_faults.holding(rail_of(b, 0)), rdma_faults.holding(rail_of(b, 1)):
                tasks.start_soon(send_all)
                await until(lambda: a._session._carrier.has_unsent)
                await turns(20)
                assert len(sent) < wire.WINDOW
        await a.aclose()
        assert [message async for message in b] == sent


@pytest.mark.soft
@pytest.mark.one_loop
async def test_a_message_larger_than_the_window_survives_cancelled_calls_and_a_dead_rail(
    link, rdma_faults
):
    message = os.urandom((wire.WINDOW + 40) * wire.BODY_BYTES)

    async def cancel_when(condition, call, *arguments):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, *arguments)
            await until(condition)
            tasks.cancel_scope.cancel()

    async with link() as (a, b):
        await cancel_when(lambda: a._session.messages.waiting, a.send, message)
        with anyio.move_on_after(0.01):  # it cannot finish, as nothing is received
            await a.send(b"never")
        with rdma_faults.holding(a._session._carrier):  # so that the rest is not sent
            await cancel_when(lambda: b._session._parts, b.recv)
        rdma_faults.cut(a._session._carrier)
        assert await b.recv() == message
        await a.send(b"next")
        assert await b.recv() == b"next"


@pytest.mark.parametrize("kind", ["pull", "push"])
async def test_a_rail_dies_in_mid_transfer_and_rejoins(link, kind, caplog):
    async with link() as (a, b), transfer(a, b, kind) as move:
        dying = rail_of(a, 0)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(move)
            await until(lambda: dying.posted or any(moved(a)))
            await a.send(b"before")
            dying._pipe.abort()
            await a.send(b"after")
        assert [await b.recv(), await b.recv()] == [b"before", b"after"]
        await until(lambda: min(a.stats()[0].joins, b.stats()[0].joins) > 1 and all_up(a, b))
        before = moved(a)
        await move()  # with the keys from before
        assert moved(a)[0] > before[0]
    assert "goes on without rail 0" in caplog.text


@pytest.mark.soft
@pytest.mark.parametrize("kind", ["pull", "push"])
async def test_a_silent_rail_is_fenced_by_the_target(link, rdma_faults, kind):
    async with link(**QUICK) as (a, b), transfer(a, b, kind) as move:
        theirs = rail_of(b, 1)
        rdma_faults.silence(rail_of(a, 1))
        await move()
        assert kind == "pull" or theirs.link.is_destroyed
        await until(lambda: theirs.cause)
        assert "the peer gave it up, saying" in theirs.cause


@pytest.mark.soft
async def test_only_when_all_are_gone_does_a_call_fail_with_each_cause(link, rdma_faults):
    async with link(**QUICK) as (a, b), transfer(a, b, "pull") as move:
        b._bond.session.can_attach = lambda _: False
        rdma_faults.silence(rail_of(a, 0))
        rdma_faults.fail(rail_of(a, 1), aiordma.Status.LOC_PROT_ERR, nth=3)
        for call in move, a.recv, lambda: a.send(b""):
            with pytest.raises(aiordma.ConnectionLostError, match="every rail is down") as caught:
                await call()
            first, second = str(caught.value).split("Rail ")[1:]
            assert "to 127.0.0.1" in first
            assert "RETRY_EXC_ERR" in first
            assert "LOC_PROT_ERR" in second
        b.abort()


@pytest.mark.soft
async def test_a_removed_nic_spares_the_lease_and_comes_back_as_a_new_device(link, rdma_device):
    other = "soft:bnxt" if rdma_device.name != "soft:bnxt" else "soft"
    source, target = arrays(2), arrays()
    async with (
        link([rdma_device.name, other]) as (a, b),
        tensors.register(devices := a.devices, source, access=BOTH) as mine,
        tensors.register(b.devices, target) as theirs,
    ):
        async with a.lend(mine) as lease:
            Faults(devices[1]).remove_device()
            await until(lambda: a.stats()[1].joins == 2 and all_up(a, b))
            await theirs.pull(b, lease.remote)
        assert are_equal(source, target)
        assert moved(b)[1] == 0
        assert a.devices[1] is not devices[1]
        async with tensors.register(devices, source) as stale:
            assert stale.devices == devices[:1]
        async with transfer(b, a, "push") as move:
            await move()
        assert moved(b)[1]


@pytest.mark.soft
async def test_the_server_listens_again_when_its_nic_is_back(rdma_device, monkeypatch):
    monkeypatch.setattr(listen, "BIND_AGAIN_SECONDS", 0.001)
    other = "soft:bnxt" if rdma_device.name != "soft:bnxt" else "soft"
    async with (
        tensors.listen_rails(hosts(2), 0, devices=["soft:mlx5-roce", other]) as listener,
        tensors.connect_rails(listener.hosts, listener.port, devices="soft:mlx5-roce") as a,
        listener.accept() as b,
    ):
        # The soft device does not tell its listeners of a removal.
        listener._addresses[1].listener._qps._ownership.fail(aiordma.ConnectionLostError("gone"))
        Faults(old := b.devices[1]).remove_device()
        await until(lambda: a.stats()[1].joins == 2 and all_up(a, b))
        assert b.devices[1] is not old
        async with transfer(a, b, "push") as move:
            await move()
        assert moved(a)[1]


@pytest.mark.soft
@pytest.mark.needs("reads_need_remote_write")
async def test_a_pull_that_cannot_be_pinned_fails_alone(link, rdma_faults):
    async with link() as (a, b), transfer(a, b, "pull") as move:
        rdma_faults.limit_locked_memory(0)
        with pytest.raises(aiordma.RdmaError, match="registering"):
            await move()
        rdma_faults.limit_locked_memory(None)
        await move()
        assert [rail.joins for rail in a.stats()] == [1, 1]


async def test_a_lease_ends_a_transfer_and_the_link_goes_on(link):
    source, target = arrays(3), arrays()
    async with (
        link() as (a, b),
        tensors.register(a.devices, target, access=BOTH) as mine,
        tensors.register(b.devices, source) as theirs,
    ):

        async def push_for_ever(remote):
            with pytest.raises(aiordma.LeaseEndedError):  # noqa: PT012
                while True:
                    await theirs.push(b, remote)

        async with anyio.create_task_group() as tasks:
            async with a.lend(mine) as lease:
                with pytest.raises(ValueError, match="lent on another connection, or by this end"):
                    await mine.pull(a, lease.remote)
                await a.send(lease.remote.to_bytes())
                tasks.start_soon(push_for_ever, RemoteTensorSet.from_bytes(await b.recv()))
                await until(lambda: target["big"].any())
            target["big"][:] = 0
        await b.send(b"still here")
        assert await a.recv() == b"still here"
        assert not target["big"].any()


@pytest.mark.soft
@pytest.mark.parametrize("way", ["grace", "abort", "closed set"])
async def test_a_lease_that_cannot_be_recalled_destroys_every_rail(link, rdma_faults, way):
    async with link() as (a, b), tensors.register(a.devices, arrays(), access=BOTH) as mine:
        links = [rail_of(a, slot).link for slot in range(2)]
        with rdma_faults.holding(rail_of(b, 0)), rdma_faults.holding(rail_of(b, 1)):
            async with a.lend(mine, grace=0.01) as lease:
                if way != "grace":
                    (lease if way == "abort" else mine).abort()
                    assert all(link.is_destroyed for link in links)
            assert all(link.is_destroyed for link in links)
        with pytest.raises(
            aiordma.ConnectionLostError, match="the rails were lost: it was aborted"
        ):
            await a.recv()


@pytest.mark.soft
@pytest.mark.parametrize("kind", ["pull", "push"])
async def test_closing_the_rails_ends_a_transfer(link, rdma_faults, kind):
    async def expect_closed():
        with pytest.raises(aiordma.ClosedError):
            await move()

    async with link() as (a, b), transfer(a, b, kind) as move, anyio.create_task_group() as tasks:
        rdma_faults.hold(stuck := rail_of(a, 1))
        tasks.start_soon(expect_closed)
        await until(lambda: stuck.posted)
        a.abort()


@pytest.mark.parametrize("kind", ["pull", "push"])
async def test_a_cancelled_transfer_has_stopped(link, kind):
    async with link(cancel_grace=60) as (a, b), transfer(a, b, kind) as move:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(move)
            await until(lambda: rail_of(a, 0).posted or any(moved(a)))
            tasks.cancel_scope.cancel()
        assert not any(rail.posted or rail.unconfirmed for rail in a._session.rails.values())
        await move()
        assert [rail.joins for rail in a.stats()] == [1, 1]


@pytest.mark.soft
async def test_cancelling_aborts_only_the_rail_that_is_stuck(link, rdma_faults):
    async with link(cancel_grace=0.05, retries=7) as (a, b), transfer(a, b, "pull") as move:
        stuck = rail_of(a, 1)
        rdma_faults.silence(stuck)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(move)
            await until(lambda: stuck.posted and not rail_of(a, 0).posted)
            tasks.cancel_scope.cancel()
        assert stuck.link.is_destroyed
        assert "raise cancel_grace" in stuck.cause
        await move()


@pytest.mark.soft
async def test_nothing_overtakes_a_cancelled_push_whose_writes_may_still_land(link, rdma_faults):
    async with (
        link(cancel_grace=0.01) as (a, b),
        transfer(a, b, "push") as move,
        anyio.create_task_group() as tasks,
    ):
        with rdma_faults.holding(rail_of(b, 1)):  # so that it does not see the FLUSH
            async with anyio.create_task_group() as pushing:
                pushing.start_soon(move)
                await until(lambda: sum(moved(a)) > 200_200 and not rail_of(a, 1).posted)
                await until(lambda: not rail_of(a, 0).posted)
                pushing.cancel_scope.cancel()
            tasks.start_soon(a.send, b"reuse it")
            await turns(50)
            assert not a._session.messages.sent
        assert await b.recv() == b"reuse it"


@pytest.mark.soft
@pytest.mark.one_loop
async def test_host_memory_is_placed_by_its_numa_node(link, tmp_path, monkeypatch):
    tree = "soft 0 pci0000:15/0000:15:01.0\nsoft:bnxt 1 pci0000:97/0000:97:01.0"
    monkeypatch.setattr(topology, "SYSFS", make_tree(tmp_path, tree))
    pool = np.ones((3, 4000), np.uint8)
    on_1 = range(pool[2].ctypes.data, pool[2].ctypes.data + 4000)
    monkeypatch.setattr(_homes, "nodes_of", lambda addresses: [int(a in on_1) for a in addresses])
    target = np.zeros((2, 4000), np.uint8)
    async with (
        link(["soft", "soft:bnxt"]) as (a, b),
        tensors.register(a.devices, {"x": pool[0], "y": pool[2]}, access=BOTH) as mine,
        tensors.register(b.devices, {"y": target[0], "x": target[1]}) as theirs,
    ):
        remote = RemoteTensorSet.from_bytes(mine.remote.to_bytes())
        await theirs.subset(["y"]).pull(b, remote.subset(["y"]))
        assert moved(b) == [0, 4000]
        await theirs.subset(["x"]).pull(b, remote.subset(["x"]))
        assert moved(b) == [4000, 4000]
        target[:] = 0
        await theirs.pull(b, remote)
        assert target.all()


@pytest.mark.one_loop
async def test_clients_cannot_join_or_reach_each_others_links(rdma_device):
    async def join(token, number, version=1, **options):
        settings, note = nics.settings_for(options)[0], wire.NOTE.pack(version, token, number)
        (await dial(listener.hosts[0], listener.port, None, 60, settings, note)).abort()

    async with (
        tensors.listen_rails(hosts(1), 0, secret="s") as listener,
        tensors.connect_rails(listener.hosts, listener.port, secret="s") as a,
        listener.accept() as for_a,
        tensors.connect_rails(listener.hosts, listener.port, secret="s") as b,
        listener.accept() as for_b,
        tensors.register(for_a.devices, arrays(4), access=BOTH) as lent,
        tensors.register(b.devices, arrays()) as mine,
    ):
        assert not set(for_a.devices) & set(for_b.devices)
        with pytest.raises(ValueError, match="not on the devices of these rails"):
            await mine.pull(b, lent.remote)
        with pytest.raises(ValueError, match="belongs to other Devices"):
            await mine.pull(a, lent.remote)
        with pytest.raises(ValueError, match="belongs to other Devices"):
            await for_b.lend(lent)
        token = next(iter(listener._links))
        for arguments, secret, text in [
            ((token[:-1] + bytes([token[-1] ^ 1]), 1), "s", "no such link"),
            ((token, rail_of(a, 0).number), "s", "has this rail already"),
            ((token, 1), "wrong", "secrets differ"),
            ((token, 1, 2), "s", "rails version 2"),
        ]:
            with pytest.raises(aiordma.ConnectError, match=text):
                await join(*arguments, secret=secret)
        assert [len(link.stats()) for link in (for_a, for_b)] == [1, 1]
        await a.send(b"mine")
        assert await for_a.recv() == b"mine"


@pytest.mark.one_loop
async def test_links_can_share_the_servers_devices(rdma_device):
    source = arrays(5)
    async with (
        tensors.listen_rails(None, 0, devices=[rdma_device]) as listener,
        tensors.register([rdma_device], source, access=Access.REMOTE_READ) as weights,
    ):
        for _ in range(2):
            async with (
                tensors.connect_rails("localhost", str(listener.port)) as a,
                listener.accept() as b,
                tensors.register(a.devices[0], target := arrays()) as mine,
            ):
                assert b.devices == (rdma_device,)
                await mine.pull(a, weights.remote)
                assert are_equal(source, target)


@pytest.mark.soft
async def test_every_rail_has_joined_when_the_link_is_accepted(rdma_device):
    async def client():
        async with tensors.connect_rails(listener.hosts, listener.port) as a:
            await a.send(bytes([rail.up for rail in a.stats()]))

    async with anyio.create_task_group() as tasks:
        async with tensors.listen_rails(hosts(5), 0) as listener:
            tasks.start_soon(client)
            b = await listener.accept()
            assert len(b.stats()) == 5
        async with b:
            assert await b.recv() == b"\1" * 5


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.parametrize("joins", [True, False])
async def test_a_client_that_stops_half_way_has_a_deadline(rdma_device, monkeypatch, joins, caplog):
    monkeypatch.setattr(session.Session, "say_ready", lambda _: None)
    async with tensors.listen_rails(hosts(1), 0) as listener:
        expiries = []  # called by hand, so that nothing depends on the machine's speed
        loop = mock.Mock(call_later=lambda _, expire: expiries.append(expire) or mock.Mock())
        listener._acceptor._runtime = mock.Mock(loop=loop)
        if joins:
            a = await tensors.connect_rails(listener.hosts, listener.port)
            await until(lambda: next(iter(listener._links.values())).session.scheduler.rails)
        else:
            note, settings = wire.NOTE.pack(1, wire.NO_TOKEN, 0), nics.settings_for({})[0]
            a = await dial(listener.hosts[0], listener.port, None, None, settings, note)
            assert (await a.recv())[0] == wire.TOKEN
        expiries.pop()()
        if joins:
            (await listener.accept()).abort()
        else:
            assert not listener._links
            assert "no rail has joined" in caplog.text
        a.abort()


@pytest.mark.soft
async def test_a_rail_that_is_down_at_the_start_is_logged(rdma_device, caplog):
    async with tensors.listen_rails("127.0.0.2", 0) as listener:
        async with tensors.connect_rails("127.0.0.1, 127.0.0.2", listener.port) as a:
            assert [(rail.up, rail.joins) for rail in a.stats()] == [(False, 0), (True, 1)]
            assert "refused" in a.stats()[0].error
        assert any(
            r.levelno == logging.WARNING and "without a rail" in r.msg for r in caplog.records
        )
        with pytest.raises(aiordma.ConnectError, match="only one end speaks"):
            await messages.connect("127.0.0.2", listener.port)
    with pytest.raises(aiordma.ConnectError, match=r"Rail 0.*refused.*Rail 1.*refused") as caught:
        await tensors.connect_rails(hosts(2), listener.port)
    assert caught.value.errno == errno.ECONNREFUSED


@pytest.mark.soft
async def test_cancelling_a_connect_at_any_point_leaves_nothing(rdma_device):
    async def connect_and_close():
        async with tensors.connect_rails(listener.hosts, listener.port):
            finished.append(True)

    before, finished, count = footprint(), [], 0
    while not finished:
        async with (
            tensors.listen_rails(hosts(2), 0) as listener,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(connect_and_close)
            await turns(count := count + 1 + count // 6)
            tasks.cancel_scope.cancel()
        await until(lambda: footprint() == before)


@pytest.mark.soft
@pytest.mark.one_loop
def test_hosts_as_text():
    assert checked_hosts("a, b,") == ["a", "b"]


async def test_wrong_arguments(link, rdma_device):
    for call, hosts_, options, kind, text in [
        (tensors.connect_rails, [], {}, ValueError, "1 to 64"),
        (tensors.connect_rails, [("a", 1)], {}, TypeError, "cannot hold tuple"),
        (tensors.connect_rails, "a", {"devices": ["hardware"]}, ValueError, "must name NICs"),
        (tensors.connect_rails, "a", {"device": "soft"}, TypeError, "devices="),
        (tensors.listen_rails, ["::1", "::1"], {}, ValueError, "must all differ"),
        (tensors.listen_rails, ["a", "b"], {"devices": "soft"}, ValueError, "one device for each"),
    ]:
        with pytest.raises(kind, match=text):
            await call(hosts_, 1, **options)
    async with (
        link() as (a, _),
        tensors.register(a.devices, arrays(), access=BOTH) as mine,
        aiordma.testing.connected_pair(device=a.devices[0]) as (qp, _),
        a.devices[0].alloc(1) as region,
    ):
        with pytest.raises(ValueError, match="only over rails"):
            await mine.pull(qp, mine.remote)
        with pytest.raises(TypeError, match="lend a TensorSet"):
            await a.lend(region)
    with pytest.raises(ValueError, match="Rails have none once closed"):
        await tensors.register(a.devices, arrays())


def test_blocking():
    source, target = arrays(6), arrays()
    with (
        sync.tensors.listen_rails(hosts(2), 0) as listener,
        sync.tensors.connect_rails(listener.hosts, listener.port) as a,
        listener.accept() as b,
        sync.tensors.register(a.devices, source, access=Access.REMOTE_READ) as mine,
        sync.tensors.register(b.devices, target) as theirs,
        a.lend(mine) as lease,
    ):
        assert isinstance(a.devices[0], sync.Device)
        a.send(lease.remote.to_bytes())
        theirs.pull(b, RemoteTensorSet.from_bytes(next(b)))
    assert are_equal(source, target)
