"""What the kernel's pinning means for forked children, and for a process with CAP_IPC_LOCK."""

import subprocess

import pytest
from helpers import PYTHON

pytestmark = pytest.mark.verbs

PRELUDE = """
import asyncio, os, resource, threading, aiordma
from aiordma import messages

def fork_and_use(buffer):
    "The exit status of a child that reads the buffer and allocates beside it."
    if not (pid := os.fork()):
        allocated = [bytearray(size) for size in range(600, 200_000, 3000)]
        os._exit(0 if buffer.count(b"x") == len(buffer) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

async def connected():
    async with messages.listen("localhost", 0) as listener:
        connecting = messages.connect("localhost", listener.port, copy_limit="48KiB")
        return await connecting, await listener.accept()
"""


def run(main):
    script = f"{PRELUDE}\nasync def main():{main}\nasyncio.run(main())"
    return subprocess.check_output([*PYTHON, "-c", script], text=True).splitlines()


def test_a_child_forked_during_a_send_can_read_the_message():
    assert run("""
        a, b = await connected()
        async with a, b:
            data, idle = b"x" * 100_000, a.stats().pinned_bytes
            sending = asyncio.create_task(a.send(data))
            await b.next_size()
            assert a.stats().pinned_bytes > idle
            print(fork_and_use(data))
            assert await b.recv() == data
            await sending
    """) == ["0"]


def test_a_child_forked_during_or_after_a_registration_can_read_the_buffer():
    assert run("""
        from aiordma._core.pins import Pin
        register, began, forked = Pin.register, threading.Event(), threading.Event()

        def register_until_forked(*arguments):
            began.set()
            register(*arguments)
            forked.wait()

        async with aiordma.open_device() as device:
            Pin.register = register_until_forked
            buffer = bytearray(b"x" * (6 << 20))
            registering = asyncio.ensure_future(device.register(buffer))
            await asyncio.to_thread(began.wait)
            print(fork_and_use(buffer), flush=True)
            forked.set()
            async with await registering:
                print(fork_and_use(buffer), flush=True)
    """) == ["0", "0"]


@pytest.mark.lab_root
def test_with_cap_ipc_lock_a_low_limit_changes_nothing():
    [reads] = run("""
        reads, data = [], os.urandom(16 << 20)
        for limit in resource.RLIM_INFINITY, 64 << 10:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))
            a, b = await connected()
            async with a, b:
                _, received = await asyncio.gather(a.send(data), b.recv())
                assert received == data
                assert b.stats().bytes_read == len(data)  # none was copied for want of a pin
                reads.append(b.stats().reads)  # one for each piece that either end has pinned
        print(*reads)
    """)
    without_limit, with_limit = map(int, reads.split())
    assert with_limit == without_limit
