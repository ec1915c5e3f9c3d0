"""Between processes and threads, and at a process's end."""

import asyncio
import signal
import subprocess
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio
import uvloop
from helpers import PEER, PYTHON, child, read_line, use_every_operation

import aiordma
from aiordma.testing import connected_pair

RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
}


@pytest.mark.parametrize("loop", RUNNERS)
def test_two_processes_by_every_operation_until_one_is_killed(loop):
    async def main():
        async with aiordma.connect("localhost", port) as qp:
            await use_every_operation(qp, rounds=2)
            peer.kill()
            with pytest.raises(aiordma.PeerClosedError):
                await qp.recv()

    with subprocess.Popen([*PYTHON, PEER, loop, "localhost"], stdout=subprocess.PIPE) as peer:
        try:
            port = int(peer.stdout.readline())
            RUNNERS[loop](main)
        finally:
            peer.kill()


@pytest.mark.anyio
@pytest.mark.one_loop
@pytest.mark.needs("connects_by_hand")
async def test_by_hand_between_processes(rdma_device):
    script = """if True:
        import asyncio, sys, aiordma
        async def main():
            async with aiordma.open_device() as device, device.create_qp() as qp:
                await qp.connect(aiordma.QPAddress.from_bytes(bytes.fromhex(sys.argv[1])))
                print(qp.address.to_bytes().hex(), flush=True)
                await qp.send((await qp.recv()).upper())
        asyncio.run(main())
    """
    async with (
        rdma_device.create_qp() as qp,
        child(*PYTHON, "-c", script, qp.address.to_bytes().hex()) as peer,
    ):
        await qp.connect(aiordma.QPAddress.from_bytes(bytes.fromhex(await read_line(peer))))
        await qp.send(b"by hand")
        assert await qp.recv() == b"BY HAND"
        assert await peer.wait() == 0


def test_two_threads_each_with_a_loop():
    listening, ports = threading.Event(), []

    async def server():
        async with aiordma.listen("localhost", 0) as listener:
            ports.append(listener.port)
            listening.set()
            async with listener.accept() as qp:
                for _ in range(50):
                    await qp.send(await qp.recv() * 2)

    async def client():
        async with aiordma.connect("localhost", ports[0]) as qp:
            for number in range(50):
                await qp.send(bytes([number]))
                assert await qp.recv() == bytes([number] * 2)

    with ThreadPoolExecutor() as threads:
        serving = threads.submit(trio.run, server)
        listening.wait()
        uvloop.run(client())
        serving.result()


@pytest.mark.parametrize("loop", RUNNERS)
def test_one_loop_after_another(loop):
    async def leave_open():
        a, b = await connected_pair(recv_size=None)
        a.post_recv(bytearray(8))
        if a.device.capabilities.rnr_retries:
            a.post_send(b"never received")
        return a, b

    async def trespass():
        with pytest.raises(aiordma.RdmaError, match="another event loop"):
            await a.send(b"")

    async def start_afresh():
        async with connected_pair() as (c, d):
            await c.send(b"again")
            assert await d.recv() == b"again"

    a, b = RUNNERS[loop](leave_open)
    anyio.run(trespass)
    a.abort()
    assert a.device.closed
    with pytest.warns(
        ResourceWarning, match=r"QP.*test_processes.py:\d+, was never closed"
    ) as seen:
        RUNNERS[loop](start_afresh)
    assert len(seen) == 1
    assert b.closed


IN_FLIGHT = """
import asyncio, os, signal, sys
import aiordma

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored

async def main():
    a, b = await aiordma.testing.connected_pair(recv_size=None)
    region = await a.device.alloc(1 << 20)
    pending = a.post_recv(region)
    async def stuck():
        # The peer posts no receive. Where that would end the connection, wait for ours instead.
        await (a.send(region) if a.device.capabilities.rnr_retries else pending)
    sending = asyncio.create_task(stuck())
    await asyncio.sleep(0)
{}

{}
"""


def run_script(body, runner="asyncio.run(main())"):
    script = IN_FLIGHT.format(textwrap.indent(textwrap.dedent(body), "    "), runner)
    command = [*PYTHON, "-Walways::ResourceWarning", "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("await b.send(b''); await pending; sys.exit(3)", 3),
        ("raise KeyError", 1),
        ("os.kill(os.getpid(), signal.SIGINT); await stuck()", -signal.SIGINT),
    ],
)
@pytest.mark.one_guest
def test_exit_with_work_in_flight(ending, status):
    result = run_script(ending)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("was never closed") == 2


@pytest.mark.one_guest
def test_exit_with_the_loop_closed_under_its_tasks():
    runner = "loop = asyncio.new_event_loop(); loop.run_until_complete(main()); loop.close()"
    result = run_script("pass", runner)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.one_guest
def test_a_forked_child_is_refused_and_harms_nothing():
    result = run_script("""
        if os.fork() == 0:
            try:
                a.post_send(b"")
            except aiordma.RdmaError as error:
                print(error, flush=True)
            a.abort()
            import atexit, threading
            async def own():
                async with aiordma.testing.connected_pair() as (c, d):
                    await c.send(b"the child's own")
                    print((await d.recv()).decode(), flush=True)
            thread = threading.Thread(target=asyncio.run, args=[own()])
            thread.start(); thread.join()
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.wait()[1] == 0
        await b.send(b"parent")
        print(bytes(region.view[:(await pending).nbytes]).decode())
        a.abort(); b.abort()
        await asyncio.gather(sending, return_exceptions=True)
    """)
    refusal, *rest = result.stdout.splitlines()
    assert "belongs to the parent process" in refusal
    assert (rest, result.returncode) == (["the child's own", "parent"], 0), result.stderr
