"""A semaphore that serves its waiters in order."""

from .._engine import WaitQueue


class Permits:
    def __init__(self, line: WaitQueue, count: int) -> None:
        self._line = line
        self._free = count
        self._waiting = 0  # this counts a task that has been woken, and has not run yet

    def is_free(self) -> bool:
        return self._free > self._waiting

    def try_acquire(self) -> bool:
        is_free = self.is_free()
        self._free -= is_free
        return is_free

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        self._waiting += 1
        try:
            await self._line.wait()
            while not self._free:
                await self._line.wait()
        except BaseException:
            if self._free:
                self._line.wake_one()
            raise
        finally:
            self._waiting -= 1
        self._free -= 1

    def release(self) -> None:
        self._free += 1
        self._line.wake_one()
