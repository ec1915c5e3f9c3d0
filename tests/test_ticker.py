"""One timer for all keepalives."""

import pytest

from aiordma import messages
from aiordma._runtime import current_runtime
from aiordma._runtime.ticker import CALLS_PER_TURN, Ticker

pytestmark = pytest.mark.soft


class Timer:
    def __init__(self, timers, callback):
        self.timers, self.callback = timers, callback

    def cancel(self):
        if self in self.timers:
            self.timers.remove(self)


class FakeLoop:
    def __init__(self):
        self.timers, self.soon = [], []

    def call_later(self, seconds, callback):
        self.timers.append(Timer(self.timers, callback))
        return self.timers[-1]

    def call_soon(self, callback):
        self.soon.append(callback)


def test_a_tick_is_spread_over_turns_and_skips_those_removed():
    loop, called = FakeLoop(), []
    ticker = Ticker(loop)
    callbacks = [lambda n=n: called.append(n) for n in range(CALLS_PER_TURN + 3)]
    for callback in callbacks:
        ticker.add(10, callback)
    assert len(loop.timers) == 1
    loop.timers.pop().callback()
    assert (len(called), loop.timers) == (CALLS_PER_TURN, [])
    ticker.remove(10, callbacks[-1])
    loop.soon.pop()()
    assert (called, len(loop.timers), loop.soon) == (list(range(CALLS_PER_TURN + 2)), 1, [])
    for callback in callbacks:
        ticker.remove(10, callback)
    assert not loop.timers


def test_a_callback_that_raises_stops_no_other():
    loop, called = FakeLoop(), []
    ticker = Ticker(loop)
    ticker.add(10, lambda: 1 / 0)
    ticker.add(10, lambda: called.append(True))
    with pytest.raises(ZeroDivisionError):
        loop.timers.pop().callback()
    loop.soon.pop()()
    assert (called, len(loop.timers)) == ([True], 1)


@pytest.mark.anyio
async def test_connections_share_it_and_leave_it():
    groups = current_runtime().ticker._groups
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port),
        listener.accept(),
    ):
        assert [len(group.callbacks) for group in groups.values()] == [2]
    assert not groups
