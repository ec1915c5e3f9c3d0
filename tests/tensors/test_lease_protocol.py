"""The lease protocol's states, with no loop and no device, and its bytes."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiordma import RemoteRegion
from aiordma._pipe import wire
from aiordma._pipe.leases import Borrower, Lender
from aiordma._pipe.protocol import Protocol

pytestmark = pytest.mark.soft


class End:
    """It lends, and writes under any lease that its peer has ever made, one step at a time.

    A write is posted, lands when its turn on the wire comes, and completes some time after that.
    """

    widest_frame = wire.MIN_SLOT_BYTES

    def __init__(self):
        terms = wire.RecvLimits(wire.MIN_WINDOW, wire.MIN_SLOT_BYTES, 100, wire.Feature.LEASES)
        self.wire, self.endings = deque(), []
        self.protocol = protocol = Protocol(
            terms,
            terms,
            self,
            on_arrival=lambda: None,
            on_room=lambda: None,
            on_end=self.endings.append,
            on_audit=lambda: None,
        )
        self.lender = Lender(protocol.send_control, 36)  # three leases to a RECALL
        protocol.control_handlers[wire.RECALL] = Borrower(
            protocol.send_control, self.drain
        ).on_recall
        protocol.control_handlers[wire.RETURNED] = self.lender.on_returned
        self.made, self.open, self.over = [], [], []
        self.ended, self.posted, self.landed, self.draining = {}, [], deque(), None
        self.is_destroyed = False

    def push(self, frame):
        self.wire.append(frame)

    def has_room(self, frames, nbytes):
        return False

    def lend(self, _):
        if not self.is_destroyed:
            lease = self.lender.begin(lambda: self.over.append(lease))
            assert lease[0] not in {slot for slot, _ in set(self.made) - set(self.over)}
            self.made.append(lease)
            self.open.append(lease)

    def recall(self, which):
        if self.open and not self.is_destroyed:
            self.lender.recall(self.open.pop(which % len(self.open))[0])

    def write(self, which):
        if self.peer.made:
            slot, serial = lease = self.peer.made[which % len(self.peer.made)]
            if serial > self.ended.get(slot, 0):
                self.posted.append(lease)
                self.wire.append(lease)
            else:
                assert lease not in self.peer.open

    def deliver(self, _):
        if self.wire and not (self.is_destroyed or self.peer.is_destroyed):
            if isinstance(item := self.wire.popleft(), bytes):
                self.peer.protocol.receive(item)
            else:
                assert item not in self.peer.over, "a write landed after its lease was over"
                self.landed.append(item)

    def complete(self, _):
        if self.landed:
            self.posted.remove(self.landed.popleft())
            self.answer_if_drained()

    def destroy(self, which):
        """As when the peer is stopped past the grace, or is dead."""
        if which == 0 and not self.is_destroyed:
            self.is_destroyed = True
            self.protocol.end()
            self.lender.on_end()
            assert sorted(self.over) == sorted(self.made)

    def drain(self, leases, then):
        self.ended.update(leases)
        self.draining = set(leases), then
        self.answer_if_drained()

    def answer_if_drained(self):
        if self.draining and self.draining[0].isdisjoint(self.posted):
            then, self.draining = self.draining[1], None
            then()


def two_ends():
    a, b = End(), End()
    a.peer, b.peer = b, a
    return a, b


STEPS = ["lend", "recall", "write", "deliver", "deliver", "complete", "destroy"]


@settings(max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.booleans(), st.sampled_from(STEPS), st.integers(0, 20), st.integers(1, 6)),
        min_size=30,
    )
)
def test_no_write_lands_late_and_every_recall_ends_within_the_reserved_slots(steps):
    ends = two_ends()
    for side, step, which, times in steps:
        for _ in range(times):
            getattr(ends[side], step)(which + (step == "destroy") * (times - 1))
            for end in ends:
                kinds = [item[0] for item in end.wire if isinstance(item, bytes)]
                assert len(kinds) == len(set(kinds)) <= 2
                assert not end.endings
    if any(end.is_destroyed for end in ends):
        return
    while any(end.wire or end.landed for end in ends):
        for end in ends:
            end.deliver(0)
            end.complete(0)
    for end in ends:
        assert sorted(end.over + end.open) == sorted(end.made)


def test_the_frames_bytes():
    a, b = two_ends()
    for step in a.lend, a.lend, a.lend, a.recall, a.recall, a.recall:
        step(0)
    assert list(a.wire) == [bytes.fromhex("0f00 00000000 0000000000000001")]
    a.deliver(0)
    assert list(b.wire) == [b"\x10\x00"]
    b.deliver(0)
    assert list(a.wire) == [
        bytes.fromhex("0f00 00000001 0000000000000002 00000002 0000000000000003")
    ]


def test_a_lent_regions_bytes():
    bare = "0102030405060708 0000000000000010 21222324"
    lease = "01 3132333435363738 00004142 5152535455565758"
    remote = RemoteRegion.from_bytes(bytes.fromhex(bare + lease))
    assert (remote.addr, remote.length, remote.rkey) == (0x0102030405060708, 16, 0x21222324)
    assert remote[:].to_bytes() == bytes.fromhex(bare + lease)
    assert remote != RemoteRegion.from_bytes(bytes.fromhex(bare))
    for malformed in "02" + lease[2:], lease[:-16] + "00" * 8:
        with pytest.raises(ValueError, match="lease is malformed"):
            RemoteRegion.from_bytes(bytes.fromhex(bare + malformed))


RECALL = "0f00 00000000 0000000000000001"


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        (["1000"], "had not been recalled"),
        (["0f00"], "malformed recall"),
        ([RECALL + "00"], "malformed recall"),
        (["0f00 00010000 0000000000000001"], "beyond the 65536"),
        ([RECALL, RECALL], "before its last recall was answered"),
        (["0200 0000000000000009", "0400" + "00" * 15 + "01" + "00" * 4 + "01" * 21], "offer"),
    ],
)
def test_a_peer_that_breaks_the_rules_is_cut_off(frames, text):
    a, b = two_ends()
    a.lend(0)
    b.write(0)
    for frame in frames:
        b.protocol.receive(bytes.fromhex(frame))
    assert text in str(b.endings[0])
