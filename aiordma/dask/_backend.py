"""What Dask loads for `rdma://`."""

from typing import Any

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import Connector, Listener
from distributed.comm.registry import Backend
from distributed.utils import ensure_ip

from .._pipe import dial
from ._addresses import PREFIX, own_host
from ._comm import RdmaComm
from ._config import configured, refuse_encryption
from ._listener import RdmaListener


class _Connector(Connector):
    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> RdmaComm:
        """Dask sets the time limit, and tries again after a `ConnectError`."""
        refuse_encryption(address, connection_args)
        device, settings = configured()
        host, port = parse_host_port(address)
        pipe = await dial(host, port, device, None, settings)
        return RdmaComm(pipe, PREFIX + address, deserialize)


class RdmaBackend(Backend):
    """The `rdma` entry of the `distributed.comm.backends` group."""

    def get_connector(self) -> Connector:
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Any, deserialize: bool, **connection_args: Any
    ) -> Listener:
        return RdmaListener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        return parse_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        host, port = parse_host_port(loc)
        return unparse_host_port(ensure_ip(host), port)

    def get_local_address_for(self, loc: str) -> str:
        device, _ = configured()
        return unparse_host_port(own_host(device, ensure_ip(parse_host_port(loc)[0])))
