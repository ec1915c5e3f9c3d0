"""The client's side: pairing NICs with the server's addresses, and keeping each rail joined."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Unpack

from ..._arguments import port_number, time_limit
from ..._cm import addresses_by_nic, late_error, nics_toward, resolve
from ..._core import Device
from ..._drivers import Endpoint, select_driver
from ..._errors import ConnectError, RdmaError
from ..._pipe import ConnectionOptions, MessagePipe, dial
from ..._runtime import Runtime, current_runtime, factory
from . import wire
from .bond import Bond, Slot
from .nics import Nic, checked_devices, checked_hosts, settings_for
from .rails import Rails

logger = logging.getLogger("aiordma")

# The wait before a rail is dialed again. It doubles, until the rail has stayed up for a while.
FIRST_WAIT, LONGEST_WAIT, STEADY_SECONDS = 0.1, 5.0, 30.0

Dial = Callable[[str, Device, bytes, int], Awaitable[MessagePipe]]


@factory
async def connect_rails(
    hosts: Iterable[str] | str,
    port: int | str,
    *,
    devices: Iterable[Device | str] | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Rails:
    """Connect to a `listen_rails`, over a rail for each NIC. Cancelling leaves nothing behind.

    One rail is enough. Any other that cannot connect is logged, and joins when it can.

    Args:
        hosts: The server's addresses or names, one for each of its NICs.
        port: The listener's port.
        devices: This end's NICs, by name or as open `Device`s. They are paired with `hosts` in
            order, and the shorter list is repeated. By default each host is paired with the NICs
            on its subnet, or else with the one that its route takes.
        connect_timeout: Seconds for each connection; None for no limit.
        **options: See `messages.ConnectionOptions`. They hold for every rail.

    Raises:
        ConnectError: No rail could connect. It gives each one's cause.
        RdmaError: This host lacks one of `devices`, or has none.
    """
    hosts, port = checked_hosts(hosts), port_number(port, 1)
    seconds = time_limit("connect_timeout", connect_timeout)
    settings, max_size = settings_for(options)
    runtime = current_runtime()
    await runtime.checkpoint()
    if devices is None:
        pairs = await _pair_by_network(runtime, hosts)
    else:
        pairs = _pair([Nic(runtime, device) for device in checked_devices(devices)], hosts)

    def dial_one(host: str, device: Device, token: bytes, number: int) -> Awaitable[MessagePipe]:
        note = wire.NOTE.pack(wire.VERSION, token, number)
        return dial(host, port, device, seconds, settings, note)

    with ExitStack() as undo:
        bond = Bond(runtime, list(dict.fromkeys(nic for nic, _ in pairs)), settings, max_size)
        undo.callback(bond.abort)
        for nic in bond.nics:
            await nic.open()
        dialers = [
            _Dialer(bond, slot, nic, Endpoint(host, port), dial_one)
            for slot, (nic, host) in enumerate(pairs)
        ]
        await _join_all(bond, dialers, await _get_token(bond, dialers, seconds), seconds)
        undo.pop_all()
    return Rails(bond)


def _pair(nics: list[Nic], hosts: list[str]) -> list[tuple[Nic, str]]:
    return [(nics[n % len(nics)], hosts[n % len(hosts)]) for n in range(max(len(nics), len(hosts)))]


async def _pair_by_network(runtime: Runtime, hosts: list[str]) -> list[tuple[Nic, str]]:
    own = await addresses_by_nic(runtime, *select_driver(None))
    if not own:
        raise RdmaError("this host has no such RDMA device. `aiordma doctor` says what is missing.")
    nics = {name: Nic(runtime, name) for name in own}
    networks: dict[tuple[str, ...], list[str]] = {}
    for host in hosts:
        address, *_ = await resolve(runtime, host, ConnectError)
        networks.setdefault(tuple(nics_toward(address, own)), []).append(host)
    pairs = [_pair([nics[name] for name in names], some) for names, some in networks.items()]
    return [pair for some in pairs for pair in some][: wire.MAX_RAILS]


async def _get_token(bond: Bond, dialers: "list[_Dialer]", seconds: float | None) -> bytes:
    """Have the server make a link, over the first rail that answers."""
    for dialer in dialers:
        if (token := await dialer.ask_for_token(seconds)) is not None:
            bond.take_token(token, is_client=True)
            return token
    raise _connect_error(bond, dialers)


async def _join_all(
    bond: Bond, dialers: "list[_Dialer]", token: bytes, seconds: float | None
) -> None:
    """Those that have failed already are not waited for a second time."""
    awaited = [dialer.slot for dialer in dialers if dialer.slot.cause is None]
    bond.on_gone = lambda slot: dialers[slot].join_later()
    for dialer in dialers:
        dialer.start(token)

    def have_all_tried() -> bool:
        return all(slot.cause or (slot.rail and slot.rail.is_up) for slot in awaited)

    session = bond.session
    await bond.changes.until(
        lambda: have_all_tried() or session.error, seconds=None if seconds is None else 2 * seconds
    )
    if not session.their_devices:
        raise _connect_error(bond, dialers)
    for dialer in dialers:
        if dialer.slot.rail is None and dialer.slot.cause is not None:
            logger.warning("%r starts without a rail: %s", bond, dialer.slot.cause)
    session.say_ready()


def _connect_error(bond: Bond, dialers: "list[_Dialer]") -> ConnectError:
    error = ConnectError(f"no rail could connect. {bond.causes() or bond.session.error or ''}")
    codes = {dialer.errno for dialer in dialers}
    error.errno = codes.pop() if len(codes) == 1 else None
    return error


class _Dialer:
    """Keeps one slot's rail joined, until the link ends."""

    def __init__(self, bond: Bond, slot: int, nic: Nic, peer: Endpoint, dial_one: Dial) -> None:
        self.slot = bond.slots[slot] = Slot(nic.name, peer)
        self.errno: int | None = None
        self._bond, self._nic, self._peer, self._dial = bond, nic, peer, dial_one
        self._number = slot
        self._token = wire.NO_TOKEN
        self._wait = FIRST_WAIT
        self._joined_at: float | None = None

    async def ask_for_token(self, seconds: float | None) -> bytes | None:
        try:
            pipe = await self._dial(self._peer.host, await self._nic.open(), wire.NO_TOKEN, 0)
            try:
                async with self._bond.runtime.loop.timeout(seconds):
                    frame = await pipe.recv()
            except TimeoutError:
                raise late_error(*self._peer, seconds) from None
            finally:
                pipe.abort()
            if len(frame) < wire.TOKEN_FRAME.size or frame[0] != wire.TOKEN:
                raise ConnectError("the server did not answer with a token. It is faulty.")
        except RdmaError as error:
            self._note(error)
            return None
        return frame[1 : wire.TOKEN_FRAME.size]

    def start(self, token: bytes) -> None:
        self._token = token
        self._bond.spawn(self._join)

    def join_later(self) -> None:
        joined_at, self._joined_at = self._joined_at, None
        if joined_at is not None and time.monotonic() - joined_at > STEADY_SECONDS:
            self._wait = FIRST_WAIT
        self._bond.spawn(self._join, after=self._wait)
        self._wait = min(2 * self._wait, LONGEST_WAIT)

    async def _join(self) -> None:
        self._number += wire.MAX_RAILS
        try:
            device = await self._nic.open()
            pipe = await self._dial(self._peer.host, device, self._token, self._number)
        except RdmaError as error:
            self._note(error)
        else:
            self._joined_at = time.monotonic()
            if self._bond.attach(self._number, pipe):
                return
        self.join_later()

    def _note(self, error: RdmaError) -> None:
        self.slot.refusal, self.errno = str(error), getattr(error, "errno", None)
