"""Lending registered memory to a peer, and taking it back for certain."""

import functools
import hashlib
import inspect
import typing
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from .._arguments import time_limit
from .._core import RegionSet
from .._drivers import has_open_gpus
from .._engine import Borrowed, Link, Loan, RegionSlice, RemoteRegion, gpu_memory_of, pack_lease
from .._errors import ClosedError, RdmaError, UnsupportedError
from .._loops import Cancellable
from .._runtime import Opening, Resource, Runtime
from .ending import Ending
from .leases import MAX_LEASES, Borrower, Lender
from .protocol import Protocol
from .wire import RECALL, RETURNED, Feature

if TYPE_CHECKING:
    from .pipe import MessagePipe

R = TypeVar("R", covariant=True)


class Lendable(Generic[R]):
    """What a higher layer derives from, to have `lend` take its objects."""

    def _for_lease(self) -> tuple[Sequence[RegionSlice], Callable[[bytes], R]]:
        """Its memory on each device, and what makes its `remote` from a lease's bytes."""
        raise NotImplementedError


class LentOn(typing.Protocol):
    """What a `Lease` needs of its connection, or of its rails."""

    lender_id: int

    def poll(self) -> None:
        """Take the completions that are there now."""

    def fail_as_lost(self, reason: str, *, at_once: bool = False) -> None:
        """Destroy every QP, and then call `Lender.on_end`."""


class Lending:
    """One pipe's leases, in both directions.

    Args:
        hellos: Ours and the peer's. Their nonces tell this connection's leases from any other's.
    """

    def __init__(
        self, link: Link, protocol: Protocol, ending: Ending, hellos: tuple[bytes, bytes]
    ) -> None:
        self.link, self.ending = link, ending
        self.lender: Lender | None = None
        if Feature.LEASES in protocol.features:
            ours, theirs = hellos
            self.lender_id = _lender_id(ours, theirs)
            self.lender = Lender(protocol.send_control, protocol.body_bytes)
            link.borrowed = Borrowed(_lender_id(theirs, ours))
            borrower = Borrower(protocol.send_control, link.borrowed.end)
            protocol.control_handlers[RECALL] = borrower.on_recall
            protocol.control_handlers[RETURNED] = self.lender.on_returned

    def poll(self) -> None:
        self.link.poll()

    def fail_as_lost(self, reason: str, *, at_once: bool = False) -> None:
        self.ending.fail_as_lost(reason, at_once=at_once)

    def on_end(self) -> None:
        """End every lease, if the QP has been destroyed."""
        if self.lender is not None and self.link.is_destroyed:
            self.lender.on_end()


def _lender_id(lenders_hello: bytes, borrowers_hello: bytes) -> int:
    return int.from_bytes(hashlib.sha256(lenders_hello + borrowers_hello).digest()[:8])


class Lease(Resource, Generic[R]):
    """Memory that is lent to one connection's peer, from `lend`.

    Once it is closed, in any way, the peer's NIC has finished with that memory and will not start
    again. Leaving its `async with`, or `aclose`, recalls it and waits for the peer's answer;
    cancellation does not shorten that wait. `abort` cannot wait, so it aborts the connection.
    """

    def __init__(
        self,
        runtime: Runtime,
        lending: LentOn,
        lender: Lender,
        memory: Sequence[RegionSlice],
        make_remote: Callable[[bytes], R],
        grace: float | None,
    ) -> None:
        self._loans: dict[RegionSlice, Loan] = {}
        try:
            for part in memory:
                self._loans[part] = Loan(part, functools.partial(self._on_region_closed, part))
        except ClosedError:
            self._release_loans()
            raise
        super().__init__(runtime)
        self._lending, self._lender = lending, lender
        self._grace = grace
        self._timer: Cancellable | None = None
        self._is_recalled = self._is_over = False
        self._changes = runtime.wait_queue()
        self._slot, serial = self._lender.begin(self._on_over)
        self._remote = make_remote(pack_lease(lending.lender_id, self._slot, serial))

    @property
    def remote(self) -> R:
        """What to give the peer, in place of the lent object's own `remote`."""
        if self._is_closed:
            raise ClosedError("the Lease is closed")
        return self._remote

    async def aclose(self) -> None:
        """Recall it, and wait until the peer has answered or the connection is gone.

        A failed connection is no error here. A cancellation is raised only after the wait.
        """
        await super().aclose()

    def abort(self) -> None:
        """End it at once. Unless the peer has given it back already, that aborts the connection."""
        super().abort()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if _may_await(error, traceback) and self._runtime.loop.is_running():
            await self.aclose()
        else:
            self.abort()

    def __repr__(self) -> str:
        return f"<Lease of {self._remote!r}>"

    async def _flush(self, after_error: bool) -> None:
        if not (self._is_recalled or self._is_over):
            self._is_recalled = True
            if self._grace is not None:
                self._timer = self._runtime.loop.call_later(self._grace, self._on_grace_passed)
            self._lender.recall(self._slot)
        await self._changes.until(lambda: self._is_over, shield=True)

    def _on_grace_passed(self) -> None:
        self._timer = None
        self._lending.poll()  # the answer may have come while our loop was blocked
        self._runtime.loop.call_soon(self._give_up)

    def _give_up(self) -> None:
        if not self._is_over:
            self._lending.fail_as_lost(
                "it was aborted, as the only way to take lent memory back from a peer that has not "
                f"answered within grace={self._grace:g} seconds. Connect again, or raise grace"
            )

    def _on_over(self) -> None:
        self._is_over = True
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._release_loans()
        self._changes.wake_all()

    def _release_loans(self) -> None:
        while self._loans:
            part, loan = self._loans.popitem()
            if (gpu := gpu_memory_of(part)) is not None:
                gpu.flush()
            loan.release()

    def _on_region_closed(self, part: RegionSlice) -> None:
        if isinstance(part, RegionSet) and part.is_removed:  # with its QPs; other rails go on
            self._loans.pop(part).release()
            return
        self._lending.fail_as_lost(
            "it was aborted, because a region was closed while it was lent. "
            "End the lease before closing the region",
            at_once=True,
        )

    def _destroy(self) -> None:
        if not self._is_over:
            self._lending.fail_as_lost(
                "it was aborted, as the only way to take lent memory back without waiting. "
                "End a lease with `async with` or aclose()",
                at_once=True,
            )


