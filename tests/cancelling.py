"""Cancelling a call at each of its await points in turn."""

import itertools

import anyio


class CancelAt:
    """Awaits a coroutine, and cancels it as it suspends for the nth time."""

    def __init__(self, nth, coroutine, cancel):
        self.left, self.coroutine, self.cancel = nth, coroutine, cancel

    def __await__(self):
        resume, value = self.coroutine.send, None
        if self.left == 0:
            self.cancel()
        while True:
            try:
                trap = resume(value)
            except StopIteration:
                return
            self.left -= 1
            if self.left == 0:
                self.cancel()
            try:
                resume, value = self.coroutine.send, (yield trap)
            except BaseException as error:
                resume, value = self.coroutine.throw, error


async def at_every_await(call):
    """Run `call` cancelled at its first suspension, then its second, until it has no more."""
    for nth in itertools.count():
        with anyio.CancelScope() as scope:
            driver = CancelAt(nth, call(), scope.cancel)
            await driver
        yield nth
        if driver.left > 0:
            return
