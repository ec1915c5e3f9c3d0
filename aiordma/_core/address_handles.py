"""A datagram QP's address handles: one for each host, made off the loop, and cached."""

import copy
import errno
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv6Address

from .._drivers import Ah, DatagramRoute, DriverQp, Gid, PortInfo, best_first
from .._engine import DatagramAddress, DatagramSender, WaitQueue, host_of
from .._errors import ConnectError, RdmaError
from .._runtime import Handle
from .address import is_ipv4
from .creation import Creation
from .diagnosis import describe
from .domain import Domain
from .options import QPSettings

logger = logging.getLogger("aiordma")

_NO_ROUTE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


@dataclass(slots=True)
class _Request:
    """An address handle that is being created."""

    address: DatagramAddress
    creation: Creation[Ah]
    waiters: WaitQueue
    has_ended: bool = False
    error: RdmaError | None = None


class _Batch(list[Ah]):
    def destroy(self) -> None:
        while self:
            self.pop().destroy()


class AddressHandles:
    """Keeps `most` of them, and destroys the least recently used that no unfinished send names.

    Attributes:
        on_unreachable: Called with the error when parked datagrams are dropped for it.
    """

    def __init__(
        self,
        domain: Domain,
        sender: DatagramSender,
        port: PortInfo,
        gid: Gid,
        settings: QPSettings,
        most: int,
    ) -> None:
        self.created = 0
        self.on_unreachable: Callable[[RdmaError], object] = self._log
        self._domain = domain
        self._sender = sender
        self._port, self._gid, self._settings, self._most = port, gid, settings, most
        self._cached: dict[bytes, Ah] = {}  # the QP keeps their PD
        self._requests: dict[bytes, _Request] = {}
        self._log_level = logging.WARNING
        sender.on_miss = self._request

    async def resolve(self, address: DatagramAddress) -> None:
        """Wait until the address has a handle, or `stop` is called."""
        if host_of(address) not in self._cached:
            request = self._request(address)
            await request.waiters.until(lambda: request.has_ended)
            if request.error is not None:
                raise copy.copy(request.error)

    def stop(self) -> None:
        """The QP has failed: give up the handles that are being created."""
        while self._requests:
            _, request = self._requests.popitem()
            request.creation.destroy()
            request.has_ended = True
            request.waiters.wake_all()

    def destroy_after(self, qp: Handle[DriverQp]) -> None:
        self.stop()
        self._sender.handles.clear()
        self._destroy(_Batch(self._cached.values()), after=qp)
        self._cached.clear()

    def _destroy(self, batch: _Batch, after: Handle[DriverQp] | None = None) -> None:
        workers, lane = self._domain.runtime.workers, self._domain.adapter.lane
        handle = Handle[_Batch](workers, lane, "an address handle", self._domain.pd).holding(batch)
        if after is not None:
            after.use(handle)
        handle.destroy()

    def _request(self, address: DatagramAddress) -> _Request:
        host, domain = host_of(address), self._domain
        if (request := self._requests.get(host)) is None:
            creation = Creation(
                domain.adapter, "an address handle", lambda: self._create(address), domain.pd
            )
            request = self._requests[host] = _Request(
                address, creation, domain.runtime.wait_queue()
            )
            creation.job.then(lambda: self._finish(host))
        return request

    def _create(self, address: DatagramAddress) -> Ah:
        """On a worker. The GID table is read anew, as it is reordered when a port flaps."""
        context, number = self._domain.context, self._port.number
        gid_index = None
        if any(address.gid) or context.needs_grh(number):
            gid_index = self._source_for(address.gid, context.query_gids(number)).index
        route = DatagramRoute(
            port=number,
            gid_index=gid_index,
            remote_lid=address.lid,
            remote_gid=address.gid,
            traffic_class=self._settings.traffic_class,
            service_level=self._settings.service_level,
        )
        return self._domain.pd.target.create_ah(route)

    def _source_for(self, theirs: bytes, gids: list[Gid]) -> Gid:
        """Our own GID; but on Ethernet a datagram may come to any, so one of the peer's kind."""
        gids = sorted(
            best_first(gids), key=lambda gid: (gid.raw != self._gid.raw, gid.type != self._gid.type)
        )
        if self._port.ethernet:
            gids = [gid for gid in gids if is_ipv4(gid.raw) == is_ipv4(theirs)]
            gids.sort(key=lambda gid: _is_link_local(gid.raw) != _is_link_local(theirs))
        if not gids:
            raise OSError(errno.ENETUNREACH, "the port has no GID of its kind")
        return gids[0]

    def _finish(self, host: bytes) -> None:
        if (request := self._requests.pop(host, None)) is None:  # the QP has failed meanwhile
            return
        request.has_ended = True
        request.waiters.wake_all()
        if (ah := request.creation.take()) is not None:
            self.created += 1
            self._evict()
            self._cached[host] = ah
            self._sender.add_handle(host, ah.handle)
            return
        request.error = self._explain(request.address, request.creation.job.error)
        request.creation.job.error = None  # its traceback is a cycle
        if self._sender.drop_parked(host):
            self.on_unreachable(copy.copy(request.error))

    def _evict(self) -> None:
        """Make room for one more."""
        handles = self._sender.handles
        if (excess := len(handles) + 1 - self._most) > 0:
            in_use = self._sender.handles_in_use()
            idle = (host for host, handle in handles.items() if handle not in in_use)
            hosts = list(itertools.islice(idle, excess))
            for host in hosts:
                del handles[host]
            self._destroy(_Batch(map(self._cached.pop, hosts)))

    def _explain(self, address: DatagramAddress, cause: Exception | None) -> RdmaError:
        if not isinstance(cause, OSError):
            return RdmaError(f"creating an address handle for {address} failed: {cause!r}")
        if cause.errno not in _NO_ROUTE:
            return ConnectError(describe(f"creating an address handle for {address}", cause))
        error = ConnectError(
            f"{address} is unreachable ({cause.strerror}). Check the address, and that its host "
            f"is up and has a route to {self._domain.context.name}."
        )
        error.errno = errno.EHOSTUNREACH
        return error

    def _log(self, error: RdmaError) -> None:
        """Only the first is a warning, as a peer can cause any number."""
        logger.log(self._log_level, "dropped datagrams: %s", error)
        self._log_level = logging.DEBUG


def _is_link_local(gid: bytes) -> bool:
    return IPv6Address(gid).is_link_local
