"""The arguments and errors of the calls that streams replace."""

import asyncio
import errno
import gc
import inspect
import pickle
import socket
import ssl

import anyio
import numpy as np
import pytest
import trustme
from anyio.streams.tls import TLSAttribute, TLSListener
from helpers import turns, until

import aiordma
from aiordma import streams

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]
asyncio_only = pytest.mark.asyncio_only

DEADLINE = 60  # seconds, after which a wait counts as a hang


def greet(_, writer):
    writer.write(b"hello")
    writer.close()


async def greeting(*address, **options):
    reader, writer = await streams.open_connection(*address, **options)
    try:
        return await reader.read()
    finally:
        writer.close()
        await writer.wait_closed()


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (streams.create_connection, asyncio.BaseEventLoop.create_connection),
        (streams.create_server, asyncio.BaseEventLoop.create_server),
        (streams.connect, anyio.connect_tcp),
        (streams.listen, anyio.create_tcp_listener),
    ],
)
async def test_every_parameter_of_the_original_is_taken(ours, theirs):
    missing = set(inspect.signature(theirs).parameters) - set(inspect.signature(ours).parameters)
    assert missing <= {"self"}


@asyncio_only
@pytest.mark.parametrize(
    "options",
    [
        {"ssl": None, "sock": None, "local_addr": None, "server_hostname": None, "family": 0},
        {"ssl": False, "proto": socket.IPPROTO_TCP, "local_addr": ("0.0.0.0", 0)},
        {"happy_eyeballs_delay": 0.25, "interleave": 1, "all_errors": True},
        {"family": socket.AF_INET, "flags": socket.AI_CANONNAME, "connect_timeout": None},
        {"family": socket.AF_INET, "connect_timeout": float("inf")},
        {"connect_timeout": np.float32(30)},
    ],
)
async def test_a_clients_harmless_keywords(options):
    async with streams.start_server(greet, "localhost") as server:
        assert await greeting("localhost", server.port, **options) == b"hello"


@asyncio_only
@pytest.mark.parametrize(
    "options",
    [
        {"ssl": None, "sock": None, "reuse_address": True, "reuse_port": False, "keep_alive": True},
        {"family": socket.AF_INET, "flags": socket.AI_PASSIVE, "port": None, "backlog": 0},
        {"host": None, "flags": 0, "family": socket.AF_INET, "port": "0"},
        {"host": ("localhost", "127.0.0.1")},
        {"host": b"localhost"},
    ],
)
async def test_a_servers_harmless_keywords(options):
    async with streams.start_server(greet, **{"host": "localhost", **options}) as server:
        assert [each.family for each in server.sockets] == [socket.AF_INET]
        assert server.host != "0.0.0.0"
        assert await greeting(None, str(server.port)) == b"hello"


@asyncio_only
async def test_what_rdma_cannot_do_is_refused_by_name():
    async with streams.start_server(greet, "localhost") as server:
        with socket.socket() as sock:
            common = {"sock": sock, "family": socket.AF_UNIX}
            for name, value in {**common, "local_addr": ("127.0.0.1", 0), "proto": 17}.items():
                with pytest.raises(ValueError, match=name):
                    await greeting("localhost", server.port, **{name: value})
            for name, value in {**common, "reuse_port": True, "host": []}.items():
                with pytest.raises(ValueError, match=name):
                    await streams.start_server(greet, **{"host": "localhost", name: value})


@pytest.mark.soft
@asyncio_only
async def test_several_hosts_are_all_served_or_none(rdma_device):
    hosts = ["127.0.0.1", "127.0.0.2"]
    async with streams.start_server(greet, hosts) as server:
        addresses = [each.getsockname() for each in server.sockets]
        assert [host for host, _ in addresses] == hosts
        assert [await greeting(*address) for address in addresses] == [b"hello"] * 2
    async with streams.start_server(greet, hosts[1]) as taken:
        before = set(rdma_device._runtime.resources)
        with pytest.raises(OSError, match="Another listener"):
            await streams.start_server(greet, hosts, taken.port)
        assert set(rdma_device._runtime.resources) <= before


def check(error, built_in, ours, number):
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, built_in)
        assert isinstance(each, ours)
        assert each.errno == number


@pytest.fixture(params=["asyncio", "anyio"])
def calls(request):
    """How to connect, and how to listen."""
    if request.param == "anyio":
        return streams.connect, streams.listen
    return streams.open_connection, lambda *a, **k: streams.start_server(greet, *a, **k)


@asyncio_only
async def test_a_taken_port_and_a_refusal(calls):
    connect, listen = calls
    async with listen("localhost", 0) as server:
        with pytest.raises(aiordma.RdmaError) as caught:
            await listen("localhost", server.port)
    check(caught.value, OSError, aiordma.RdmaError, errno.EADDRINUSE)
    with pytest.raises(aiordma.ConnectError) as caught:
        await connect("localhost", server.port)
    check(caught.value, ConnectionRefusedError, aiordma.ConnectError, errno.ECONNREFUSED)


