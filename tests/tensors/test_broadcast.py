"""One sender's tensors to many receivers."""

import signal
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import numpy as np
import pytest
from helpers import PYTHON, ROOT, child, read_line, until

import aiordma
from aiordma import Access, messages, sync, tensors
from aiordma._pipe import dial
from aiordma.tensors._broadcast import pieces, wire

pytestmark = pytest.mark.anyio

PIECE = 4096
READABLE = Access.REMOTE_READ


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST_PIECE", PIECE)
    monkeypatch.setattr(pieces, "LARGEST_PIECE", PIECE)


@pytest.fixture
def group(rdma_device):
    """`async with group(count) as (sender, receivers)`. They are named "0", "1" and so on."""

    @asynccontextmanager
    async def joined(count, relay_keepalive=60):
        options = {"relay_keepalive": relay_keepalive}
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            sender = await enter(tensors.listen_broadcast("127.0.0.1", 0))
            yield (
                sender,
                [
                    await enter(
                        tensors.connect_broadcast(sender.host, sender.port, name=str(n), **options)
                    )
                    for n in range(count)
                ],
            )

    return joined


@pytest.fixture
def gate(monkeypatch):
    """Holds every pull past each receiver's first `free` until it opens, and records them all."""
    pull = tensors.TensorSet.pull
    gate = SimpleNamespace(free=2, opened=anyio.Event(), pulls={})

    async def gated(self, pipe, theirs):
        mine = gate.pulls.setdefault(self.device, [])
        mine.append(pipe)
        if len(mine) > gate.free:
            await gate.opened.wait()
        await pull(self, pipe, theirs)

    async def until_held(*receivers):
        await until(lambda: all(len(gate.pulls.get(r.device, ())) > gate.free for r in receivers))

    gate.until_held = until_held
    monkeypatch.setattr(tensors.TensorSet, "pull", gated)
    return gate


def model(seed):
    random = np.random.default_rng(seed)
    shapes = {"rows": (40, 100), "wide": (1, 2, 3000), "scalar": (), "empty": (0, 3), "bias": (9,)}
    return {name: np.array(random.random(shape), np.float32) for name, shape in shapes.items()}


def assert_equal(mine, theirs):
    for name, array in theirs.items():
        np.testing.assert_array_equal(mine[name], array)


async def send(sender, arrays, results, **options):
    async with tensors.register(sender.device, arrays, access=READABLE) as mine:
        results.append(await sender.send(mine, **options))


async def receive(receiver, arrays, expected=None, relay=True):
    async with tensors.register(receiver.device, arrays, access=READABLE) as mine:
        note = await receiver.recv(mine, relay=relay)
    if expected is not None:
        assert_equal(arrays, expected)
    return note


async def send_to_all(sender, receivers, seed):
    results = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, sender, model(seed), results)
        for receiver in receivers:
            tasks.start_soon(receive, receiver, model(100), model(seed))
    assert results[0].received == tuple(receiver.name for receiver in receivers)
    assert not results[0].failed


async def test_each_reads_from_the_one_before_and_every_byte_once(group, gate):
    results, gate.free = [], 0
    async with group(3) as (sender, receivers):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, sender, model(1), results)
            for receiver in receivers:
                tasks.start_soon(receive, receiver, model(2), model(1))
                await until(lambda receiver=receiver: receiver._round and receiver._round.pipe)
            await until(lambda: all(one._relay.feed._followers for one in receivers[:2]))
            gate.opened.set()
        assert results[0] == tensors.BroadcastResult(received=("0", "1", "2"), failed={})
        used = [set(gate.pulls[receiver.device]) for receiver in receivers]
        nbytes = sum(array.nbytes for array in model(1).values())
        assert [[pipe.counters()["bytes_read"] for pipe in one] for one in used] == [[nbytes]] * 3
        first, second, third = (one.pop() for one in used)
        assert first.peer.port == sender.port
        assert second.peer.port in {pipe.local.port for pipe in receivers[0]._served}
        assert third.peer.port in {pipe.local.port for pipe in receivers[1]._served}


@pytest.mark.one_loop
async def test_rounds_with_other_layouts_a_note_and_a_late_receiver(group):
    async with group(2) as (sender, receivers):
        await send_to_all(sender, receivers, 1)
        async with (
            tensors.connect_broadcast(sender.host, sender.port) as late,
            anyio.create_task_group() as tasks,
        ):
            await sender.wait_for_receivers(3)
            assert sender.receivers == ("0", "1", late.name)
            tasks.start_soon(lambda: send(sender, model(2), [], note=b"step 2"))
            tasks.start_soon(receive, receivers[0], dict(reversed(model(0).items())), model(2))
            tasks.start_soon(receive, receivers[1], model(0), model(2), False)
            offer = await late.next_offer()
            assert offer.note == b"step 2"
            made = {
                name: np.zeros((*shape, 2), offer.dtypes[name])[..., 0]
                if name == "bias"
                else np.zeros(shape, offer.dtypes[name])
                for name, shape in offer.shapes.items()
            }
            assert await receive(late, made, model(2)) == b"step 2"


