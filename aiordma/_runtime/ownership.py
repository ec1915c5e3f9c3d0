"""Who closes a resource, who is warned if nobody does, and what fails with it."""

import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import NamedTuple

from .._errors import RdmaError
from .workers import Workers


class Hooks(NamedTuple):
    """What an `Ownership` calls on its resource: `Resource._flush`, `_fail` and `abort`."""

    flush: Callable[[bool], Awaitable[None]]
    fail: Callable[[RdmaError], None]
    abort: Callable[[], None]


class Ownership:
    """One resource's ties to others, which decide the order of closing. Each resource has one.

    Its *parts* are what it owns, such as a QP's private CQ. They are closed after it, and warn of
    no leak themselves. Its *dependents* are what was made on it, such as a device's QPs. They fail
    when it does, and are closed before it.

    Attributes:
        origin: Where the user made it, for a leak warning. None if the library closes it.
        hooks: The resource's own methods; None once it is closed.
    """

    def __init__(self, hooks: Hooks) -> None:
        self.origin: tuple[str, int] | None = _caller()
        self.hooks: Hooks | None = hooks
        self.dependents: dict[Ownership, bool] = {}  # True for those added with `last`
        self._parts: list[Ownership] = []
        self._dependencies: list[Ownership] = []

    def give_to_caller(self) -> None:
        """Make the user responsible for it: a leak warning will name their calling line."""
        self.origin = _caller()

    def give_to_library(self) -> None:
        """Make the library responsible for it, so that it raises no leak warning."""
        self.origin = None

    def own(self, part: "Ownership") -> None:
        """Close `part` after this resource."""
        part.give_to_library()
        self._parts.append(part)

    def depend_on(self, other: "Ownership", *, last: bool = False) -> None:
        """Fail when `other` fails, and be closed before it.

        With `last`, that happens after `other`'s other dependents, which may be using this one.
        """
        other.dependents[self] = last
        self._dependencies.append(other)

    def wrap(self, inner: "Ownership") -> None:
        """Own `inner` and depend on it, so that closing either closes both."""
        self.own(inner)
        self.depend_on(inner)

    async def aclose(self, workers: Workers, after_error: bool = False) -> None:
        """Flush, abort, and wait for the workers to destroy what that abort gave them."""
        try:
            await self.flush(after_error)
        except BaseException:
            self.abort()
            raise
        await workers.wait_for_destroyed(self.abort)

    async def flush(self, after_error: bool = False) -> None:
        if self.hooks is not None:
            await self.hooks.flush(after_error)

    async def flush_parts(self, after_error: bool = False) -> None:
        for part in list(self._parts):
            await part.flush(after_error)

    async def flush_last_dependents(self) -> None:
        """Flush the dependents that were added with `last`: a device's regions."""
        for dependent in [one for one, is_last in self.dependents.items() if is_last]:
            await dependent.flush()

    def fail(self, error: RdmaError) -> None:
        """Make the dependents unusable, and then the resource. All stay open."""
        for dependent in self._dependents_in_order():
            dependent.fail(error)
        if self.hooks is not None:
            self.hooks.fail(error)

    def abort(self) -> None:
        """Call the resource's `abort`, unless it is closed."""
        if self.hooks is not None:
            self.hooks.abort()

    def destroy(self, destroy_resource: Callable[[], None]) -> None:
        """Abort the dependents, call `destroy_resource`, and abort the parts.

        Only the resource's own `abort` calls this, once. Everyone else calls `abort`.
        """
        self.hooks = None
        while self._dependencies:
            self._dependencies.pop().dependents.pop(self, None)
        for dependent in self._dependents_in_order():
            dependent.abort()
        destroy_resource()
        while self._parts:
            self._parts.pop(0).abort()

    def _dependents_in_order(self) -> "list[Ownership]":
        return sorted(self.dependents, key=self.dependents.__getitem__)


def _caller() -> tuple[str, int]:
    """The file and line of the nearest code that is not ours."""
    frame: FrameType = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("aiordma."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
