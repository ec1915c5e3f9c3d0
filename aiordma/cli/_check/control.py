"""The TCP connection on which the two ends keep in step, one JSON value to a line.

It is not RDMA, so that a broken device still gets a whole report. Each end sends a `Hello`. Then,
for each check, each sends any number of `Note`s and two `Outcome`s: one for the check, and one
for closing what it made.
"""

import asyncio
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import Annotated, Any

import msgspec

from aiordma import RdmaError

from .._options import MAX_SECONDS
from .facts import HostFacts

_MAX_LINE = 4 << 20


class ControlError(RdmaError):
    """The other end is gone, silent or out of step, so no further check can run."""


class Plan(msgspec.Struct):
    checks: list[str]
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)]


class Hello(msgspec.Struct, tag="aiordma check 1"):
    host: HostFacts
    plan: Plan | None = None  # the client's


class Note(msgspec.Struct, tag=True):
    value: msgspec.Raw


class Outcome(msgspec.Struct, tag=True):
    error: str | None = None
    is_late: bool = False


class Control:
    """`local_host` and `peer_host` are the addresses that the RDMA connections use too."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.local_host = _plain(writer.get_extra_info("sockname")[0])
        self.peer_host = _plain((writer.get_extra_info("peername") or ["0.0.0.0"])[0])

    @classmethod
    async def connect(cls, host: str, port: int) -> "Control":
        return cls(*await asyncio.open_connection(host.strip("[]"), port, limit=_MAX_LINE))

    @classmethod
    async def accept(cls, listener: socket.socket) -> "Control":
        accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(*await asyncio.open_connection(sock=accepted, limit=_MAX_LINE))

    def send(self, message: Hello | Note | Outcome) -> None:
        self._writer.write(msgspec.json.encode(message) + b"\n")

    async def receive(self, expected: Any) -> Any:
        try:
            return msgspec.json.decode(await self._reader.readuntil(), type=expected)
        except (OSError, EOFError):
            raise ControlError("the other end hung up or crashed; see its output") from None
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            raise ControlError(f"the other end's message makes no sense ({error})") from None

    async def aclose(self) -> None:
        self._writer.close()
        with suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), 5)


def listen(host: str, port: int) -> socket.socket:
    """`::` takes IPv4 clients too, and is `0.0.0.0` on a host that has no IPv6."""
    host = host.strip("[]") or "::"
    both = host == "::" and socket.has_dualstack_ipv6()
    if host == "::" and not both:
        host = "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise RdmaError(
            f"cannot listen on {host} TCP port {port} ({error}). Check --listen and --port."
        ) from None
    listener.setblocking(False)
    return listener


def _plain(host: str) -> str:
    address = ip_address(host)
    return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
