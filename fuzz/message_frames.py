"""Fuzz the message protocol and its handshake: `python fuzz/message_frames.py -max_total_time=60`.

The input is a peer's frames, mixed with what an application does. The protocol may end, but must
raise nothing, and hold no more than its window.
"""

import sys
from contextlib import suppress

import atheris
import from_source  # noqa: F401

with atheris.instrument_imports(include=["aiordma._pipe"]):
    from aiordma import RemoteRegion
    from aiordma._pipe import wire
    from aiordma._pipe.handshake import Handshake, Refused, check_greeting
    from aiordma._pipe.protocol import LongMessage, Protocol

TERMS = wire.RecvLimits(window=8, slot_bytes=256, max_size=40, features=wire.ALL_FEATURES)


class Nowhere:
    widest_frame = 1000

    def push(self, *_: object) -> None:
        pass

    has_room = widen = push


def some_frame(data: atheris.FuzzedDataProvider) -> bytes:
    small = data.ConsumeIntInRange
    kind = small(0, 14)
    body = data.ConsumeBytes(small(0, 24))
    if kind == wire.BEGIN and small(0, 7):
        body = wire.SIZE.pack(small(0, 44)) + body[:4]
    elif kind == wire.OFFER and small(0, 7):
        body = RemoteRegion(addr=0, length=small(0, 12), rkey=0).to_bytes()
    return bytes([kind, max(small(-6, 3), 0)]) + body if kind else body


def take(protocol: Protocol, reading: LongMessage | None, nbytes: int) -> LongMessage | None:
    """One step of a receiver. Gives the message whose offer it is now reading."""
    if reading is not None:
        protocol.end_read(reading)
        message = reading
    elif not protocol.inbox:
        return None
    elif isinstance(message := protocol.inbox[0], bytes):
        assert len(protocol.take_whole()) <= TERMS.max_size
        return None
    elif message.parts and isinstance(message.parts[0], RemoteRegion):
        message.is_being_read = True
        return message
    if message.parts and not message.is_dropped:
        protocol.take_bytes(message, min(nbytes, len(message.parts[0])))
        assert message.taken <= message.size <= TERMS.max_size
    return None


def play_protocol(data: atheris.FuzzedDataProvider) -> None:
    endings: list[object] = []
    protocol = Protocol(
        TERMS,
        TERMS,
        Nowhere(),
        on_arrival=lambda: None,
        on_room=lambda: None,
        on_end=endings.append,
        on_audit=lambda: None,
    )
    reading = None
    while data.remaining_bytes():
        step = data.ConsumeIntInRange(0, 7)
        if step < 4:
            protocol.receive(some_frame(data))
        elif step < 7:
            reading = take(protocol, reading, data.ConsumeIntInRange(1, 30))
        elif protocol.may_send_part():
            protocol.send_offer(RemoteRegion(addr=0, length=1, rkey=0))
        held = sum(1 if isinstance(one, bytes) else len(one.parts) for one in protocol.inbox)
        assert held <= TERMS.window
        assert 0 <= protocol.credits <= TERMS.window or protocol.has_ended
        assert len(endings) == protocol.has_ended
        if protocol.has_ended:  # what is left must need nothing of the peer
            for one in protocol.inbox:
                if isinstance(one, LongMessage):
                    assert all(isinstance(part, memoryview) for part in one.parts)
                    assert one.taken + sum(map(len, one.parts)) == one.size


def play_handshake(data: atheris.FuzzedDataProvider) -> None:
    with suppress(Refused):
        check_greeting(data.ConsumeBytes(data.ConsumeIntInRange(0, 30)), "messages")
    handshake = Handshake(lambda _: None, TERMS, b"key", is_client=data.ConsumeBool())
    with suppress(Refused):
        while data.remaining_bytes():
            assert handshake.receive(data.ConsumeBytes(data.ConsumeIntInRange(0, 60))) is None


def test_one_input(raw: bytes) -> None:
    play_protocol(atheris.FuzzedDataProvider(raw))
    play_handshake(atheris.FuzzedDataProvider(raw))


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
