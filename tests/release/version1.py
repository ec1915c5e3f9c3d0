"""A peer that speaks version 1 of docs/protocol.md, for ever.

Do not change it to suit the product. It takes nothing from aiordma but the public QP as its wire.
It accepts all that version 1 allows, and fails an assertion at anything else.
"""

import hmac
import os
from collections import deque
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiordma

WHOLE = 0x01
BEGIN = 0x02
PART = 0x03
OFFER = 0x04
WITHDRAW = 0x05
CREDIT = 0x06
RELEASE = 0x07
PING = 0x08
PONG = 0x09
CLOSE = 0x0A
HELLO = 0x0B
PROOF = 0x0C
REFUSE = 0x0D
COSTS_A_CREDIT = WHOLE, BEGIN, PART, OFFER, WITHDRAW


class Terms(NamedTuple):
    """What an end says in its HELLO."""

    window: int = 48
    largest_frame: int = 2048
    largest_message: int = 1 << 30
    tail: bytes = b""


USUAL = Terms()


def number(data):
    return int.from_bytes(data, "big")


def greeting(service):
    return b"aiordmsg\x01\x01" + service.encode().ljust(16, b"\0")


def check_greeting(data, service):
    assert data[:8] == b"aiordmsg"
    assert data[8] <= 1 <= data[9]
    assert data[10:26] == service.encode().ljust(16, b"\0")


def frame(kind, body=b"", credits=0):
    return bytes([kind, credits]) + body


def hello(terms=USUAL, has_secret=False):
    sizes = terms.largest_frame.to_bytes(4, "big") + terms.largest_message.to_bytes(8, "big")
    return b"\x0b\x00" + bytes([has_secret, terms.window]) + sizes + os.urandom(32) + terms.tail


def parse_hello(data, has_secret):
    assert data[:3] == (b"\x0b\x00\x01" if has_secret else b"\x0b\x00\x00")
    assert len(data) >= 48
    terms = Terms(data[3], number(data[4:8]), number(data[8:16]), data[48:])
    assert terms.window >= 4
    assert terms.largest_frame >= 256
    return terms


def proof(secret, role, client_hello, server_hello):
    text = b"aiordmsg" + role + client_hello + server_hello
    return b"\x0c\x00" + hmac.digest(secret, text, "sha256")


def place(region):
    """The 20 bytes of an offer."""
    return b"".join(
        value.to_bytes(size, "big")
        for value, size in ((region.addr, 8), (len(region), 8), (region.rkey, 4))
    )


def ring(terms):
    """The options of a QP for these terms. A frame that finds no receive posted is fatal."""
    return {"recv_depth": terms.window + 16, "recv_size": terms.largest_frame, "rnr_retries": 0}


@asynccontextmanager
async def connect(host, port, service, terms=USUAL):
    """A client that has yet to shake hands."""
    async with aiordma.connect(host, port, private_data=greeting(service), **ring(terms)) as qp:
        check_greeting(qp.private_data, service)
        yield Peer(qp, terms, is_client=True)


def listen(service, terms=USUAL):
    return aiordma.listen("127.0.0.1", 0, private_data=greeting(service), **ring(terms))


@asynccontextmanager
async def accept(listener, service, terms=USUAL):
    """A server that has yet to shake hands."""
    async with listener.accept() as qp:
        check_greeting(qp.private_data, service)
        yield Peer(qp, terms, is_client=False)


