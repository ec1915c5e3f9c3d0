"""Reading the stats of listeners and clients for a metrics library, which asks from any thread."""

import itertools
import threading
from concurrent.futures import Future, wait
from typing import NamedTuple

from ._client import Client
from ._listener import Listener

PATIENCE_SECONDS = 1.0  # after that a blocked loop's last figures are given again


class Figure(NamedTuple):
    """A number in `Stats`."""

    field: str
    is_counter: bool
    description: str


FIGURES = [
    Figure("connections", False, "Connections that are open."),
    Figure("connections_made", True, "Connections that have been made."),
    Figure("open_calls", False, "Calls and streams that are sent and not yet answered."),
    Figure("bytes_sent", True, "Bytes sent in messages."),
    Figure("bytes_received", True, "Bytes received in messages."),
    Figure("bytes_read", True, "Bytes fetched by RDMA reads, those of large messages included."),
    Figure("bytes_written", True, "Bytes sent by RDMA writes."),
    Figure("credit_waits", True, "Sends that waited for the peer to take earlier messages."),
    Figure("slot_waits", True, "Operations that waited for room in the send queue."),
    Figure("pinned_bytes", False, "Memory pinned by the connections."),
]
CALLS = "Calls and streams that have ended."
DURATION = "How long calls and streams took."
PORT_ERRORS = "The error counters of the NICs' ports, for the whole host."


class Source:
    """A listener or a client. Only its own loop reads its stats."""

    def __init__(self, resource: Listener | Client, role: str, name: str) -> None:
        self.resource, self.role, self.name = resource, role, name
        self.stats = resource.stats()
        self._loop = resource._runtime.loop  # noqa: SLF001 (a plain name would be public)
        self._reading: Future[None] | None = None

    def refresh(self) -> Future[None] | None:
        """Update `stats`, at once or by the future. None too if it is late from the last time."""
        if self._loop.is_current():
            self.stats = self.resource.stats()
        elif self._reading is None:
            reading = self._reading = Future()
            self._loop.call_soon_threadsafe(self._read)
            return reading
        return None

    def _read(self) -> None:
        self.stats = self.resource.stats()
        reading, self._reading = self._reading, None
        assert reading is not None
        reading.set_result(None)


class Sources:
    """What one registry or provider exports. Each is dropped once it is closed."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._lock = threading.Lock()

    def add(self, resource: Listener | Client, name: str | None) -> None:
        if not isinstance(resource, Listener | Client):
            raise TypeError(f"expected an rpc.Listener or Client, not {type(resource).__name__}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        resource._check_open()  # noqa: SLF001 (a plain name would be public)
        if isinstance(resource, Listener):
            role, address = "server", f"{resource.host}:{resource.port}"
        else:
            role, address = "client", f"{resource.peer.host}:{resource.peer.port}"
        with self._lock:
            self._drop_closed()
            if any(one.resource is resource for one in self._sources):
                raise ValueError(f"{resource!r} is exported already")
            taken = {one.name for one in self._sources if one.role == role}
            if name in taken:
                raise ValueError(f"a {role} is exported as {name!r} already; give another name=")
            if name is None:
                numbered = (f"{address}#{number}" for number in itertools.count(2))
                name = next(one for one in itertools.chain([address], numbered) if one not in taken)
            resource._count_calls()  # noqa: SLF001 (a plain name would be public)
            self._sources.append(Source(resource, role, name))

    def read(self) -> list[Source]:
        with self._lock:
            self._drop_closed()
            sources = list(self._sources)
            readings = [reading for one in sources if (reading := one.refresh()) is not None]
        wait(readings, PATIENCE_SECONDS)
        return sources

    def _drop_closed(self) -> None:
        self._sources = [one for one in self._sources if not one.resource.closed]


def port_errors(sources: list[Source]) -> list[tuple[str, str, str, int]]:
    """Each counter's device, port, name and value, once however many sources share the port."""
    errors = {}
    for stats in {one.stats.devices: one.stats for one in sources}.values():
        errors.update(stats.port_errors())
    return [
        (device, str(port), name, value)
        for (device, port), counters in errors.items()
        for name, value in counters.items()
    ]
