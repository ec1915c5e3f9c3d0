"""Handing each message to a protocol on top as it arrives, from the loop's own callback."""

import typing

from .._engine import Gather, WaitQueue
from .._errors import RdmaError
from .._loops import Loop
from .ending import Ending
from .protocol import LongMessage, Protocol
from .receiver import Receiver
from .wire import Violation


class LongReader:
    """A message of several frames. Its methods return False if it was withdrawn or cut off."""

    def __init__(self, receiver: Receiver, message: LongMessage) -> None:
        self.size = message.size
        self._receiver, self._message = receiver, message

    async def fill(self, view: memoryview) -> bool:
        """Read its next bytes. Raises `RdmaError` if they cannot be pinned."""
        return await self._receiver.fill(self._message, view)

    async def skip(self) -> bool:
        return await self._receiver.skip(self._message)


class Consumer(typing.Protocol):
    """A protocol on a pipe. Its message handlers may raise `Violation`, which ends the pipe."""

    def on_message(self, message: bytes) -> None: ...

    def on_copied_message(self, message: Gather) -> None:
        """A message of several frames, all of which are here. Copy it out before returning."""

    async def on_long_message(self, reader: LongReader) -> None:
        """Any other message of several frames. Read or skip all of it."""

    def on_end(self) -> None:
        """The pipe has ended, and all that had arrived whole has been delivered."""


class Delivery:
    """Calls a `Consumer` in order: directly, or from a task if a message has to be waited for."""

    def __init__(
        self,
        loop: Loop,
        protocol: Protocol,
        ending: Ending,
        receiver: Receiver,
        arrivals: WaitQueue,
        consumer: Consumer,
    ) -> None:
        self._loop, self._protocol, self._ending = loop, protocol, ending
        self._receiver, self._arrivals, self._consumer = receiver, arrivals, consumer
        self._is_reading = self._has_ended = False

    def deliver(self) -> None:
        """Pass on the inbox's messages, and then the pipe's end. Called when either changes."""
        protocol, inbox = self._protocol, self._protocol.inbox
        if self._is_reading:
            self._arrivals.wake_all()
            # The reading task goes first, unless closing this end has dropped its message.
            if not (self._ending.is_closing and self._ending.error and not inbox):
                return
        try:
            while inbox:
                message = inbox[0]
                if not isinstance(message, LongMessage):
                    self._consumer.on_message(protocol.take_whole())
                elif message.is_fully_copied:
                    self._consumer.on_copied_message(protocol.take_parts(message))
                elif protocol.should_await_all_parts(message):
                    break
                else:
                    self._is_reading = True
                    protocol.consumer = None
                    self._loop.spawn(self._read_long_message, self._after_reading)
                    return
            protocol.consumer = self._consumer.on_message
        except Violation as violation:
            self.fail(violation)
        if self._ending.error is not None and not self._has_ended:
            self._has_ended = True
            self._consumer.on_end()

    def fail(self, violation: Violation) -> None:
        self._protocol.drop_inbox()
        self._ending.on_protocol_end(violation)

    async def _read_long_message(self) -> None:
        inbox = self._protocol.inbox
        try:
            if inbox and isinstance(inbox[0], LongMessage):
                await self._consumer.on_long_message(LongReader(self._receiver, inbox[0]))
        except Violation as violation:
            self.fail(violation)
        except BaseException as error:  # no memory even for a header, or the loop is ending
            self._protocol.drop_inbox()
            self._ending.fail_as_lost(f"a message could not be received: {error!r}", at_once=True)
            if not isinstance(error, RdmaError):
                raise

    def _after_reading(self) -> None:
        self._is_reading = False
        if self._loop.is_running():
            self.deliver()
