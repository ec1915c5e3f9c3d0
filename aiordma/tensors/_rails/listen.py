"""The server's side: a listener on each address, and matching each new rail to its link."""

import errno
import functools
import logging
import secrets
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Self, Unpack

from ..._arguments import Port, duration, port_number, whole_number
from ..._cm import addresses_by_nic
from ..._core import Device
from ..._drivers import select_driver
from ..._errors import ClosedError, RdmaError
from ..._loops import Cancellable
from ..._pipe import (
    ConnectionOptions,
    MessagePipe,
    MessageSettings,
    PipeListener,
    Refused,
    after_greeting,
    bind,
)
from ..._runtime import Acceptor, Resource, current_runtime, factory, ownership_of
from . import wire
from .bond import Bond
from .nics import Nic, checked_devices, checked_hosts, settings_for
from .rails import Rails

logger = logging.getLogger("aiordma")

BIND_AGAIN_SECONDS = 1.0
PORTS_TO_TRY = 16  # one that is free on the first address may be taken on another
_WILDCARDS = ("", "0.0.0.0", "::", "[::]")


class _Address:
    """One of a listener's addresses.

    Attributes:
        device: The user's choice of NIC or `Device`, if any.
        nic: Its place in each link's `nics`.
        job: What is to bind it again, after its NIC was removed.
    """

    def __init__(self, host: str, device: Device | str | None) -> None:
        self.host, self.device = host, device
        self.nic = 0
        self.listener: PipeListener | None = None
        self.job: Cancellable | None = None


class RailsListener(Resource):
    """Takes links, from `listen_rails`. Iterating over it accepts until it is closed.

    Accepted links are the caller's, and outlive it; but their rails rejoin only while it is open.

    Attributes:
        hosts: The addresses that it is bound to.
        port: The port that it is bound to, on all of them.
    """

    def __init__(
        self, settings: MessageSettings, max_size: int, backlog: int, handshake_timeout: float
    ) -> None:
        super().__init__(current_runtime())
        self.hosts: tuple[str, ...] = ()
        self.port = 0
        self._settings, self._max_size = settings, max_size
        self._backlog, self._handshake_timeout = backlog, handshake_timeout
        self._acceptor = Acceptor[Bond](self._runtime, handshake_timeout)
        self._addresses: list[_Address] = []
        self._nics: list[Device | str] = []
        self._links: dict[bytes, Bond] = {}  # by token

    @factory
    async def accept(self) -> Rails:
        """Wait for a link whose client has tried each of its rails. Cancelling loses none.

        Raises:
            ClosedError: The listener is closed.
        """
        self._check_open()
        return Rails(await self._acceptor.accept())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Rails:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<RailsListener on {', '.join(self.hosts)} port {self.port}>"

    # Binding.

    async def _start(self, addresses: list[_Address], port: int) -> None:
        self._addresses, self.port = addresses, port
        listeners = [await self._bind(address) for address in addresses]
        for address, listener in zip(addresses, listeners, strict=True):
            assert listener.nic is not None
            if address.device is None and listener.nic in self._nics:
                address.nic = self._nics.index(listener.nic)
            else:
                address.nic = len(self._nics)
                self._nics.append(address.device or listener.nic)
        self.hosts = tuple([listener.host for listener in listeners])
        for address in addresses:
            self._serve(address)

    async def _bind(self, address: _Address) -> PipeListener:
        # By name, so that a connection which only fetches a token gets a `Device` of its own.
        nic = address.device.name if isinstance(address.device, Device) else address.device
        listener = address.listener = await bind(
            address.host, self.port, nic, self._backlog, self._handshake_timeout, self._settings
        )
        self.port = listener.port
        return listener

    def _serve(self, address: _Address) -> None:
        listener = address.listener
        assert listener is not None
        listener.choose_device = functools.partial(self._choose_device, address)
        listener.acceptor.on_end = functools.partial(self._on_lost, address)
        listener.acceptor.serve(self._on_pipe)

    def _on_lost(self, address: _Address, error: RdmaError) -> None:
        if not (self._is_closed or isinstance(error, ClosedError)):
            logger.warning("%r has lost %s, and will try it again: %s", self, address.host, error)
            self._bind_later(address)

    def _bind_later(self, address: _Address) -> None:
        async def bind_again() -> None:
            assert address.listener is not None
            address.listener.abort()
            try:
                await self._bind(address)
            except (RdmaError, ValueError):
                self._bind_later(address)
            else:
                self._serve(address)
            if self._is_closed:
                self._close_address(address)

        def start() -> None:
            address.job = self._runtime.loop.spawn(bind_again, lambda: None)

        address.job = self._runtime.loop.call_later(BIND_AGAIN_SECONDS, start)

    # Answering.

    def _choose_device(self, address: _Address, note: bytes) -> Device | None:
        """The token is checked before there is a QP, which could reach the link's memory."""
        version, token, number = wire.NOTE.unpack_from(note)
        if version != wire.VERSION:
            raise Refused(
                f"one end speaks rails version {version} and the other {wire.VERSION}; "
                "upgrade the older aiordma"
            )
        if token == wire.NO_TOKEN:
            if self._acceptor.waiting >= self._backlog:
                raise Refused("the backlog is full; try again, or raise the server's backlog=")
            return None
        bond = self._links.get(token)
        if bond is None or not bond.session.can_attach(number):
            raise Refused("it has no such link, or that link has this rail already")
        nic = bond.nics[address.nic]
        if nic.device is None:
            bond.spawn(functools.partial(_open_if_there, nic))
            raise Refused("the link's device on that address is not open")
        return nic.device

    def _on_pipe(self, pipe: MessagePipe) -> None:
        note = after_greeting(pipe.lending.link.private_data)
        _, token, number = wire.NOTE.unpack_from(note)
        bond = self._links.get(token)
        if token == wire.NO_TOKEN and self._acceptor.waiting < self._backlog:
            self._begin_link(pipe)
        elif bond is not None:
            bond.attach(number, pipe)
        else:
            pipe.abort()

    def _begin_link(self, pipe: MessagePipe) -> None:
        """Open the link's devices and send its token. Accept it when its client is ready."""
        nics = [Nic(self._runtime, given) for given in self._nics]
        bond = Bond(self._runtime, nics, self._settings, self._max_size)
        token = secrets.token_bytes(len(wire.NO_TOKEN))
        links, acceptor = self._links, self._acceptor

        async def send_token() -> None:
            for nic in nics:
                await _open_if_there(nic)
            with suppress(RdmaError):  # then no rail comes, and the deadline ends the link
                await pipe.send(wire.TOKEN_FRAME.pack(wire.TOKEN, token))

        def finish() -> None:
            pipe.abort()
            acceptor.finish(bond, bond)

        def on_change() -> None:
            if bond.session.error is not None:
                links.pop(token, None)
                acceptor.reject(bond)
            elif bond.session.peer_is_ready and acceptor.is_pending(bond):
                finish()

        def on_late() -> None:
            if bond.session.scheduler.rails:  # the client is waiting for one that does not answer
                finish()
            else:
                logger.warning("%r turned %s away: no rail has joined", self, pipe.peer.host)

        links[token] = bond
        bond.take_token(token, is_client=False)
        bond.on_change = on_change
        ownership_of(bond).own(pipe.ownership)
        acceptor.begin(bond, on_late)
        bond.spawn(send_token)

    # Closing.

    async def _flush(self, after_error: bool) -> None:
        for address in self._addresses:
            if address.listener is not None:
                await ownership_of(address.listener).flush(after_error)

    def _close_address(self, address: _Address) -> None:
        if address.job is not None and self._runtime.loop.is_running():
            address.job.cancel()
        if address.listener is not None:
            address.listener.abort()

    def _destroy(self) -> None:
        for address in self._addresses:
            self._close_address(address)
        self._acceptor.destroy()
        self._links.clear()


