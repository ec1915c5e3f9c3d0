"""Two ends of the rails protocol, on wires that hold each packet for as long as the test likes.

A QP's death is silent, and what it had sent stays on its way. A write completes before it lands, as
on iWARP. Only a destroyed QP refuses a packet.
"""

import random
import struct
from collections import deque
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiordma import ConnectionLostError, LeaseEndedError, PeerClosedError, RdmaError
from aiordma.tensors._rails import schedule, stream
from aiordma.tensors._rails.schedule import Part, Rail, Transfer
from aiordma.tensors._rails.session import Session

pytestmark = pytest.mark.soft
UNIT = schedule.SMALLEST_SLICE


class Wire(Rail):
    """One end of a rail, and what it has sent."""

    def __init__(self, session, number):
        super().__init__(number, 1)
        self.session, self.peer = session, None
        self.packets, self.slices = deque(), deque()
        self.is_attached = self.is_broken = self.is_destroyed = False

    def send(self, frame):
        if not self.is_broken:
            self.packets.append(frame)

    def destroy(self):
        self.is_broken = True

    def steps(self):
        """What can happen next."""
        if not self.is_attached:
            yield self.attach
        if self.packets and self.peer.is_attached:
            yield self.deliver
        if self.slices:
            yield self.complete
        if self.is_broken and self.is_attached and not self.is_destroyed:
            yield self.finish_destroying

    def attach(self):
        self.is_attached = True
        if self.session.can_attach(self.number):
            self.session.attach(self)
        else:
            self.is_broken = self.is_destroyed = True

    def deliver(self):
        packet = self.packets.popleft()
        if self.peer.is_destroyed:
            return
        if isinstance(packet, bytes):
            self.peer.session.receive(self.peer, packet)
        else:
            packet.part.land(packet)

    def complete(self):
        piece = self.slices.popleft()
        if not piece.transfer.is_push:
            self.is_broken |= self.peer.is_destroyed
            if not self.is_broken:
                piece.part.land(piece)
        piece.on_done(not self.is_broken)

    def finish_destroying(self):
        self.is_destroyed = True
        self.session.on_destroyed(self, f"wire {self.number} broke")


