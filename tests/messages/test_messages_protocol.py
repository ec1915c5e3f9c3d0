"""The state machines, with no loop and no device."""

from collections import deque

import pytest
from by_hand import begin, frame
from hypothesis import given, settings
from hypothesis import strategies as st

from aiordma import RemoteRegion
from aiordma._engine import Gather
from aiordma._pipe import wire
from aiordma._pipe.handshake import MAGIC, Handshake, Refused, check_greeting
from aiordma._pipe.keepalive import TICKS_PER_KEEPALIVE, Keepalive, Verdict
from aiordma._pipe.protocol import LongMessage, Protocol

pytestmark = pytest.mark.soft

TERMS = wire.RecvLimits(wire.WINDOW, wire.SLOT_BYTES, 1 << 30)
PAID = (wire.WHOLE, wire.BEGIN, wire.PART, wire.OFFER, wire.WITHDRAW)
BOUNDS = {wire.CREDIT: 2, wire.RELEASE: wire.MAX_OFFERS, wire.PING: 1, wire.PONG: 1, wire.WIDEN: 1}


class End:
    """An application that sends numbered messages and takes them, one small step at a time."""

    def __init__(self, window, max_size=100):
        terms = wire.RecvLimits(window, wire.MIN_SLOT_BYTES, max_size, wire.ALL_FEATURES)
        self.wire, self.endings = deque(), []
        self.protocol = Protocol(
            terms,
            terms,
            self,
            on_arrival=lambda: None,
            on_room=lambda: None,
            on_end=self.endings.append,
            on_audit=lambda: None,
        )
        self.number = self.left = 0
        self.is_long = False
        self.must_arrive, self.got, self.reading = [], [], None

    # The protocol's outlet.

    widest_frame = 1000

    def push(self, head, rest=None, nbytes=0):
        self.wire.append(head + rest.take(nbytes) if nbytes else head)

    def has_room(self, frames, nbytes):
        return self.number % 2 == 0

    def widen(self, on_wide):
        on_wide(self.widest_frame)

    # The application.

    def is_free(self):
        if self.is_long and not self.left and not self.protocol.offers_out:
            self.is_long = False
            self.must_arrive.append(self.number)
        return not (self.is_long or self.protocol.offers_out)

    def whole(self):
        if self.is_free() and self.protocol.credits:
            self.number += 1
            self.must_arrive.append(self.number)
            self.protocol.send_whole(self.number.to_bytes(2))

    def copy(self):
        data = Gather([(self.number + 1).to_bytes(2), bytes(self.number * 97 % 3000)])
        if self.is_free() and self.protocol.try_send_copy(data):
            self.number += 1
            self.must_arrive.append(self.number)

    def begin(self):
        if self.is_free() and self.protocol.may_send_part():
            self.number += 1
            self.is_long, self.left = True, 1 + self.number % 9
            self.protocol.send_begin(2 + self.left, Gather([self.number.to_bytes(2)]))

    def part(self):
        if self.left and self.protocol.may_send_part():
            self.left -= 1
            self.protocol.send_parts(Gather([b"x"]))

    def offer(self):
        protocol = self.protocol
        if self.left and protocol.may_send_part() and protocol.offers_out < wire.MAX_OFFERS:
            self.left -= 1
            protocol.send_offer(RemoteRegion(addr=0, length=1, rkey=0))

    def withdraw(self):
        if self.is_long:
            self.is_long, self.left = False, 0
            self.protocol.send_withdraw()

    def ping(self):
        self.protocol.send_ping()

    def take(self):
        protocol = self.protocol
        if message := self.reading:
            self.reading = None
            protocol.end_read(message)
        elif not protocol.inbox:
            return
        elif not isinstance(message := protocol.inbox[0], LongMessage):
            self.got.append(int.from_bytes(protocol.take_whole()[:2]))
            return
        elif message.is_fully_copied and not message.taken:
            self.got.append(int.from_bytes(protocol.take_joined(message)[:2]))
            return
        elif protocol.should_await_all_parts(message):
            return
        elif message.parts and isinstance(message.parts[0], RemoteRegion):
            message.is_being_read, self.reading = True, message
            return
        if message.parts and not message.is_dropped:
            if not message.taken:
                self.taking = int.from_bytes(message.parts[0][:2])
            protocol.take_bytes(message, len(message.parts[0]))
            if message.taken == message.size:
                self.got.append(self.taking)


STEPS = ["whole", "copy", "begin", "part", "offer", "withdraw", "ping", "take", "deliver"]


@settings(max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from([wire.MIN_WINDOW, 5, 9, wire.WINDOW]),
    st.lists(st.tuples(st.booleans(), st.sampled_from(STEPS), st.integers(1, 50)), min_size=30),
)
def test_any_conversation_stays_within_the_ring_and_finishes(window, steps):
    ends = End(window, 4000), End(window, 4000)

    def step(index, name):
        end, other = ends[index], ends[not index]
        if name != "deliver":
            getattr(end, name)()
        elif end.wire:
            other.protocol.receive(end.wire.popleft())
        for one in ends:
            kinds = bytes([sent[0] for sent in one.wire])
            assert sum(map(kinds.count, PAID)) <= window
            assert all(kinds.count(kind) <= bound for kind, bound in BOUNDS.items())
            assert one.protocol.credits >= 0
            assert not one.endings

    for index, name, times in steps:
        for _ in range(times):
            step(index, name)
    for _ in range(3 * window + 40):
        for index in (0, 1):
            for name in ("part", "deliver", "take"):
                step(index, name)
    for end, other in (ends, ends[::-1]):
        assert end.is_free()
        assert end.protocol.may_send_part()
        assert end.protocol.credits + other.protocol._owed == window
        assert other.got == sorted(set(other.got))
        assert set(other.got) >= set(end.must_arrive)


