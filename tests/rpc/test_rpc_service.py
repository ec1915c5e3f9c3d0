"""Stopping on a signal, and the example service as its user runs it."""

import signal
import socket
from contextlib import AsyncExitStack
from http.client import HTTPConnection

import anyio
import pytest
from helpers import PYTHON, ROOT, child, read_line, until

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.usefixtures("rdma_device")]

EXAMPLE = ROOT / "examples/service"


async def test_a_signal_stops_a_listener_in_good_order(serve):
    async def finish():
        await until(lambda: signal.getsignal(signal.SIGTERM) != before[1])
        signal.raise_signal(signal.SIGTERM)
        await until(lambda: client._caller.goodbye)
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
        return "finished"

    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    async with serve(finish) as (client, listener):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve_until_signal)
            assert await client.call("finish") == "finished"
        assert listener.closed
        await listener.serve_until_signal()


@pytest.mark.one_loop
async def test_the_example_service_on_two_cores():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics_port = probe.getsockname()[1]
    async with AsyncExitStack() as stack:
        command = *PYTHON, "-Werror", EXAMPLE / "store.py", "127.0.0.1", 0
        servers = [
            await stack.enter_async_context(child(*command, *more)) for more in ([metrics_port], [])
        ]
        ports = [(await read_line(server)).split()[-1] for server in servers]
        client = await anyio.run_process(
            [PYTHON[0], EXAMPLE / "store_client.py", "127.0.0.1", *ports]
        )
        value, *shards = client.stdout.decode().splitlines()
        assert value == "b'ADA'"
        assert shards == ["['ada']", "['alan', 'barbara', 'grace']"]

        scraper = HTTPConnection("127.0.0.1", metrics_port)
        stack.callback(scraper.close)
        scraper.request("GET", "/metrics")
        metrics = scraper.getresponse().read().decode()
        assert (
            'aiordma_rpc_server_calls_total{method="scan",name="store",outcome="ok"} 1' in metrics
        )
        for server, number in zip(servers, (signal.SIGTERM, signal.SIGINT), strict=True):
            server.send_signal(number)
            assert await server.wait() == 0
