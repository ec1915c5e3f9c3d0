"""Connecting to a server: once, or with a backoff until it is there."""

import errno
import logging
import random
from contextlib import ExitStack

from .._core import Device
from .._errors import ConnectError, Reason
from .._pipe import MessageSettings, dial, late_error
from .._runtime import current_runtime
from ._caller import Caller
from ._errors import IS_FULL

logger = logging.getLogger("aiordma")

FIRST_DELAY = 0.02
LONGEST_DELAY = 2.0
ATTEMPT_SECONDS = 10.0  # for one attempt of many, if there is no `connect_timeout`

# The protocol gives a refusal's cause only in words, which released servers have fixed.
_REASONS_BY_WORDS = {
    "the same secret=": Reason.WRONG_SECRET,
    IS_FULL: Reason.SERVER_FULL,
    "the backlog is full": Reason.SERVER_FULL,
    "lacks the resources": Reason.SERVER_FULL,
    "one end speaks": Reason.INCOMPATIBLE,
    "the hello announced": Reason.INCOMPATIBLE,
}
_REASONS_BY_ERRNO: dict[int | None, Reason] = {
    errno.ECONNREFUSED: Reason.NO_LISTENER,
    errno.EHOSTUNREACH: Reason.UNREACHABLE,
    errno.ETIMEDOUT: Reason.UNREACHABLE,
}
_LASTING = Reason.WRONG_SECRET, Reason.INCOMPATIBLE

_jitter = random.SystemRandom()  # it differs between forks, and leaves the program's seed alone


class Dialer:
    """Makes a client's connections. Each attempt resolves the name again.

    Attributes:
        obstacle: Why the latest attempt of `dial_until_connected` failed; None after a success.
        delay: About how long it waits before the next attempt.
    """

    def __init__(
        self,
        host: str,
        port: int | str,
        device: Device | str | None,
        seconds: float | None,
        settings: MessageSettings,
    ) -> None:
        self.device = device
        self.obstacle: ConnectError | None = None
        self.delay = 0.0
        self._host, self._port, self._seconds, self._settings = host, port, seconds, settings
        self._runtime = current_runtime()

    async def dial_in_time(self, *, persist: bool) -> Caller:
        """The first connection, within `connect_timeout`."""
        if not persist:
            return await self._dial(self._seconds)
        try:
            async with self._runtime.loop.timeout(self._seconds):
                return await self.dial_until_connected()
        except TimeoutError:
            late = late_error(self._host, self._port, self._seconds)
            raise self.obstacle or _explained(late) from None

    async def dial_until_connected(self) -> Caller:
        """Raises only what waiting would not cure, such as a wrong secret."""
        while True:
            if self.delay:
                seconds = _jitter.uniform(self.delay / 2, self.delay)
                await self._runtime.wait_queue().until(lambda: False, seconds=seconds)
            self.delay = min(max(2 * self.delay, FIRST_DELAY), LONGEST_DELAY)
            try:
                caller = await self._dial(self._seconds or ATTEMPT_SECONDS)
            except ConnectError as error:
                if error.reason in _LASTING:
                    raise
                logger.debug("%s", error)
                self.obstacle = error
            else:
                self.obstacle = None
                return caller

    async def _dial(self, seconds: float | None) -> Caller:
        """Connect, and wait for the server's welcome. Cancelling leaves nothing."""
        host, port = self._host, self._port
        with ExitStack() as undo:
            try:
                async with self._runtime.loop.timeout(seconds):
                    pipe = await dial(host, port, self.device, None, self._settings)
                    undo.callback(pipe.abort)
                    caller = Caller(pipe)
                    caller.framer.start()
                    await caller.line.until(lambda: caller.places or caller.error)
            except TimeoutError:
                raise _explained(late_error(host, port, seconds)) from None
            except ConnectError as error:
                _explained(error)
                raise
            if caller.error is not None:
                ended = ConnectError(f"cannot connect to {host} port {port}: {caller.error}")
                ended.reason, ended.safe_to_retry = caller.error.reason, True
                raise ended
            undo.pop_all()
        return caller


def _explained(error: ConnectError) -> ConnectError:
    said = (reason for words, reason in _REASONS_BY_WORDS.items() if words in str(error))
    error.reason, error.safe_to_retry = next(said, None), True
    if error.reason is None and not error.private_data.strip(b"\0"):
        error.reason = _REASONS_BY_ERRNO.get(error.errno)
    return error
