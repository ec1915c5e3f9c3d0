"""The one place that registers memory.

Small jobs run on the loop while its turn stays short, and the rest on worker threads.
"""

import errno
import functools
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any

from .._drivers import Access, Mr, Pd, view_of
from .._engine import RemoteRegion, address_of
from .._errors import RdmaError
from .._runtime import Handle, Job, Lane, retrying
from .adapter import Adapter
from .diagnosis import explained
from .gpu_copies import GpuCopier

Span = tuple[int, int, Any]  # an address, a size, and what holds that memory in place
RegisterSpan = Callable[[Pd, int, int, int], Mr]  # as `Pd.register`

# A long message is pinned a piece at a time.
SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 2 << 20
# What a process may pin for wide frames, unless a quarter of its locked-memory limit is less.
MOST_FOR_BLOCKS = 128 << 20

# UCX's estimate of what registering costs. Deregistering costs less.
_MICROSECONDS_PER_CALL = 16
_MICROSECONDS_PER_BYTE = 63 / (1 << 20)

_UNPINNABLE = (errno.EFAULT, errno.EOPNOTSUPP)

_REMOTE = int(Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
# We learn of data only from completions, so our own registrations need no ordering.
_TO_SEND = int(Access.RELAXED_ORDERING)
_TO_FILL = int(Access.RELAXED_ORDERING | Access.LOCAL_WRITE)


def whole_pages(nbytes: int) -> mmap.mmap:
    """Zeroed memory that shares no page with anything else, as fork protection needs."""
    try:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise RdmaError(
            f"cannot allocate {nbytes} bytes ({error.strerror}). Ask for less."
        ) from None


def span_of(view: memoryview) -> Span:
    return address_of(view), len(view), view


def microseconds_to_pin(spans: int, nbytes: int) -> float:
    return spans * _MICROSECONDS_PER_CALL + nbytes * _MICROSECONDS_PER_BYTE


class _Budget:
    """The bytes that the whole process has pinned for one purpose."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child has pinned nothing

    def _reset(self) -> None:
        self._used = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int, most: int | None) -> bool:
        with self._lock:
            fits = most is None or self._used + nbytes <= most
            self._used += nbytes * fits
        return fits

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self._used -= nbytes


_offer_budget, _block_budget = _Budget(), _Budget()


class _Registrations:
    """The driver's side of a `Pin`. Any thread may call either method, and both block."""

    register_span: RegisterSpan | None = None

    def __init__(self, spans: list[Span], access: int, on_destroyed: Callable[[], object]) -> None:
        self.mrs: list[Mr] = []
        self.moved: dict[int, int] = {}
        self.failed_bytes = 0
        self._spans = spans
        self._access = access
        self._on_destroyed = on_destroyed
        self._bounces: dict[int, memoryview] = {}
        self._lock = threading.Lock()

    def register(self, pd: Pd, may_bounce: bool) -> None:
        """It goes on from where an earlier call failed."""
        register = self.register_span or type(pd).register
        with self._lock:
            for index in range(len(self.mrs), len(self._spans)):
                addr, nbytes = self._spans[index][:2]
                self.failed_bytes = nbytes
                try:
                    self.mrs.append(register(pd, addr, nbytes, self._access))
                except OSError as error:
                    is_buffer = type(self._spans[index][2]) in (bytes, memoryview)
                    if not (may_bounce and is_buffer and error.errno in _UNPINNABLE):
                        raise
                    self._bounce(pd, index, addr, nbytes)

    def _bounce(self, pd: Pd, index: int, addr: int, nbytes: int) -> None:
        """Register a copy of memory that the kernel will not pin, such as a writable file's."""
        pages = memoryview(whole_pages(nbytes))
        pages[:] = view_of(addr, nbytes)
        self.mrs.append(pd.register(address_of(pages), nbytes, self._access))
        self._bounces[index], self.moved[index] = pages, address_of(pages) - addr

    def destroy(self) -> None:
        failure = None
        with self._lock:
            while self.mrs:
                try:
                    self.mrs.pop().destroy()
                except OSError as error:
                    failure = error
            if self._bounces and self._access & Access.LOCAL_WRITE:
                for index, pages in self._bounces.items():
                    view_of(*self._spans[index][:2])[:] = pages
            self._on_destroyed()
            if failure is not None:
                self._spans = []  # the handle keeps them, for good
                raise failure
            self._bounces.clear()
            while self._spans:  # one at a time, so that the loop's thread can take the GIL
                self._spans.pop()


class Pin:
    """The registrations of some spans of memory, which are made and destroyed together."""

    def __init__(
        self, pins: "Pins", spans: list[Span], access: int, budget: _Budget | None = None
    ) -> None:
        """It takes the list over, and empties it when it is destroyed."""
        self.nbytes = sum([span[1] for span in spans])
        self.addr = spans[0][0]
        self.microseconds = microseconds_to_pin(len(spans), self.nbytes)
        self._pins = pins
        on_destroyed = functools.partial(pins.forget, key := object(), budget, self.nbytes)
        self._registrations = _Registrations(spans, access, on_destroyed)
        self.handle: Handle[_Registrations] = Handle(pins.workers, pins.lane, "a region", pins.pd)
        self.handle.holding(self._registrations).keep = spans, self._registrations
        pins.live[key] = self.handle
        if access & _REMOTE:
            pins.exposed.add(key)

    @property
    def lkeys(self) -> list[int]:
        return [mr.lkey for mr in self._registrations.mrs]

    @property
    def rkeys(self) -> list[int]:
        return [mr.rkey for mr in self._registrations.mrs]

    @property
    def moved(self) -> dict[int, int]:
        """By a span's index, how far away the bounce buffer is that stands in for it."""
        return self._registrations.moved

    @property
    def remote(self) -> RemoteRegion:
        return RemoteRegion(
            addr=self.addr, length=self.nbytes, rkey=self._registrations.mrs[0].rkey
        )

    def register_with(self, register_span: RegisterSpan | None) -> "Pin":
        self._registrations.register_span = register_span
        return self

    def register(self, may_bounce: bool = False) -> None:
        """Blocks; for any thread."""
        registrations, pins = self._registrations, self._pins
        try:
            retrying(lambda: registrations.register(pins.pd.target, may_bounce))
        except OSError:
            nbytes = registrations.failed_bytes
            with explained(f"registering {nbytes} bytes", pins.context, nbytes):
                raise

    def destroy(self, lane: Lane | None = None) -> Job[None]:
        """Deregister it, on the loop if that is quick. Gives the job to wait for."""
        if not self.handle.is_doomed:
            self.handle.destroy(lane or self._pins.workers.lane_for_pins(self.microseconds / 2))
        return self.handle.job

    def destroy_now(self) -> None:
        self.handle.destroy(Lane.INLINE)
        self.handle.finish()


class Pins:
    """One protection domain's registrations."""

    def __init__(self, adapter: Adapter, pd: Handle[Pd], check_usable: Callable[[], None]) -> None:
        self.workers = adapter.runtime.workers
        self.context = adapter.context
        self.lane = adapter.lane
        self.pd = pd
        self.copier = GpuCopier(self.workers)
        self.live: dict[object, Handle[_Registrations]] = {}
        self.exposed: set[object] = set()
        # Where users' regions are registered; None to choose by their size.
        self.users_lane = None if adapter.lane is Lane.INLINE else Lane.PINS
        self._check_usable = check_usable
        self._to_read_into = _TO_FILL
        if self.context.capabilities.reads_need_remote_write:
            self._to_read_into |= int(Access.REMOTE_WRITE)

    @property
    def is_exposed(self) -> bool:
        """Whether a peer can reach any memory through this domain."""
        return bool(self.exposed)

    @property
    def piece_bytes(self) -> int:
        """An eighth of the locked-memory limit at most, as a transfer pins several at a time."""
        limit = self.context.locked_memory_limit()
        if limit is None:
            return LARGEST_PIECE
        return max(SMALLEST_PIECE, min(limit // 8, LARGEST_PIECE))

    @property
    def offer_limit(self) -> int | None:
        """A slow reader keeps an offer for as long as it likes, so all offers together leave half
        of the locked-memory limit for new connections."""
        limit = self.context.locked_memory_limit()
        return None if limit is None else limit // 2

    async def for_region(self, span: Span, access: int) -> Pin:
        return await self._register(self._new([span], access), self.users_lane, False)

    async def for_regions(
        self, spans: list[Span], access: int, register_span: RegisterSpan | None = None
    ) -> Pin:
        pin = self._new(spans, access).register_with(register_span)
        return await self._register(pin, self.users_lane, False)

    def for_pool(self, pool: memoryview) -> Pin:
        """A QP's own buffers. The caller registers it, with the QP's other blocking calls."""
        return self._new([span_of(pool)], _TO_FILL)

    async def for_piece(self, piece: memoryview, access: int, limit: int | None) -> Pin | None:
        """For part of a long message. None if it would pass `limit`, or cannot be pinned."""
        self._check_usable()
        if not _offer_budget.take(len(piece), limit):
            return None
        try:
            pin = self._new([span_of(piece[:])], _TO_SEND | int(access), _offer_budget)
            return await self._register(pin)
        except RdmaError:
            return None

    async def for_work(self, spans: list[Span], is_filled: bool, is_read: bool) -> Pin:
        """For one operation, which sends these spans, or fills them."""
        pin = self._new(spans, self._access_for(is_filled, is_read))
        return await self._register(pin, None, True)

    def for_work_now(self, spans: list[Span], is_filled: bool, is_read: bool) -> Pin:
        """As `for_work`, for a call that cannot wait."""
        return self._register_now(self._new(spans, self._access_for(is_filled, is_read)), True)

    def for_blocks_now(self, slab: memoryview) -> Pin | None:
        """For a pool of blocks. None if it would pass the process's budget for those."""
        self._check_usable()
        limit = self.context.locked_memory_limit()
        most = MOST_FOR_BLOCKS if limit is None else min(limit // 4, MOST_FOR_BLOCKS)
        if not _block_budget.take(len(slab), most):
            return None
        return self._register_now(self._new([span_of(slab)], _TO_FILL, _block_budget), False)

    def forget(self, key: object, budget: _Budget | None, nbytes: int) -> None:
        """A pin has been destroyed, on any thread."""
        del self.live[key]
        self.exposed.discard(key)
        if budget is not None:
            budget.give_back(nbytes)

    def destroy(self) -> None:
        """If the PD must be destroyed on the loop, deregister all pins now.

        Otherwise a worker that finishes the last pin would destroy the PD too.
        """
        if self.lane is Lane.INLINE:
            for handle in list(self.live.values()):
                handle.destroy()
                handle.finish()

    def _access_for(self, is_filled: bool, is_read: bool) -> int:
        # Asking for no write access spares private mappings a copy.
        return self._to_read_into if is_read else _TO_FILL if is_filled else _TO_SEND

    def _new(self, spans: list[Span], access: int, budget: _Budget | None = None) -> Pin:
        self._check_usable()
        return Pin(self, spans, access, budget)

    def _register_now(self, pin: Pin, may_bounce: bool) -> Pin:
        try:
            pin.register(may_bounce)
        except BaseException:
            pin.destroy_now()
            raise
        return pin

    async def _register(self, pin: Pin, lane: Lane | None = None, may_bounce: bool = False) -> Pin:
        lane = lane or self.workers.lane_for_pins(pin.microseconds)
        try:
            if lane is Lane.INLINE:
                pin.register(may_bounce)
            else:
                await self.workers.run(lane, lambda: pin.register(may_bounce))
                self._check_usable()
        except (GeneratorExit, KeyboardInterrupt):
            pin.destroy_now()
            raise
        except BaseException:
            await pin.destroy(lane).wait(shield=True)
            raise
        return pin