class Memory(Part):
    def __init__(self, units, distances=None, keeps_near=False):
        super().__init__(units * UNIT, keeps_near)
        self.missing = set(range(units))
        self.distances = distances
        self.is_reused = lambda: False
        self.rails = []

    def distance(self, rail):
        return self.distances[rail.slot] if self.distances else 0

    def post(self, piece, most):
        if piece.rail.is_broken:
            return 0
        piece.rail.slices.append(piece)
        if piece.transfer.is_push:
            piece.rail.packets.append(piece)
        self.rails.append(piece.rail.slot)
        return min(most // UNIT, 2) * UNIT

    def land(self, piece):
        assert not self.is_reused(), "a late write"
        self.missing -= set(range(piece.start // UNIT, (piece.start + piece.nbytes) // UNIT))


def new_session(max_size=1 << 20):
    session = Session(
        max_size, causes=lambda: "Causes.", on_change=lambda: None, on_fenced=lambda _: None
    )
    session.said, session.heard = [], []
    return session


class World:
    def __init__(self, rails):
        self.ends = new_session(), new_session()
        self.wires, self.transfers, self.leases = [], [], []
        self.recalled, self.over = set(), set()
        for _ in range(rails):
            self.join()
        self.run()

    def join(self):
        pair = [Wire(end, len(self.wires) // 2) for end in self.ends]
        pair[0].peer, pair[1].peer = pair[::-1]
        pair[1].attach()  # the server's handshake ends first
        self.wires += pair

    def steps(self):
        return [step for wire in self.wires for step in wire.steps()]

    def run(self):
        while steps := self.steps():
            for step in steps:
                step()

    def start(self, side, memory, is_push, is_lent=False):
        end, lender, lease = self.ends[side], self.ends[1 - side], None
        if end.is_ending or lender.is_ending:
            return None
        if is_lent:
            lease = lender.lender.begin(lambda: self.over.add(memory))
            self.leases.append((lender, lease[0], memory))
        transfer = Transfer([memory], is_push, lease, lambda: check_end())
        # Once every rail is gone there is no way to fence, so only a lease protects the memory.
        memory.is_reused = lambda: memory in self.over or (transfer.is_over and not end.error)

        def check_end():
            assert not (transfer.is_over and transfer.error is None and memory.missing)

        end.scheduler.start(transfer)
        self.transfers.append((end, transfer))
        return transfer

    def act(self, chance):
        side = chance.randrange(2)
        end, roll = self.ends[side], chance.random()
        if roll < 0.25:
            is_push, is_lent = chance.random() < 0.7, chance.random() < 0.5
            self.start(side, Memory(chance.randrange(20)), is_push, is_lent)
        elif roll < 0.45 and not end.is_ending:
            end.said.append(chance.randbytes(chance.choice([0, 5, 5, 70_000])))
            end.send(end.said[-1])
        elif roll < 0.6 and (message := end.take()) is not None:
            end.heard.append(message)
        elif 0.6 < roll < 0.65 and self.transfers:
            end, transfer = chance.choice(self.transfers[-3:])
            end.scheduler.stop(transfer, RdmaError("cancelled"))
        elif 0.65 < roll < 0.75 and self.leases:
            lender, slot, memory = self.leases.pop()
            if memory not in self.over:
                self.recalled.add(memory)
                lender.lender.recall(slot)
        elif 0.75 < roll < 0.87:
            chance.choice(self.wires[-8:]).is_broken = True
        elif roll > 0.87:
            self.join()

    def finish(self):
        """Each end notices at last which of its peer's QPs are gone, as by its keepalive."""
        while True:
            self.run()
            busy = [end for end in self.ends if end.messages.inbox]
            for end in busy:
                end.heard += iter(end.take, None)
            unnoticed = [w for w in self.wires if w.peer.is_destroyed and not w.is_broken]
            for wire in unnoticed:
                wire.is_broken = True
            if not (busy or unnoticed):
                return


@settings(max_examples=150, deadline=None, database=None)
@given(st.integers(0, 1 << 32), st.integers(1, 4))
def test_no_write_is_late_and_every_message_arrives_once_in_order(seed, rails):
    play(seed, rails)


@mock.patch.multiple(stream, WINDOW=4, ACK_EVERY=2)
@mock.patch.object(schedule, "SLICES_PER_FLUSH", 3)
def play(seed, rails):
    chance, world = random.Random(seed), World(rails)
    speeds = {}
    for _ in range(400):
        if chance.random() < 0.15 or not (steps := world.steps()):
            world.act(chance)
            continue
        for step in steps:  # some wires hold their packets for very long
            speeds.setdefault(step, chance.choice([1, 1, 0.2, 0.01]))
        chance.choices(steps, [speeds[step] for step in steps])[0]()
    world.finish()

    has_survived = not any(end.error for end in world.ends)
    for end, peer in world.ends, world.ends[::-1]:
        assert end.heard == (peer.said if has_survived else peer.said[: len(end.heard)])
        assert has_survived or "every rail is down" in str(end.error)
        assert not end.scheduler.stragglers
        assert not end._unfenced
    assert world.recalled <= world.over
    for _, transfer in world.transfers:
        assert transfer.is_over
        if has_survived and transfer.error is not None:
            assert isinstance(transfer.error, LeaseEndedError) or str(transfer.error) == "cancelled"
    return has_survived


def test_a_push_does_not_end_until_the_target_has_fenced_the_dead_rail():
    world = World(2)
    dead, target, live, _ = world.wires
    transfer = world.start(0, memory := Memory(4), is_push=True)
    delayed, dead.packets = dead.packets, deque()
    dead.is_broken = True
    dead.finish_destroying()
    while not target.is_broken:
        live.deliver()
    while steps := [step for step in world.steps() if step != target.finish_destroying]:
        steps[0]()
    assert not transfer.is_over
    world.run()
    assert (transfer.is_over, transfer.error, memory.missing) == (True, None, set())
    assert any(not isinstance(packet, bytes) for packet in delayed)
    dead.packets = delayed
    world.run()  # they find the QP destroyed; `land` would fail


def test_a_lost_slice_is_not_posted_again_under_a_lease_that_has_ended():
    world = World(2)
    transfer = world.start(0, memory := Memory(2), is_push=True, is_lent=True)
    posted, (lender, slot, _) = list(memory.rails), world.leases[0]
    lender.lender.recall(slot)
    world.wires[1].deliver()
    world.wires[2].packets.clear()
    world.wires[2].is_broken = True
    world.run()
    assert (type(transfer.error), memory.rails, world.over) == (LeaseEndedError, posted, {memory})


def test_a_slow_rail_takes_less():
    world = World(2)
    transfer = world.start(0, memory := Memory(400), is_push=False)
    while not transfer.is_over:
        for wire in [world.wires[0]] * 4 + [world.wires[2]]:
            if wire.slices:
                wire.complete()
    assert 3.5 < memory.rails.count(0) / memory.rails.count(1) < 4.5


def test_each_rail_takes_the_nearest_memory_first_and_then_helps():
    world = World(2)
    near_0, near_1 = Memory(8, [3, 4]), Memory(40, [4, 3])
    world.ends[0].scheduler.start(Transfer([near_1, near_0], False, None, lambda: None))
    world.run()
    assert set(near_0.rails) == {0}
    assert near_1.rails[:4] == [1] * 4
    assert 0 in near_1.rails


def test_a_gpus_memory_keeps_to_its_nearest_rail_while_that_is_up():
    world = World(3)
    transfer = world.start(0, memory := Memory(20, [4, 0, 2], keeps_near=True), is_push=True)
    world.wires[2].complete()
    assert set(memory.rails) == {1}
    world.wires[2].is_broken = True
    world.run()
    assert (set(memory.rails), transfer.is_over, memory.missing) == ({1, 2}, True, set())


# Version 1, from docs/protocol.md.
RAIL = bytes.fromhex("02 0000000000000001 0000000000100000")


def item(number, place, kind, body=b""):
    return struct.pack("!BBQB", 5, number, place, kind) + body


def ack(number, received, taken):
    return struct.pack("!BBQQ", 6, number, received, taken)


def fed(*frames, rails=1):
    session = new_session()
    wires = [Wire(session, number) for number in range(rails)]
    for wire in wires:
        wire.attach()
    for frame in frames:
        session.receive(wires[0], frame)
    for wire in wires:
        if wire.is_broken:
            wire.finish_destroying()
    return session, list(wires[0].packets)


def test_version_1():
    part, down = item(0, 0, 1, b"a" * 32768), item(1, 0, 3, (1).to_bytes(8) + b"why\n")
    recall = item(1, 1, 15, bytes(11) + b"\1")
    session, sent = fed(RAIL, b"\3", part, part, item(0, 1, 2, b"b"), down, recall, rails=2)
    assert session.take() == b"a" * 32768 + b"b"
    cause = (1).to_bytes(8) + b"the peer gave it up, saying 'why\\n'"
    assert sent == [RAIL, b"\4", item(1, 0, 16), item(1, 1, 3, cause)]
    session, sent = fed(RAIL, item(1, 0, 4, b"\0"))
    assert (type(session.error), sent) == (PeerClosedError, [RAIL, ack(1, 1, 1)])


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        ([b"\3"], "wrong frame"),
        ([RAIL[:-1]], "wrong frame"),
        ([RAIL, b""], "cut short"),
        ([RAIL, RAIL], "unknown kind"),
        ([RAIL, b"\4"], "flush that it had not been sent"),
        ([RAIL, item(0, 0, 2)[:-1]], "cut short"),
        ([RAIL, item(2, 0, 2)], "unknown stream"),
        ([RAIL, item(0, 1, 2)], "out of order"),
        ([RAIL, *(item(0, n, 2) for n in range(129))], "past the window"),
        ([RAIL, item(0, 0, 1, b"short")], "malformed message"),
        ([RAIL, *(item(0, n, 1, bytes(32768)) for n in range(33))], "past max_size"),
        ([RAIL, ack(0, 1, 0)], "had not been sent"),
        ([RAIL, item(1, 0, 3, b"short")], "control item"),
        ([RAIL, item(1, 0, 16)], "had not been recalled"),
        ([RAIL, *(item(1, n, 15, bytes(12)) for n in range(700))], "does not acknowledge"),
    ],
)
def test_a_peer_that_breaks_the_protocol_ends_the_link(frames, text):
    session, _ = fed(*frames, rails=2)
    assert isinstance(session.error, ConnectionLostError)
    assert text in str(session.error)


@settings(max_examples=100, deadline=None, database=None)
@given(
    st.lists(
        st.binary(max_size=30)
        | st.builds(item, *[st.integers(0, 1)] * 2, st.integers(0, 17), st.binary(max_size=13))
        | st.builds(ack, *[st.integers(0, 2)] * 3)
    )
)
def test_any_frames_raise_nothing_and_stay_text(frames):
    session, _ = fed(RAIL, *frames, rails=2)
    assert str(session.error).isprintable()