class Peer:
    """One end of a message connection. It is for one task, and receives only while that waits.

    Attributes:
        theirs: The other end's terms.
        heard: The kinds that have arrived since the handshake, in order.
        credits: How many more frames this end may send.
        offers: How many of its offers are unreleased.
    """

    def __init__(self, qp, ours, *, is_client):
        self.qp = qp
        self.ours = ours
        self.is_client = is_client
        self.theirs = None
        self.heard = []
        self.credits = self.offers = 0
        self._their_credits = ours.window
        self._owed = 0
        self._is_ping_unanswered = False
        self._inbox = deque()

    async def shake_hands(self, secret=None):
        qp, ours = self.qp, hello(self.ours, secret is not None)
        if self.is_client:
            await qp.send(ours)
        theirs = await qp.recv()
        self.theirs = parse_hello(theirs, secret is not None)
        self.credits = self.theirs.window
        if not self.is_client:
            await qp.send(ours)
        if secret is None:
            return
        if self.is_client:
            await qp.send(proof(secret, b"client", ours, theirs))
            assert await qp.recv() == proof(secret, b"server", ours, theirs)
        else:
            assert await qp.recv() == proof(secret, b"client", theirs, ours)
            await qp.send(proof(secret, b"server", theirs, ours))

    # Frames.

    async def send_frame(self, kind, body=b""):
        if kind in COSTS_A_CREDIT:
            # A long message always leaves a credit for its WITHDRAW.
            await self.until(lambda: self.credits >= (1 if kind in (WHOLE, WITHDRAW) else 2))
            await self.until(lambda: kind != OFFER or self.offers < 4)
            self.credits -= 1
        self.offers += kind == OFFER
        self._is_ping_unanswered |= kind == PING
        owed, self._owed = self._owed, 0
        self._their_credits += owed
        assert 2 + len(body) <= self.theirs.largest_frame
        await self.qp.send(frame(kind, body, owed))

    async def until(self, condition):
        while not condition():
            await self._hear()

    async def _hear(self):
        assert CLOSE not in self.heard, "the other end has closed"
        data = await self.qp.recv()
        kind, credits, body = data[0], data[1], data[2:]
        assert 0x01 <= kind <= 0x0A, f"a frame of kind {kind}"
        self.heard.append(kind)
        self.credits += credits
        assert self.credits <= self.theirs.window, "more credits came back than were paid"
        if kind in COSTS_A_CREDIT:
            assert self._their_credits > 0, "a frame was sent without a credit"
            self._their_credits -= 1
            self._inbox.append((kind, body))
        elif kind == CREDIT:
            assert credits >= (self.theirs.window + 1) // 2, "a CREDIT for under half the window"
        elif kind == RELEASE:
            assert self.offers > 0, "a RELEASE of no offer"
            self.offers -= 1
        elif kind == PING:
            await self.send_frame(PONG)
        elif kind == PONG:
            assert self._is_ping_unanswered, "a PONG for no PING"
            self._is_ping_unanswered = False

    async def ping(self, body=b""):
        """On return, the other end has acted on every frame before this one."""
        await self.send_frame(PING, body)
        await self.until(lambda: not self._is_ping_unanswered)

    async def _take(self):
        await self.until(lambda: self._inbox)
        self._owed += 1
        if self._owed >= (self.ours.window + 1) // 2 and CLOSE not in self.heard:
            await self.send_frame(CREDIT)
        return self._inbox.popleft()

    # Messages.

    async def send(self, message):
        """By copying."""
        room = self.theirs.largest_frame - 2
        if len(message) <= room:
            await self.send_frame(WHOLE, message)
            return
        await self.send_frame(BEGIN, len(message).to_bytes(8, "big") + message[: room - 8])
        for start in range(room - 8, len(message), room):
            await self.send_frame(PART, message[start : start + room])

    async def recv(self):
        """The next message, or None if the next one is withdrawn."""
        kind, body = await self._take()
        if kind == WITHDRAW:  # too late for the message that it calls off
            kind, body = await self._take()
        if kind == WHOLE:
            assert len(body) <= self.ours.largest_message
            return body
        assert kind == BEGIN, f"a message starts with kind {kind}"
        assert len(body) >= 8
        size, message = number(body[:8]), bytearray(body[8:])
        assert len(message) < size <= self.ours.largest_message
        while len(message) < size:
            kind, body = await self._take()
            if kind == WITHDRAW:
                return None
            assert kind in (PART, OFFER), f"a long message goes on with kind {kind}"
            if kind == PART:
                message += body
                continue
            if all(later != WITHDRAW for later, _ in self._inbox):
                message += await self.read(body)
            await self.send_frame(RELEASE)
        assert len(message) == size
        return bytes(message)

    async def read(self, where):
        """The memory that 20 bytes name."""
        assert len(where) == 20
        address, length, rkey = number(where[:8]), number(where[8:16]), number(where[16:])
        assert length > 0
        data = bytearray(length)
        await self.qp.read(data, aiordma.RemoteRegion(addr=address, length=length, rkey=rkey))
        return data
