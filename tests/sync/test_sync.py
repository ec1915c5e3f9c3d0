"""The blocking interface."""

import asyncio
import inspect
import os
import signal
import subprocess
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import ALL_ACCESS, PYTHON

import aiordma
from aiordma import RemoteRegion, sync
from aiordma.sync._proxy import _proxy_types


@contextmanager
def pair(layer, **options):
    with (
        layer.listen("localhost", 0, **options) as listener,
        layer.connect("localhost", listener.port, **options) as a,
        next(listener) as b,
    ):
        yield a, b


@contextmanager
def serving(*handlers):
    server = sync.rpc.Server()
    for handler in handlers:
        server.method(handler)
    with (
        server.listen("localhost", 0) as listener,
        sync.rpc.connect("localhost", listener.port) as client,
    ):
        yield client, listener


def signal_main_thread(number):
    signal.pthread_kill(threading.main_thread().ident, number)


@pytest.fixture
def nudge():
    """CPython handles a signal that comes just before a lock's wait only at the next signal."""
    before = signal.signal(signal.SIGWINCH, lambda *_: None)
    yield lambda: signal_main_thread(signal.SIGWINCH)
    signal.signal(signal.SIGWINCH, before)


async def press_ctrl_c_and_wait(nudge):
    signal_main_thread(signal.SIGINT)
    while True:
        await asyncio.sleep(0)
        nudge()


@pytest.mark.soft
@pytest.mark.parametrize("name", ["", "messages", "rpc", "tensors"])
def test_all_that_is_async_has_a_blocking_form(name):
    theirs, ours = (getattr(root, name, root) for root in (aiordma, sync))
    for public in theirs.__all__:
        thing = getattr(theirs, public)
        if inspect.isclass(thing) and {"aclose", "abort", "__await__"} & set(dir(thing)):
            proxy = getattr(ours, public)
            assert proxy is _proxy_types[thing]
            for method, twin in ("__aenter__", "__enter__"), ("__anext__", "__next__"):
                assert hasattr(thing, method) == hasattr(proxy, twin), (public, method)
        elif inspect.iscoroutinefunction(inspect.unwrap(thing)):
            assert inspect.signature(getattr(ours, public)) == inspect.signature(thing)


def test_a_qp_and_its_memory():
    with (
        pair(sync) as (a, b),
        a.device.alloc(8) as mine,
        b.device.alloc(8, access=ALL_ACCESS) as theirs,
    ):
        mine.view[:] = b"12345678"
        assert a.post_send([b"and ", mine]).wait().nbytes == 12
        assert b.recv() == b"and 12345678"
        a.write_many([(mine, theirs.remote)])
        a.read(mine[:4], theirs.remote[4:])
        assert (mine.view, mine.device, a.stats().reads) == (b"56785678", a.device, 1)
    assert (a.closed, mine.closed) == (True, True)
    with pytest.raises(aiordma.ClosedError):
        a.send(b"")


def test_threads_share_a_connection_and_a_timeout_loses_nothing():
    with pair(sync.messages) as (a, b), ThreadPoolExecutor(4) as threads:
        with pytest.raises(TimeoutError), sync.timeout(0.01):
            b.recv()
        list(threads.map(a.send, [bytes([number]) for number in range(20)]))
        a.close()
        assert sorted(b) == [bytes([number]) for number in range(20)]


def test_calls_streams_and_stubs():
    def total(numbers: Iterator[int]) -> int:
        return sum(numbers)

    async def count(most: int) -> AsyncIterator[int]:
        for number in range(most):
            yield number

    class Service:
        def total(self, numbers: Iterator[int]) -> int: ...

    with serving(total, count) as (client, listener):
        # The iterator blocks on the same client.
        assert client.call("total", client.stream("count", 4)) == 6
        assert client.stub(Service).total(numbers=iter([1, 2])) == 3
        with client.stream("count", 100) as numbers:
            assert next(numbers) == 0
        with pytest.raises(aiordma.rpc.RemoteError, match="nothing"):
            client.call("nothing")
        assert listener.connections[0].peer == client.local


def test_a_handler_pulls_lent_tensors():
    def load(theirs: aiordma.tensors.RemoteTensorSet) -> list[float]:
        conn, mine = sync.rpc.current_connection(), {"bias": np.zeros(2)}
        with sync.tensors.register(conn.device, mine) as registered:
            registered.pull(conn, theirs)
        return mine["bias"].tolist()

    with (
        serving(load) as (client, _),
        sync.tensors.register(client.device, {"bias": np.arange(4.0)}, access=ALL_ACCESS) as all,
        client.lend(all.narrow(0, 1, 2)) as lease,
    ):
        assert list(all) == ["bias"]
        assert client.call("load", lease.remote) == [1, 2]


def test_ctrl_c_cancels_a_call_and_ends_its_lease_in_good_order(nudge):
    async def stall(target: RemoteRegion) -> None:
        try:
            await press_ctrl_c_and_wait(nudge)
        finally:
            cancelled.set()

    def ping() -> str:
        return "pong"

    cancelled = threading.Event()
    with serving(stall, ping) as (client, _), client.device.alloc(8, access=ALL_ACCESS) as region:
        with pytest.raises(KeyboardInterrupt), client.lend(region) as lease:
            client.call("stall", lease.remote)
        cancelled.wait()
        assert client.call("ping") == "pong"


@pytest.mark.soft
def test_a_second_ctrl_c_does_not_cut_the_cancellation_short(nudge):
    async def slow_to_cancel():
        for _ in range(2):
            with pytest.raises(asyncio.CancelledError):
                await press_ctrl_c_and_wait(nudge)
        ended.append(True)

    ended = []
    with pytest.raises(KeyboardInterrupt):
        sync._thread.block_on(slow_to_cancel)
    assert ended


@pytest.mark.soft
def test_it_works_inside_a_loop_but_not_on_its_own():
    async def nested():
        return client.call("nested")

    async def main():
        with pytest.raises(aiordma.rpc.RemoteError, match="would never return"):
            client.call("nested")

    with serving(nested) as (client, _):
        asyncio.run(main())


@pytest.mark.soft
def test_a_listener_serves_until_a_signal(nudge):
    before = signal.getsignal(signal.SIGUSR1)

    def signal_once_handled():
        while signal.getsignal(signal.SIGUSR1) is before:
            os.sched_yield()
        signal_main_thread(signal.SIGUSR1)
        while not listener.closed:
            nudge()

    with serving() as (_, listener), ThreadPoolExecutor() as threads:
        threads.submit(signal_once_handled)
        listener.serve_until_signal(signal.SIGUSR1)
        assert listener.closed
    assert signal.getsignal(signal.SIGUSR1) is before


FORKS_AND_EXITS = """
import os, sys, threading
from aiordma import RdmaError, sync

listener = sync.messages.listen("localhost", 0)
port = listener.port
if not os.fork():
    try:
        listener.accept()
    except RdmaError as error:
        with sync.messages.connect("localhost", port) as conn:
            conn.send(str(error).encode())
    sys.exit()
print(listener.accept().recv().decode())
assert os.wait()[1] == 0
threading.Thread(target=listener.accept, daemon=True).start()
"""


@pytest.mark.one_guest
def test_a_child_has_its_own_thread_and_exit_waits_for_nothing():
    command = [*PYTHON, "-Wignore::DeprecationWarning", "-c", FORKS_AND_EXITS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "belongs to the parent process" in done.stdout
