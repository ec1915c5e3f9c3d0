"""The handshake, with no I/O: the greeting in rdma_cm's private data, then limits and proofs."""

import hmac
import secrets
import struct
from collections.abc import Callable

from .wire import (
    ALL_FEATURES,
    HELLO,
    MIN_SLOT_BYTES,
    MIN_WINDOW,
    PROOF,
    REFUSE,
    Feature,
    RecvLimits,
)

MAGIC = b"aiordmsg"
VERSION = 1
_GREETING = struct.Struct("!8sBB16s")  # magic, oldest and newest version, service
_HELLO = struct.Struct("!BxBBIQ32s")  # kind, has a secret, the limits, a nonce
# The tail of a HELLO. Version 1 lets it hold anything, so a mark says that these are features.
_FEATURES = struct.Struct("!4sQ")
_FEATURES_MARK = b"feat"


class Refused(Exception):
    """The handshake failed. The text says why, in words that suit either end."""


def greeting(service: str) -> bytes:
    return _GREETING.pack(MAGIC, VERSION, VERSION, service.encode())


def check_greeting(private_data: bytes, service: str) -> None:
    padded = private_data.ljust(_GREETING.size, b"\0")
    magic, oldest, newest, theirs = _GREETING.unpack_from(padded)
    if magic != MAGIC or theirs.rstrip(b"\0") != service.encode():
        raise Refused(f"only one end speaks aiordma.{service}; use it at both")
    if not oldest <= VERSION <= newest:
        raise Refused(
            f"one end speaks protocol versions {oldest} to {newest} and the other {VERSION}; "
            "upgrade the older aiordma"
        )


def _hello(ours: RecvLimits, *, has_secret: bool) -> bytes:
    nonce = secrets.token_bytes(32)
    fields = _HELLO.pack(HELLO, has_secret, ours.window, ours.slot_bytes, ours.max_size, nonce)
    return fields + _FEATURES.pack(_FEATURES_MARK, ours.features)


def _features_of(hello: bytes) -> Feature:
    """Those that we know."""
    tail = hello[_HELLO.size :]
    if len(tail) < _FEATURES.size or not tail.startswith(_FEATURES_MARK):
        return Feature.NONE
    return Feature(_FEATURES.unpack_from(tail)[1] & int(ALL_FEATURES))


class Handshake:
    """One end of the handshake. The client proves first, so a stranger gets no proof."""

    def __init__(
        self,
        emit: Callable[[bytes], object],
        ours: RecvLimits,
        secret: bytes | None,
        *,
        is_client: bool,
        least_size: int = 0,
    ) -> None:
        self._emit = emit
        self._secret = secret
        self._least_size = least_size
        self._is_client = is_client
        self._our_hello = _hello(ours, has_secret=secret is not None)
        self._their_hello = b""
        self._theirs: RecvLimits | None = None
        if is_client:
            emit(self._our_hello)

    @property
    def hellos(self) -> tuple[bytes, bytes]:
        """Ours, and the peer's."""
        return self._our_hello, self._their_hello

    def receive(self, frame: bytes) -> RecvLimits | None:
        """The peer's limits, once the handshake is done. Raises `Refused`, having told the peer."""
        if frame[:1] == bytes([REFUSE]):
            raise Refused(f"the peer refused, saying {frame[2:202].decode('ascii', 'replace')!r}")
        try:
            return self._take_hello(frame) if self._theirs is None else self._take_proof(frame)
        except Refused as refusal:
            self._emit(bytes([REFUSE, 0]) + str(refusal).encode())
            raise

    def _take_hello(self, frame: bytes) -> RecvLimits | None:
        if len(frame) < _HELLO.size or frame[0] != HELLO:
            raise Refused("the first frame was not a hello; use aiordma at both ends")
        _, has_secret, window, slot_bytes, max_size, _ = _HELLO.unpack_from(frame)
        if window < MIN_WINDOW or slot_bytes < MIN_SLOT_BYTES:
            raise Refused("the hello announced too small a receive ring")
        if max_size < self._least_size:
            raise Refused(f"the hello announced a max_size below {self._least_size} bytes")
        if bool(has_secret) != (self._secret is not None):
            raise Refused("only one end has a secret; give both the same secret=")
        self._their_hello = frame
        self._theirs = RecvLimits(window, slot_bytes, max_size, _features_of(frame))
        if not self._is_client:
            self._emit(self._our_hello)
        if self._secret is None:
            return self._theirs
        if self._is_client:
            self._emit(self._proof(of_client=True))
        return None

    def _take_proof(self, frame: bytes) -> RecvLimits | None:
        if not hmac.compare_digest(frame, self._proof(of_client=not self._is_client)):
            raise Refused("the secrets differ; give both ends the same secret=")
        if not self._is_client:
            self._emit(self._proof(of_client=False))
        return self._theirs

    def _proof(self, *, of_client: bool) -> bytes:
        assert self._secret is not None
        ours, theirs = self._our_hello, self._their_hello
        hellos = ours + theirs if self._is_client else theirs + ours
        role = b"client" if of_client else b"server"
        return bytes([PROOF, 0]) + hmac.digest(self._secret, MAGIC + role + hellos, "sha256")
