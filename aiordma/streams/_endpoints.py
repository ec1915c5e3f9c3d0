"""Connecting and listening, from hosts and socket options as asyncio and anyio take them."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from .._arguments import Port, time_limit
from .._core import Device
from .._errors import ConnectError, RdmaError
from .._pipe import MessagePipe, MessageSettings, PipeListener, bind, dial, late_error
from .._runtime import current_runtime
from ._errors import setup_errors

Host = str | bytes | IPv4Address | IPv6Address | None

_WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True, slots=True)
class Resolver:
    """The loop's `getaddrinfo`, with the caller's `family` and `flags`."""

    getaddrinfo: Callable[..., Awaitable[Sequence[Any]]]
    family: int = socket.AF_UNSPEC
    flags: int = 0

    def __post_init__(self) -> None:
        if self.family not in (socket.AF_UNSPEC, socket.AF_INET, socket.AF_INET6):
            raise ValueError(f"family must be AF_INET, AF_INET6 or AF_UNSPEC, not {self.family!r}")

    @property
    def is_default(self) -> bool:
        """Whether a host resolves as it does in `messages`."""
        return not (self.family or self.flags & ~socket.AI_PASSIVE)

    async def addresses(self, host: str | None, kind: type[RdmaError]) -> list[str]:
        """IPv4 first, so that a listener and a client given one name agree."""
        try:
            found = await self.getaddrinfo(
                host, 0, family=self.family, type=socket.SOCK_STREAM, flags=self.flags
            )
        except (OSError, UnicodeError) as error:
            raise kind(
                f"cannot resolve {host!r} ({error}). Check the name, family= and flags=."
            ) from error
        return sorted(dict.fromkeys(info[4][0] for info in found), key=lambda ip: ":" in ip)


def host_text(host: Host) -> str | None:
    """None for no host. An IPv6 address loses its brackets."""
    if not isinstance(host, Host):
        raise TypeError(f"host must be a name or an address, not {type(host).__name__}")
    if not host:
        return None
    text = host.decode() if isinstance(host, bytes) else str(host)
    return text.removeprefix("[").removesuffix("]")


def refuse_socket(sock: object) -> None:
    if sock is not None:
        raise ValueError("sock= has no meaning on RDMA, which has no socket. Give host and port.")


def refuse_reuse_port(reuse_port: object) -> None:
    if reuse_port:
        raise ValueError("reuse_port is not supported on RDMA. Give each listener its own port.")


def refuse_source(keyword: str, host: Host, port: Port) -> None:
    """Any address with any port asks for nothing, so that is accepted."""
    if host_text(host) not in (None, *_WILDCARDS) or port not in (None, 0, "0"):
        raise ValueError(
            f"{keyword} is not supported on RDMA, where the route picks the local address. "
            "Choose a NIC with device=."
        )


async def connect_to(
    host: Host,
    port: Port,
    resolver: Resolver,
    device: Device | str | None,
    seconds: float | None,
    settings: MessageSettings,
    *,
    all_errors: bool = False,
) -> MessagePipe:
    """Try each address of `host` in turn. No host means this one."""
    if port is None:
        raise ValueError("there is no port to connect to")
    name = host_text(host) or "localhost"
    with setup_errors():
        if resolver.is_default and not all_errors:
            return await dial(name, port, device, seconds, settings)
        limit = time_limit("connect_timeout", seconds)
        errors: list[ConnectError] = []
        try:
            async with current_runtime().loop.timeout(limit):
                for address in await resolver.addresses(name, ConnectError):
                    try:
                        with setup_errors():
                            return await dial(address, port, device, None, settings)
                    except ConnectError as error:
                        errors.append(error)
        except TimeoutError:
            raise late_error(name, port, limit) from None
    raise ExceptionGroup("create_connection failed", errors) if all_errors else errors[0]


async def listen_on(
    hosts: Host | Iterable[Host],
    port: Port,
    resolver: Resolver,
    device: Device | str | None,
    backlog: int,
    handshake_timeout: float,
    settings: MessageSettings,
) -> list[PipeListener]:
    """A listener for each distinct host; all of them, or none."""
    if isinstance(backlog, int):
        backlog = min(max(backlog, 1), 1 << 20)  # listen(2) takes any number, and clamps it
    with setup_errors(), ExitStack() as undo:
        listeners = []
        for host in await _hosts_to_bind(hosts, resolver):
            listeners.append(await bind(host, port, device, backlog, handshake_timeout, settings))
            undo.callback(listeners[-1].abort)
        undo.pop_all()
    return listeners


async def _hosts_to_bind(hosts: Host | Iterable[Host], resolver: Resolver) -> list[str | None]:
    """A name stands for its first address, and None for every address of both families."""
    is_one = isinstance(hosts, str | bytes) or not isinstance(hosts, Iterable)
    given: Any = [hosts] if is_one else hosts
    names = [host_text(host) for host in given]
    if not names:
        raise ValueError("there is no host to listen on. Give one, or None for every address.")
    if is_one and resolver.is_default and (names[0] or resolver.flags & socket.AI_PASSIVE):
        return names
    addresses: dict[str | None, None] = {}
    for name in names:
        found = await resolver.addresses(name, RdmaError)
        addresses |= dict.fromkeys(found[:1] if name else found)
    if all(wildcard in addresses for wildcard in _WILDCARDS):
        return [None]
    return list(addresses)