async def _open_if_there(nic: Nic) -> None:
    with suppress(RdmaError):  # a rail that asks for it is refused, and asks again
        await nic.open()


@factory
async def listen_rails(
    hosts: Iterable[str] | str | None,
    port: Port,
    *,
    devices: Iterable[Device | str] | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> RailsListener:
    """Listen for `connect_rails`, on one address for each NIC. Cancelling leaves nothing behind.

    An address whose NIC is removed is bound again when that comes back.

    Args:
        hosts: The addresses or names. None, or a wildcard, is the first address of every NIC.
        port: The port on all of them. 0 or None picks a free one; see `RailsListener.port`.
        devices: One for each host. With open `Device`s, all links share them, so that tensors are
            registered once and every client can reach them. By default each link has its own.
        backlog: Links that are still joining, or not yet accepted. Further clients are rejected.
        handshake_timeout: Seconds that a client has for each handshake, and for its first rail.
        **options: See `messages.ConnectionOptions`. They hold for every rail.

    Raises:
        RdmaError: The port is taken, or no RDMA port has one of the addresses.
    """
    listed, port = checked_hosts("" if hosts is None else hosts), port_number(port, 0)
    settings, max_size = settings_for(options)
    backlog = whole_number("backlog", backlog, 1, 1 << 20)
    handshake_timeout = duration("handshake_timeout", handshake_timeout)
    places = await _places(listed, None if devices is None else checked_devices(devices))
    tries_left = 1 if port else PORTS_TO_TRY
    while True:
        with ExitStack() as undo:
            listener = RailsListener(settings, max_size, backlog, handshake_timeout)
            undo.callback(listener.abort)
            tries_left -= 1
            try:
                await listener._start([_Address(*place) for place in places], port)  # noqa: SLF001
            except RdmaError as error:
                if not tries_left or getattr(error.__cause__, "errno", 0) != errno.EADDRINUSE:
                    raise
            else:
                undo.pop_all()
                return listener


async def _places(
    hosts: list[str], devices: Sequence[Device | str | None] | None
) -> list[tuple[str, Device | str | None]]:
    """Each address with its device. A wildcard is replaced, as it would not tell the NIC."""
    if len(set(hosts)) < len(hosts) or (len(hosts) > 1 and set(hosts) & set(_WILDCARDS)):
        raise ValueError(f"hosts must all differ, and a wildcard must be alone: {hosts}")
    if hosts[0] not in _WILDCARDS:
        if devices is not None and len(devices) != len(hosts):
            raise ValueError(f"give one device for each of {len(hosts)} hosts, not {len(devices)}")
        return list(zip(hosts, devices or [None] * len(hosts), strict=True))
    places: list[tuple[str, Device | str | None]] = []
    for device in devices or [None]:
        driver, nic = select_driver(device.name if isinstance(device, Device) else device)
        if driver.routes_loopback:  # the soft device, which is on every interface
            places.append((hosts[0], device))
        else:
            own = await addresses_by_nic(current_runtime(), driver, nic)
            places += [(str(addresses[0]), device) for addresses in own.values() if addresses]
    if not places:
        raise RdmaError("no RDMA port has an IP address. `aiordma doctor` says what is missing.")
    return places