def test_the_reserved_slots_hold_every_unpaid_frame():
    once_each = (wire.CLOSE, wire.HELLO, wire.PROOF, wire.REFUSE)
    assert sum(BOUNDS.values()) + len(once_each) <= wire.RESERVED_SLOTS


def offer(length):
    return frame(wire.OFFER, RemoteRegion(addr=0, length=length, rkey=0).to_bytes())


FRAMES = st.one_of(
    st.binary(max_size=12),
    st.builds(frame, st.integers(1, 9), st.binary(max_size=3)),
    st.builds(begin, st.integers(0, 12), st.binary(max_size=3)),
    st.builds(offer, st.integers(0, 4)),
    st.none(),
)


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(FRAMES, max_size=30))
def test_no_frames_raise_or_overfill_the_inbox(frames):
    end = End(6)
    for one in frames:
        end.take() if one is None else end.protocol.receive(one)
        inbox = end.protocol.inbox
        assert sum(len(m.parts) if isinstance(m, LongMessage) else 1 for m in inbox) <= 6
        for message in inbox:
            if isinstance(message, LongMessage):
                assert message.taken + sum(map(len, message.parts)) <= message.size <= 100
    assert len(end.endings) == end.protocol.has_ended


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        ([b"\1"], "no header"),
        ([frame(99)], "unknown kind"),
        ([frame(wire.CREDIT, credits=1)], "more credits"),
        ([frame(wire.WHOLE)] * 9, "no credit"),
        ([frame(wire.WHOLE, bytes(101))], "max_size"),
        ([begin(101)], "max_size"),
        ([frame(wire.BEGIN, b"short")], "no size"),
        ([begin(1, b"x")], "first frame"),
        ([begin(5), frame(wire.WHOLE)], "middle of another"),
        ([begin(5), offer(5), begin(5)], "middle of another"),
        ([frame(wire.PART)], "more bytes"),
        ([begin(5), frame(wire.PART, bytes(6))], "more bytes"),
        ([begin(5), offer(6)], "more bytes"),
        ([begin(5), offer(0)], "empty offer"),
        ([begin(9), *[offer(1)] * 5], "more than 4"),
        ([begin(5), frame(wire.OFFER, b"\xff" * 20)], "malformed offer"),
        ([frame(wire.RELEASE)], "not been offered"),
        ([frame(wire.WIDEN, b"\0")], "to no size"),
        ([frame(wire.WIDEN, bytes(4))] * 2, "twice"),
    ],
)
def test_each_lie_is_named(frames, text):
    end = End(8)
    for one in frames:
        assert not end.endings
        end.protocol.receive(one)
    assert text in str(end.endings[0])


def test_silence_is_death_within_the_keepalive_and_no_sooner_than_two_thirds_after_asking():
    keepalive = Keepalive(0)
    assert keepalive.tick(1) is Verdict.ALIVE  # the silence began during this tick
    verdicts = [keepalive.tick(1) for _ in range(TICKS_PER_KEEPALIVE - 1)]
    assert verdicts == [Verdict.ASK] * (2 * TICKS_PER_KEEPALIVE // 3) + [Verdict.DEAD]
    assert [keepalive.tick(2), keepalive.tick(2)] == [Verdict.ALIVE, Verdict.ASK]


def shake(secret):
    """A handshake up to the client's proof, which the server has not seen."""
    up, down = [], []
    client = Handshake(up.append, TERMS, secret, is_client=True)
    server = Handshake(down.append, TERMS, secret, is_client=False)
    assert server.receive(up[0]) is None
    assert client.receive(down[0]) is None
    return client, server, up, down


def test_a_proof_serves_once_and_for_one_role():
    client, server, up, down = shake(b"key")
    assert len(down) == 1  # the server has proved nothing yet
    assert server.receive(up[1]) == client.receive(down[1]) == TERMS

    replayed_to = Handshake([].append, TERMS, b"key", is_client=False)
    replayed_to.receive(up[0])
    with pytest.raises(Refused, match="secrets differ"):
        replayed_to.receive(up[1])

    client, _, up, _ = shake(b"key")
    with pytest.raises(Refused, match="secrets differ"):
        client.receive(up[1])


def test_a_proof_covers_the_terms():
    up, down = [], []
    client = Handshake(up.append, TERMS, b"key", is_client=True)
    server = Handshake(down.append, TERMS, b"key", is_client=False)
    server.receive(up[0][:3] + b"\x05" + up[0][4:])
    client.receive(down[0])
    with pytest.raises(Refused, match="secrets differ"):
        server.receive(up[1])


def test_versions_must_overlap():
    check_greeting(MAGIC + b"\1\5messages", "messages")
    with pytest.raises(Refused, match="versions 2 to 3"):
        check_greeting(MAGIC + b"\2\3messages", "messages")


@pytest.mark.parametrize(
    ("tail", "features"),
    [
        (b"", wire.Feature.NONE),
        (b"\xff" * 40, wire.Feature.NONE),
        (b"feat\xff", wire.Feature.NONE),
        (b"feat" + bytes(8), wire.Feature.NONE),
        (b"feat" + b"\xff" * 8 + b"more", wire.ALL_FEATURES),
    ],
)
def test_a_hello_has_the_features_that_its_tail_marks_and_we_know(tail, features):
    up = []
    Handshake(up.append, TERMS._replace(features=wire.ALL_FEATURES), None, is_client=True)
    assert up[0][48:] == b"feat" + int(wire.ALL_FEATURES).to_bytes(8)
    server = Handshake([].append, TERMS, None, is_client=False)
    assert server.receive(up[0][:48] + tail).features == features
