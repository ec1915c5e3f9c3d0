"""A queue of events behind a real fd, as the kernel gives them."""

import os
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


def os_error(code: int, what: str) -> OSError:
    return OSError(code, f"{what}: {os.strerror(code)}")


class EventQueue(Generic[T]):
    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.events: deque[T] = deque()

    def put(self, event: T) -> None:
        if self.fd >= 0:
            self.events.append(event)
            os.eventfd_write(self.fd, 1)

    def get(self) -> T | None:
        event = self.events.popleft() if self.events else None
        if not self.events and self.fd >= 0:
            with suppress(BlockingIOError):
                os.eventfd_read(self.fd)
        return event

    def destroy(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
