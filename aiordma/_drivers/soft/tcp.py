"""TCP on the loop: a stream that carries frames, and a listener that takes such streams."""

import errno
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

from ..._loops import Cancellable, Loop
from ..forks import close_in_children, forget
from ..interface import Endpoint
from .frames import GREETING, MAX_PAYLOAD, SILENCE, Frame, Parser, ProtocolViolation

logger = logging.getLogger("aiordma")

GREETING_SECONDS = 10.0
_READ_BYTES = 120 << 10  # below malloc's threshold for mapping fresh pages
_TCP_CLOSE = b"\x07"  # the state, which is the first byte of TCP_INFO


def _tcp_socket(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


class TcpStream:
    """Frames are pulled from `sources` as the socket takes them: a stalled peer costs nothing."""

    def __init__(self, loop: Loop, sock: socket.socket, peer: Endpoint) -> None:
        self.peer = peer
        self.local = Endpoint(*sock.getsockname()[:2])
        self.parser = Parser()
        self.on_frame: Callable[[Frame], object] = lambda _: None
        self.on_end: Callable[[int], object] = lambda _: None  # with an errno, or 0
        self.on_silence: Callable[[], object] = lambda: None
        self.sources: list[Callable[[], Frame | None]] = []
        self.is_open = True
        self.is_silent = False
        self._loop = loop
        self._socket = sock
        self._output = bytearray()
        self._awaits_room = False
        self._write_error = 0
        self._is_finishing = False
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        close_in_children(sock.fileno())
        loop.add_reader(sock.fileno(), self._read)

    @classmethod
    def dial(cls, loop: Loop, peer: Endpoint) -> "TcpStream":
        sock = _tcp_socket(peer.host)
        code = sock.connect_ex(peer)
        link = cls(loop, sock, peer)
        if code != errno.EINPROGRESS:
            link._write_error = code  # the socket reads as ended, which reports it
        return link

    def send(self, frame: Frame) -> None:
        self._output += frame.encode()
        self.flush()

    def flush(self) -> None:
        if not self._awaits_room:
            self._write()

    def silence(self) -> None:
        """Both ends hear nothing more, not even a close."""
        self.send(Frame(SILENCE))
        self._fall_silent()

    def finish(self) -> None:
        """Send what is left, then close our half. The stream ends when the peer closes its own."""
        self._is_finishing = True
        self.flush()

    def cut(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.sources = []
        self._loop.remove_reader(self._socket.fileno())
        self._watch_for_room(False)
        if self._output:
            with suppress(OSError):
                self._socket.send(self._output, socket.MSG_NOSIGNAL)
        self.cut()  # a child that was just forked may hold the socket too
        forget(self._socket.fileno())
        self._socket.close()

    def _fall_silent(self) -> None:
        self.is_silent = True
        self.sources = []
        self.on_silence()

    def _write(self) -> None:
        output = self._output
        for source in self.sources:
            while len(output) < MAX_PAYLOAD and (frame := source()) is not None:
                output += frame.encode()
        if not self.is_open:
            return
        may_have_more = len(output) >= MAX_PAYLOAD
        if output and not self._write_error:
            try:
                del output[: self._socket.send(output, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError as error:
                self._write_error = error.errno or 0  # read on: what arrived is still delivered
        self._watch_for_room(bool(output or may_have_more) and not self._write_error)
        if self._is_finishing and not self._awaits_room:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def _watch_for_room(self, watch: bool) -> None:
        if watch != self._awaits_room:
            self._awaits_room = watch
            if watch:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        self._read_once()
        # After a reset, uvloop calls a reader only once: take the rest now, and so reach the end.
        while self.is_open and self._is_reset():
            self._read_once()

    def _is_reset(self) -> bool:
        return self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_CLOSE

    def _read_once(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error.errno or 0)
            return
        if not data:
            self._end(self._write_error)
            return
        try:
            for frame in self.parser.feed(data):
                if self.is_silent or not self.is_open:
                    return
                if frame.kind == SILENCE and self.sources:
                    self._fall_silent()
                else:
                    self.on_frame(frame)
        except ProtocolViolation as violation:
            logger.warning("soft device: dropped %s, which sent %s", self.peer.host, violation)
            self._end(errno.EPROTO)
        else:
            self.flush()

    def _end(self, code: int) -> None:
        self.close()
        if not self.is_silent:
            self.on_end(code)


def greeted(frame: Frame) -> bytes:
    """What follows the greeting."""
    if frame.payload[: len(GREETING)] != GREETING:
        raise ProtocolViolation("no greeting, or that of another version")
    return bytes(frame.payload[len(GREETING) :])


class TcpListener:
    """Listens, and hands over each link whose first frame comes in time."""

    def __init__(
        self,
        loop: Loop,
        address: Endpoint,
        on_link: Callable[[TcpStream, Frame], object],
        ipv6_only: bool = False,
    ) -> None:
        self._loop = loop
        self._on_link = on_link
        self._strangers: dict[TcpStream, Cancellable] = {}
        self._pause: Cancellable | None = None
        self._socket = _tcp_socket(address.host)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            if ipv6_only:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
            self._socket.bind(address)
            self._socket.listen(socket.SOMAXCONN)
        except OSError:
            self._socket.close()
            raise
        self.address = Endpoint(*self._socket.getsockname()[:2])
        close_in_children(self._socket.fileno())
        self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, peer = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            # Out of fds. The socket stays readable, so without a pause the loop would spin.
            logger.warning("soft device: cannot accept (%s); see `ulimit -n`", error.strerror)
            self._loop.remove_reader(self._socket.fileno())
            self._pause = self._loop.call_later(0.25, self._watch)
            return
        link = TcpStream(self._loop, sock, Endpoint(*peer[:2]))
        self._strangers[link] = self._loop.call_later(GREETING_SECONDS, lambda: self._drop(link))
        link.on_end = lambda _: self._drop(link)
        link.on_frame = lambda frame: self._admit(link, frame)

    def _admit(self, link: TcpStream, frame: Frame) -> None:
        self._strangers.pop(link).cancel()
        link.on_end = lambda _: None
        self._on_link(link, frame)

    def _drop(self, link: TcpStream) -> None:
        self._strangers.pop(link).cancel()
        link.close()

    def close(self) -> None:
        for link in list(self._strangers):
            self._drop(link)
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._socket.fileno())
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # as in `TcpStream.close`
        forget(self._socket.fileno())
        self._socket.close()
