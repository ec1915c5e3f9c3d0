"""Multicast groups."""

from contextlib import ExitStack
from ipaddress import ip_address

from .._drivers import MULTICAST_QKEY, MULTICAST_QP_NUM, IPAddress, Membership
from .._engine import DatagramAddress
from .._errors import ClosedError, RdmaError
from .._runtime import Ownership, Resource, Runtime
from .creation import Creation
from .diagnosis import explained
from .qp_control import QpControl


class MulticastGroup(Resource):
    """A datagram QP's membership of a group, from `DatagramQP.join`. Closing it leaves the group.

    Attributes:
        ip: The group's IP address.
        address: Where to send, to reach every member.
    """

    address: DatagramAddress

    def __init__(
        self, runtime: Runtime, qp: Ownership, ip: IPAddress, creation: Creation[Membership]
    ) -> None:
        super().__init__(runtime)
        self.ip = ip
        self._creation = creation
        self._ownership.depend_on(qp)

    def __repr__(self) -> str:
        return f"<MulticastGroup {self.ip}>"

    def _fail(self, error: RdmaError) -> None:
        self._creation.destroy()

    def _destroy(self) -> None:
        self._creation.destroy()


class Memberships:
    """One QP's groups. A NIC does not count attachments, so it may be in each only once."""

    def __init__(self, control: QpControl, address: DatagramAddress) -> None:
        self._control = control
        self._address = address
        self._groups: dict[IPAddress, Creation[Membership]] = {}

    async def join(self, group: str | IPAddress) -> MulticastGroup:
        ip, domain, link = _group_ip(group), self._control.domain, self._control.link
        if self._address.qkey != MULTICAST_QKEY:
            raise ValueError(f"groups have the qkey {MULTICAST_QKEY:#x}. Leave out the QP's qkey=")
        while (earlier := self._groups.get(ip)) is not None:
            if not earlier.handle.is_doomed:
                raise RdmaError(f"the QP has joined {ip} already. Use that MulticastGroup.")
            await earlier.handle.job.wait()
            self._forget(ip, earlier)
        self._check_usable()
        creation = self._groups[ip] = Creation(
            domain.adapter, "a membership", lambda: self._join(ip), domain.pd
        )
        creation.handle.job.then(lambda: self._forget(ip, creation))
        joined = MulticastGroup(domain.runtime, link.ownership, ip, creation)
        with ExitStack() as undo, explained(f"joining {ip}"):
            undo.callback(joined.abort)
            await creation.job.wait()
            self._check_usable()
            creation.job.result()
            made = creation.made
            assert made is not None
            joined.address = DatagramAddress(
                qp_num=MULTICAST_QP_NUM, gid=made.gid, lid=made.lid, qkey=made.qkey
            )
            undo.pop_all()
        return joined

    def _check_usable(self) -> None:
        link = self._control.link
        if link.ownership.hooks is None:
            raise ClosedError("the QP is closed")
        if (error := link.error) is not None:
            raise error

    def _join(self, ip: IPAddress) -> Membership:
        """On a worker. rdma_cm finds the port by one of its IP addresses."""
        context, port = self._control.domain.context, self._control.port.number
        sources = [one for one in context.query_addresses(port) if one.version == ip.version]
        if not sources:
            raise RdmaError(
                f"joining {ip} needs an IPv{ip.version} address on {context.name}. Give its "
                "network interface one; on InfiniBand, its IPoIB interface."
            )
        return self._control.handle.target.join(str(sources[0]), str(ip))

    def _forget(self, ip: IPAddress, creation: Creation[Membership]) -> None:
        if self._groups.get(ip) is creation:
            del self._groups[ip]


def _group_ip(group: str | IPAddress) -> IPAddress:
    if not isinstance(group, str | IPAddress):
        raise TypeError(f"a group is an IP address, not {type(group).__name__}")
    if not (ip := ip_address(group)).is_multicast:
        raise ValueError(f"{ip} is not a multicast address, such as 239.1.2.3")
    return ip