@asyncio_only
async def test_a_failed_look_up(calls, monkeypatch):
    async def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", fail)
    for call, ours in zip(calls, (aiordma.ConnectError, aiordma.RdmaError), strict=True):
        with pytest.raises(ours, match="localhost") as caught:
            await call("localhost", 7471)
        check(caught.value, socket.gaierror, ours, socket.EAI_NONAME)


@asyncio_only
async def test_flags_and_all_errors_act_as_in_asyncio():
    async with streams.start_server(greet, "localhost") as server:
        with pytest.raises(socket.gaierror):
            await greeting("localhost", server.port, flags=socket.AI_NUMERICHOST)
    with pytest.raises(ExceptionGroup) as caught:
        await greeting("127.0.0.1", server.port, all_errors=True)
    (error,) = caught.value.exceptions
    check(error, ConnectionRefusedError, aiordma.ConnectError, errno.ECONNREFUSED)


@pytest.mark.soft
@asyncio_only
@pytest.mark.parametrize("family", [socket.AF_UNSPEC, socket.AF_INET])
async def test_a_late_connection_is_a_timeout(family):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(aiordma.ConnectError) as caught,
    ):
        await greeting(*mute.getsockname(), connect_timeout=0.01, family=family)
    check(caught.value, TimeoutError, aiordma.ConnectError, errno.ETIMEDOUT)


async def test_anyios_keywords_and_tls():
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("localhost").configure_cert(theirs)
    served = anyio.Event()

    async def shout(stream):
        async with stream:
            await stream.send((await stream.receive()).upper())
        served.set()

    async with (
        streams.listen(local_host="localhost", family=socket.AF_INET, reuse_port=False) as listener,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(TLSListener(listener, theirs).serve, shout)
        async with streams.connect(
            remote_host="localhost", remote_port=listener.port, ssl_context=ours
        ) as stream:
            assert stream.extra(TLSAttribute.tls_version) == "TLSv1.3"
            await stream.send(b"secret")
            assert await stream.receive() == b"SECRET"
        await served.wait()
        with pytest.raises(ValueError, match="local_host"):
            await streams.connect("localhost", listener.port, local_host="127.0.0.1")
        with pytest.raises(TypeError, match="twice"):
            await streams.connect("localhost", listener.port, remote_host="localhost")
        tasks.cancel_scope.cancel()


@pytest.mark.soft
@asyncio_only
@pytest.mark.parametrize("is_awaited", [False, True])
async def test_a_server_says_that_its_device_was_removed(rdma_device, rdma_faults, is_awaited):
    reported, loop = [], asyncio.get_running_loop()
    handler = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: reported.append(context["exception"]))
    try:
        async with streams.start_server(greet, "localhost", device=rdma_device) as server:
            waiting = asyncio.create_task(
                (server.serve_forever if is_awaited else server.wait_closed)()
            )
            await turns(2)
            rdma_faults.remove_device()
            async with asyncio.timeout(DEADLINE):
                (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
            assert not server.is_serving()
            with pytest.raises(aiordma.ConnectionLostError, match="removed"):
                await server.serve_forever()
    finally:
        loop.set_exception_handler(handler)
    (error,) = filter(None, [outcome, *reported])
    assert isinstance(error, aiordma.ConnectionLostError)
    assert (error is outcome) == is_awaited


@asyncio_only
@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_a_finalizer_on_another_thread_ends_a_transport(ending):
    """`StreamWriter` has such a finalizer from Python 3.11.5."""

    class Owner:
        def __init__(self, transport):
            self.transport = transport

        def __del__(self):
            self.transport.write(bytes(100_000))
            getattr(self.transport, ending)()

    accepted = asyncio.Queue()
    asyncio.get_running_loop().set_debug(True)  # which refuses calls from other threads
    async with streams.start_server(lambda *pair: accepted.put_nowait(pair), "localhost") as server:
        transport, _ = await streams.create_connection(asyncio.Protocol, "localhost", server.port)
        reader, _writer = await accepted.get()
        held = [Owner(transport)]
        await asyncio.to_thread(lambda: (held.clear(), gc.collect()))
        await turns(1)  # in new Pythons, `to_thread` does not yield if its thread is already done
        assert transport.is_closing()
        if ending == "close":
            assert await reader.read() == bytes(100_000)
        else:
            with pytest.raises(ConnectionResetError):
                await reader.read()


@asyncio_only
async def test_connections_do_not_wake_those_who_wait_for_the_servers_end(monkeypatch):
    looks, is_over = [], streams.Server._is_over
    monkeypatch.setattr(streams.Server, "_is_over", lambda self: looks.append(1) or is_over(self))
    async with streams.start_server(greet, "localhost") as server:
        waiters = [asyncio.create_task(server.wait_closed()) for _ in range(50)]
        await until(lambda: len(looks) >= len(waiters))
        looks.clear()
        for _ in range(5):
            await greeting("localhost", server.port)
        assert len(looks) < len(waiters)
    await asyncio.gather(*waiters)