@pytest.mark.one_loop
async def test_nobody_or_nothing(group):
    results = []
    async with group(0) as (sender, _):
        await send(sender, model(1), results)
    async with group(1) as (sender, [receiver]), anyio.create_task_group() as tasks:
        tasks.start_soon(send, sender, {}, results)
        await receive(receiver, {})
    assert [result.received for result in results] == [(), ("0",)]


@pytest.mark.parametrize("how", ["abort", "cancel"])
async def test_a_receiver_that_fails_midway_is_passed_over(group, gate, how):
    results, scope = [], anyio.CancelScope()

    async def doomed(receiver):
        with scope, pytest.raises(aiordma.ClosedError):
            await receive(receiver, model(0))

    async with group(3) as (sender, (first, victim, last)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, sender, model(1), results)
            gate.free = 4
            tasks.start_soon(receive, first, model(0), model(1))
            await gate.until_held(first)
            tasks.start_soon(doomed, victim)
            await until(lambda: victim._relay.feed and victim._relay.feed.have == 4)
            tasks.start_soon(receive, last, model(0), model(1))
            await until(lambda: last._relay.feed and last._relay.feed.have == 4)
            [address_of_first] = victim._follower.pipes
            {"abort": victim.abort, "cancel": scope.cancel}[how]()
            await until(lambda: address_of_first in last._follower.pipes)
            gate.opened.set()
        assert results[0].received == ("0", "2")
        assert {"abort": "lost", "cancel": "cancelled"}[how] in results[0].failed["1"]
        # It went on from where it was.
        assert len(gate.pulls[last.device]) == len(gate.pulls[first.device])
        await send_to_all(sender, [first, victim, last] if how == "cancel" else [first, last], 2)


@pytest.mark.one_loop
@pytest.mark.one_guest
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
async def test_a_process_that_dies_or_hangs_stalls_no_other(group, fate):
    data, results = np.arange(20 * PIECE).astype(np.uint8) | 1, []
    program = ROOT / "tests/tensors/broadcast_worker.py"
    async with (
        group(1, relay_keepalive=0.5 if fate == "SIGSTOP" else 60) as (sender, [survivor]),
        child(*PYTHON, program, sender.host, sender.port, len(data), fate) as victim,
        anyio.create_task_group() as tasks,
    ):
        await sender.wait_for_receivers(2)
        tasks.start_soon(send, sender, [data], results)
        assert await read_line(victim) == "begun"
        async with anyio.create_task_group() as receiving:
            receiving.start_soon(receive, survivor, {"0": np.zeros_like(data)}, {"0": data})
        if fate == "SIGSTOP":
            assert not results
            victim.send_signal(signal.SIGKILL)
    assert results[0].received == ("0",)
    assert "lost" in results[0].failed["victim"]


async def test_a_timeout_names_those_that_are_late_and_the_next_send_works(group):
    async with group(2) as (sender, receivers):
        await send(sender, model(1), results := [], timeout=0.01)
        assert results[0].received == ()
        assert results[0].failed == dict.fromkeys("01", "it did not call recv within 0.01 s")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(send, sender, model(2), results, note=b"next", timeout=600))
            await until(lambda: all(one._round and one._round.offer.note for one in receivers))
            for receiver in receivers:
                tasks.start_soon(receive, receiver, model(0), model(2))
        assert results[1].received == ("0", "1")


async def test_a_cancelled_send_is_withdrawn_and_the_next_works(group, gate):
    async def interrupted(receiver):
        with pytest.raises(aiordma.RdmaError, match="withdrawn"):
            await receive(receiver, model(0))

    async with group(3) as (sender, receivers):
        async with anyio.create_task_group() as tasks:
            async with anyio.create_task_group() as sending:
                sending.start_soon(send, sender, model(1), [])
                for receiver in receivers[:2]:  # the third never begins
                    tasks.start_soon(interrupted, receiver)
                await until(lambda: any(len(one) > gate.free for one in gate.pulls.values()))
                await until(
                    lambda: all(one._round and one._round.is_taken for one in receivers[:2])
                )
                sending.cancel_scope.cancel()
            await until(lambda: all(one._round and one._round.has_ended for one in receivers))
            gate.opened.set()
        await send_to_all(sender, receivers, 2)


