"""Serving an `rpc.Server` for the length of a test."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # every pytest run loads the plugin, and few need RPC
    from .. import rpc


class RpcServe:
    """The `rpc_serve` fixture. It closes what it made when the test ends."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._listener: rpc.Listener | None = None
        self._server: rpc.Server
        self._options: dict[str, Any]

    @property
    def listener(self) -> "rpc.Listener":
        """The newest listener: for its stats, for more clients, and to aim faults at."""
        if self._listener is None:
            raise ValueError("nothing is served yet; first `await rpc_serve(server)`")
        return self._listener

    async def __call__(
        self, server: "rpc.Server", /, *, client: Mapping[str, Any] | None = None, **options: Any
    ) -> "rpc.Client":
        """Listen on a free port of this host, and return a connected client.

        Args:
            server: What to serve.
            client: Keywords for `rpc.connect`. It is given the listener's `secret` by default.
            **options: Keywords for `Server.listen`.
        """
        from .. import rpc

        listener = await self._listen(_checked(server), 0, options)
        keywords = {"secret": options.get("secret"), **(client or {})}
        connecting = rpc.connect(listener.host, listener.port, **keywords)
        return await self._stack.enter_async_context(connecting)

    async def restart(self, server: "rpc.Server | None" = None) -> None:
        """Stop the newest listener in good order, and serve on its port again.

        Call `listener.abort()` first for a crash. `server` is the one to serve now, if another.
        """
        listener = self.listener
        server = self._server if server is None else _checked(server)
        await listener.aclose()
        await self._listen(server, listener.port, self._options)

    async def _listen(
        self, server: "rpc.Server", port: int, options: dict[str, Any]
    ) -> "rpc.Listener":
        listener = await server.listen("127.0.0.1", port, **options)
        self._stack.push_async_callback(listener.aclose, grace=0)
        self._listener, self._server, self._options = listener, server, options
        return listener


def _checked(server: object) -> "rpc.Server":
    from .. import rpc

    if not isinstance(server, rpc.Server):
        raise TypeError(f"expected an rpc.Server, not {type(server).__name__}; see Server.add")
    return server
