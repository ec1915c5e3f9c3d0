"""The server's side."""

import logging
from collections.abc import Callable

from .._arguments import Port, duration
from .._cm import BACKLOG_IS_FULL, Answer, CmListener, refusal
from .._cm import bind as bind_for_qps
from .._core import Device, QpPool, QPSettings, link_of
from .._drivers import Endpoint
from .._engine import Link
from .._runtime import Acceptor, Resource, current_runtime, ownership_of
from .handshake import Refused, check_greeting, greeting
from .options import MessageSettings
from .pending import PendingConnection
from .pipe import MessagePipe

logger = logging.getLogger("aiordma")


class PipeListener(Resource):
    """Runs clients' handshakes side by side, and gives their pipes to `acceptor`.

    Attributes:
        reason_to_reject: Called for each new client. It returns why to reject it, or None.
        choose_device: Called with each client's note. It returns the `Device` for its QP, or None
            for the listener's; or it raises `Refused`.
        nic: The NIC that has its address.
    """

    def __init__(self, settings: MessageSettings, handshake_timeout: float) -> None:
        super().__init__(current_runtime())
        self.acceptor = Acceptor[MessagePipe](self._runtime, handshake_timeout)
        self.reason_to_reject: Callable[[], str | None] = lambda: None
        self.choose_device: Callable[[bytes], Device | None] = lambda _: None
        self.nic: str | None = None
        self.pool = QpPool()
        self.host, self.port = "", 0
        self._settings = settings
        self._handshake_timeout = handshake_timeout
        self._qps: CmListener | None = None
        self._ownership.give_to_library()

    @property
    def waiting(self) -> int:
        """The clients in either handshake, or not yet accepted."""
        return self.acceptor.waiting + (self._qps.acceptor.waiting if self._qps else 0)

    def __repr__(self) -> str:
        return f"<Listener for {self._settings.service} on {self.host} port {self.port}>"

    def start(self, qps: CmListener) -> None:
        self._qps, self.host, self.port, self.nic = qps, qps.host, qps.port, qps.nic
        self._ownership.wrap(ownership_of(qps))
        qps.acceptor.on_end = self.acceptor.fail
        qps.acceptor.serve(lambda qp: self._begin_handshake(link_of(qp)))

    def screen(self, peer: Endpoint, private_data: bytes) -> Answer:
        try:
            check_greeting(private_data, self._settings.service)
        except Refused as reason:
            logger.warning("%r turned %s away: %s", self, peer.host, reason)
            return refusal(str(reason))
        if (own_reason := self.reason_to_reject()) is not None:
            return refusal(own_reason)
        if self._qps is not None and self.waiting >= self._qps.backlog:
            return BACKLOG_IS_FULL
        try:
            device = self.choose_device(after_greeting(private_data))
        except Refused as reason:
            return refusal(str(reason))
        return Answer(True, greeting(self._settings.service), device)

    def _begin_handshake(self, link: Link) -> None:
        pending = PendingConnection(link, self._settings, self._on_change, is_client=False)
        self.acceptor.begin(pending, lambda: self._log_rejection(pending))

    def _on_change(self, pending: PendingConnection) -> None:
        # A refused client stays pending until it disconnects, so that the refusal reaches it.
        if not self.acceptor.is_pending(pending):
            return
        if pending.pipe is not None:
            self.acceptor.finish(pending, pending.pipe)
        elif pending.has_ended:
            self._log_rejection(pending)
            self.acceptor.reject(pending)

    def _log_rejection(self, pending: PendingConnection) -> None:
        reason = pending.failure or f"no handshake in {self._handshake_timeout:g} seconds"
        logger.warning("%r turned %s away: %s", self, pending.peer.host, reason)

    def _destroy(self) -> None:
        self.acceptor.destroy()


def after_greeting(private_data: bytes) -> bytes:
    """The note that a client gave to `dial`, zero-padded."""
    return private_data[len(greeting("")) :]


async def bind(
    host: str | None,
    port: Port,
    device: Device | str | None,
    backlog: int,
    handshake_timeout: float,
    settings: MessageSettings,
) -> PipeListener:
    """Start listening. The caller must close the listener. Cancelling leaves nothing."""
    listener = PipeListener(settings, duration("handshake_timeout", handshake_timeout))
    try:
        qp_settings, pool = QPSettings.of(settings.qp), listener.pool
        listener.start(
            await bind_for_qps(host, port, device, qp_settings, backlog, listener.screen, pool)
        )
    except BaseException:
        listener.abort()
        raise
    return listener
