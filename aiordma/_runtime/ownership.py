"""Who closes a resource, who is warned if nobody does, and what fails with it."""

import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import NamedTuple

from .._errors import RdmaError
from .workers import Workers


class Hooks(NamedTuple):
    """The methods of a `Resource`, which explains them."""

    flush: Callable[[bool], Awaitable[None]]
    fail: Callable[[RdmaError], None]
    abort: Callable[[], None]


class Ownership:
    """One resource's place among the others.

    Its *parts* are closed after it, and warn of no leak themselves. Its *dependents* fail when it
    does, and are closed before it.

    Attributes:
        origin: The file and line to which a leak warning points; None if there is to be none.
        hooks: None once it is closed.
    """

    def __init__(self, hooks: Hooks) -> None:
        self.origin: tuple[str, int] | None = _caller()
        self.hooks: Hooks | None = hooks
        self.dependents: dict[Ownership, bool] = {}  # with whether each goes last
        self._parts: list[Ownership] = []
        self._needs: list[Ownership] = []

    def give_to_caller(self) -> None:
        """The user's code that is running must close it."""
        self.origin = _caller()

    def give_to_library(self) -> None:
        """Our own code closes it, so it is no leak of the user's."""
        self.origin = None

    def own(self, part: "Ownership") -> None:
        part.give_to_library()
        self._parts.append(part)

    def depend_on(self, other: "Ownership", *, last: bool = False) -> None:
        """With `last`, it fails and closes after the other dependents, which may be using it."""
        other.dependents[self] = last
        self._needs.append(other)

    def wrap(self, inner: "Ownership") -> None:
        """Stand for another resource: closing either closes both."""
        self.own(inner)
        self.depend_on(inner)

    async def aclose(self, workers: Workers, after_error: bool = False) -> None:
        """Flush, abort, and wait for the workers to free what it held."""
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
        for dependent in [one for one, is_last in self.dependents.items() if is_last]:
            await dependent.flush()

    def fail(self, error: RdmaError) -> None:
        for dependent in self._dependents_in_order():
            dependent.fail(error)
        if self.hooks is not None:
            self.hooks.fail(error)

    def abort(self) -> None:
        if self.hooks is not None:
            self.hooks.abort()

    def close(self, destroy: Callable[[], None]) -> None:
        """For `Resource.abort`: close the dependents, call `destroy`, and close the parts."""
        self.hooks = None
        while self._needs:
            self._needs.pop().dependents.pop(self, None)
        for dependent in self._dependents_in_order():
            dependent.abort()
        destroy()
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