def _may_await(error: BaseException | None, traceback: TracebackType | None) -> bool:
    """An async generator that is being closed may still await, but a coroutine may not."""
    if isinstance(error, GeneratorExit):
        flags = 0 if traceback is None else traceback.tb_frame.f_code.co_flags
        return bool(flags & inspect.CO_ASYNC_GENERATOR)
    return not isinstance(error, KeyboardInterrupt | SystemExit)


class Lends:
    """The `lend` of a message connection, and of both ends of an RPC connection."""

    _pipe: "MessagePipe"

    @overload
    def lend(
        self, memory: RegionSlice, *, grace: float | None = None
    ) -> Opening[Lease[RemoteRegion]]: ...

    @overload
    def lend(self, memory: Lendable[R], *, grace: float | None = None) -> Opening[Lease[R]]: ...

    def lend(self, memory: Any, *, grace: float | None = None) -> Opening[Lease[Any]]:
        """Lend memory to the peer for an `async with` block. Give the peer `lease.remote`.

        However the block ends, the peer's NIC has then finished with the memory and will not start
        again, and the connection goes on. Beginning sends and pins nothing; cancelling it leaves
        nothing behind.

        Args:
            memory: A region, a slice, or a `TensorSet` or view, on this connection's device and
                with the `access=` that the peer needs.
            grace: Seconds to wait for the peer at the end, before aborting the connection instead.
                By default, until the keepalive finds the peer lost.

        Raises:
            TypeError, ValueError: It is not registered memory of this connection's device.
            UnsupportedError: The peer's aiordma is too old for leases, or the memory is staged.
            RdmaError: 65,536 leases are open on this connection already.
            PeerClosedError, ConnectionLostError, ClosedError: The connection or region has ended.
        """
        return Opening(self._lend(memory, time_limit("grace", grace)))

    async def _wait_for_connection(self) -> None:
        """A client that reconnects waits here until `_pipe` is its next connection."""

    async def _lend(self, memory: Any, grace: float | None) -> Lease[Any]:
        runtime = self._pipe.runtime
        runtime.reactor.check()
        await wait_for_kernels(runtime, memory)
        await runtime.checkpoint()
        await self._wait_for_connection()
        lending = self._pipe.lending
        parts, make_remote = parts_of(memory)
        if lending.ending.error is not None:
            raise lending.ending.failure()
        if lending.ending.is_closing:
            raise ClosedError("the connection is closed")
        if lending.lender is None:
            raise UnsupportedError(
                "the peer's aiordma is too old for leases. Upgrade it; or give it the region's own "
                "remote, and close the connection before reusing the memory after a failed call."
            )
        if not all(map(lending.link.can_use, parts)):
            raise ValueError("the memory belongs to another Device. Register it on conn.device")
        if lending.lender.is_full:
            raise RdmaError(f"{MAX_LEASES} leases are open on this connection. End some first.")
        return Lease(runtime, lending, lending.lender, parts, make_remote, grace)


async def wait_for_kernels(runtime: Runtime, memory: object) -> None:
    """Before CUDA memory is lent, wait for what is queued on the current stream."""
    if has_open_gpus():
        gpus = [gpu for part in parts_of(memory)[0] if (gpu := gpu_memory_of(part)) is not None]
        if gpus:  # each device has the same tensors
            await gpus[0].order().wait(runtime.workers)


def parts_of(memory: object) -> tuple[Sequence[RegionSlice], Callable[[bytes], Any]]:
    if isinstance(memory, RegionSlice):
        bare = memory.remote.to_bytes()
        return [memory], lambda lease: RemoteRegion.from_bytes(bare + lease)
    if isinstance(memory, Lendable):
        return memory._for_lease()  # noqa: SLF001 (a plain name would be public)
    raise TypeError(
        f"lend takes a region, a slice of one or a TensorSet, not {type(memory).__name__}. "
        "Register the memory first, with the access= that the peer needs"
    )