@pytest.mark.one_loop
async def test_the_senders_end_reaches_its_receivers(group, gate):
    async with group(1) as (sender, [receiver]):
        await sender.aclose()
        with pytest.raises(aiordma.PeerClosedError):
            await receiver.next_offer()

    async def aborted():
        with pytest.raises(aiordma.ClosedError):
            await send(sender, model(1), [])

    async def orphaned():
        with pytest.raises(aiordma.ConnectionLostError):
            await receive(receiver, model(0))

    async with group(1) as (sender, [receiver]), anyio.create_task_group() as tasks:
        tasks.start_soon(aborted)
        tasks.start_soon(orphaned)
        await gate.until_held(receiver)
        sender.abort()
        await until(lambda: receiver._round.has_ended)
        gate.opened.set()


@pytest.mark.one_loop
async def test_mistakes_are_named_and_lose_nothing(group, rdma_device):
    wrong = {
        "this set has no tensor named 'rows'": {"bias": model(0)["bias"]},
        "the sender's set has no tensor named 'more'": model(0) | {"more": np.zeros(1)},
        r"'bias' has the shape \(8,\) here": model(0) | {"bias": np.zeros(8, np.float32)},
        "'bias' has the dtype 'float64' here": model(0) | {"bias": np.zeros(9)},
    }
    async with group(1) as (sender, [receiver]), anyio.create_task_group() as tasks:
        for end, move in (sender, sender.send), (receiver, receiver.recv):
            with pytest.raises(TypeError, match="expected a TensorSet"):
                await move(model(0))
            for device, fault in (end.device, "REMOTE_READ"), (rdma_device, "another Device"):
                async with tensors.register(device, model(0)) as mine:
                    with pytest.raises(ValueError, match=fault):
                        await move(mine)
        with pytest.raises(ValueError, match="a note has at most"):
            await send(sender, model(1), [], note=bytes(wire.MAX_NOTE + 1))
        with pytest.raises(aiordma.ConnectError, match="named '0' already"):
            await tensors.connect_broadcast(sender.host, sender.port, name="0")
        with pytest.raises(aiordma.ConnectError, match="broadcast"):
            await messages.connect(sender.host, sender.port)
        tasks.start_soon(send, sender, model(1), [])
        for fault, arrays in wrong.items():
            with pytest.raises(ValueError, match=fault):
                await receive(receiver, arrays)
        await receive(receiver, model(0), model(1))


@pytest.mark.one_loop
async def test_the_secret_guards_the_sender_and_the_relays(rdma_device):
    async with (
        tensors.listen_broadcast("127.0.0.1", 0, secret="key") as sender,
        tensors.connect_broadcast(sender.host, sender.port, secret="key") as receiver,
    ):
        for port in sender.port, receiver.name.rpartition(":")[2]:
            with pytest.raises(aiordma.ConnectError, match="secret"):
                await tensors.connect_broadcast(sender.host, port, secret="guess")


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.parametrize("data", [b"\xc1", wire.encode(wire.Have(1))])
async def test_a_faulty_peer_loses_only_its_own_connection(group, data):
    async with group(1) as (sender, receivers):
        pipe = await dial(sender.host, sender.port, None, None, wire.settings_for({}))
        await pipe.send(data)
        with pytest.raises(aiordma.ConnectionLostError):
            await pipe.recv()
        pipe.abort()
        await send_to_all(sender, receivers, 1)


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.parametrize("shape", [(1000,), (3, 1, 1500), (2, 700, 3), (1025,), (5, 5)])
async def test_pieces_cover_each_element_once_within_the_limit(rdma_device, shape):
    arrays = {name: np.zeros(shape, np.float32) for name in "abcde"}
    async with tensors.register(rdma_device, arrays) as mine:
        for piece in pieces.cut(mine, PIECE):
            assert piece.of(mine).nbytes <= PIECE
            for name in piece.names:
                arrays[name][tuple(slice(at, at + size) for _, at, size in piece.cuts)] += 1
    assert all((array == 1).all() for array in arrays.values())


@pytest.mark.soft
@pytest.mark.one_loop
async def test_a_blocking_receiver(group):
    def work(host, port):
        arrays = model(0)
        with (
            sync.tensors.connect_broadcast(host, port) as receiver,
            sync.tensors.register(receiver.device, arrays, access=READABLE) as mine,
        ):
            receiver.recv(mine)
        assert_equal(arrays, model(1))

    async with group(0) as (sender, _), anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, work, sender.host, sender.port)
        await sender.wait_for_receivers(1)
        await send(sender, model(1), results := [])
    assert len(results[0].received) == 1
