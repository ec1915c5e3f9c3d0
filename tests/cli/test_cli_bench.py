"""`aiordma bench`. A process starts slowly in the lab, so what can run in this one does."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio.to_thread
import psutil
import pytest
from click.testing import CliRunner
from helpers import PYTHON, on_soft, turns

import aiordma
from aiordma.cli import main
from aiordma.cli._bench import client, wire
from aiordma.cli._bench.server import RECV_DEPTH, follow

BENCH = [*PYTHON, "-m", "aiordma", "bench"]
BRIEF = ["--seconds", "0.02"]
FIGURES = {
    "round_trip_median_us",
    "round_trip_p99_us",
    "messages_per_second",
    "write_bytes_per_second",
    "read_bytes_per_second",
}


def bench(*words):
    return CliRunner().invoke(main, ["bench", *map(str, words)], catch_exceptions=False)


def limited_to(nbytes):
    """Root may pin what it likes, so the capability goes too."""
    return ["prlimit", f"--memlock={nbytes}", "setpriv", "--bounding-set=-ipc_lock"]


@contextmanager
def started(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def port_of(server):
    return server.stderr.readline().split()[-1]


def test_with_no_arguments_it_starts_both_ends():
    prefix = [] if on_soft() else limited_to(8 << 20)
    result = subprocess.run([*prefix, *BENCH, *BRIEF], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kind = "aiordma's stand-in over TCP" if on_soft() else "RDMA in software"
    assert f"client: asyncio on {os.environ['AIORDMA_DEVICE']} ({kind}" in result.stdout
    assert "say nothing about an RDMA NIC" in result.stdout
    assert "[4/4] read bandwidth" in result.stderr


@pytest.mark.soft
@pytest.mark.parametrize("loop", ["uvloop", "trio"])
def test_json_on_each_loop(loop):
    result = bench(*BRIEF, "--json", "--loop", loop, "--size", "4k", "--bulk-size", "100")
    report = json.loads(result.stdout)
    end = {"device": os.environ["AIORDMA_DEVICE"], "kind": "tcp", "loop": loop}
    assert all(report.pop(key) > 0 for key in FIGURES)
    assert report == {"client": end, "server": end, "size": 4096, "bulk_size": 100}


@pytest.mark.soft
def test_it_needs_no_optional_package(tmp_path):
    for name in ("anyio", "numpy", "platformdirs", "pytest", "trio", "uvloop"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([*BENCH, *BRIEF], env=env, check=True, capture_output=True)


def test_a_missing_loop_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvloop", None)
    result = bench("--loop", "uvloop")
    assert result.exit_code == 1
    assert "aiordma[uvloop]" in result.stderr


@pytest.mark.soft
def test_the_peers_failure_to_start_is_reported():
    result = bench("--device", "nonesuch")
    assert result.exit_code == 1
    assert "AIORDMA_DEVICE=soft" in result.stderr or "no RDMA device 'nonesuch'" in result.stderr


@pytest.mark.soft
@pytest.mark.anyio
@pytest.mark.one_loop
async def test_a_server_turns_strangers_away_and_serves_one_client():
    with started(*BENCH, "--listen", "127.0.0.1", "--port", "0") as server:
        port = port_of(server)
        with pytest.raises(aiordma.ConnectError):
            await aiordma.connect("127.0.0.1", int(port))
        with ThreadPoolExecutor() as pool:  # the client runs a loop of its own
            assert pool.submit(bench, "127.0.0.1", "--port", port, *BRIEF).result().exit_code == 0
            assert server.wait() == 0
            late = pool.submit(bench, "127.0.0.1", "--port", port).result()
    assert late.exit_code == 1
    assert "cannot connect" in late.stderr


@pytest.mark.soft
@pytest.mark.anyio
@pytest.mark.one_loop
async def test_a_client_knows_another_kind_of_server():
    async with aiordma.listen("127.0.0.1", 0) as listener:
        result = await anyio.to_thread.run_sync(bench, "127.0.0.1", "--port", listener.port)
    assert result.exit_code == 1
    assert "is not an `aiordma bench --listen`" in result.stderr


@pytest.mark.soft
@pytest.mark.anyio
@pytest.mark.one_loop
async def test_paced_sends_never_outrun_a_slow_servers_receives(monkeypatch):
    """With `rnr_retries=0`, as on iWARP, a send that finds no receive ends the connection."""
    plan = wire.Plan(size=64, bulk_size=64, seconds=0.3, wants_pacing=True)
    async with (
        aiordma.listen("127.0.0.1", 0, recv_depth=RECV_DEPTH) as listener,
        aiordma.connect("127.0.0.1", listener.port, rnr_retries=0) as ours,
        listener.accept() as theirs,
        anyio.create_task_group() as tasks,
    ):
        receive = theirs.recv

        async def slowly():
            await turns(20)
            return await receive()

        monkeypatch.setattr(theirs, "recv", slowly)
        tasks.start_soon(follow, theirs, "asyncio")
        report = await client.drive(ours, plan, "asyncio", lambda step: None)
    assert report.messages_per_second > 0


@pytest.mark.two_hosts
def test_between_two_hosts():
    with started("lab-peer", *BENCH, "--listen", "0.0.0.0", "--port", "0") as server:
        host = os.environ["AIORDMA_LAB_PEER_ADDRESS"]
        result = bench(host, "--port", port_of(server), *BRIEF, "--bulk-size", "1k", "--json")
        assert server.wait() == 0
    server_end = json.loads(result.stdout)["server"]
    assert server_end == {
        "device": os.environ["AIORDMA_DEVICE"],
        "kind": "software",
        "loop": "asyncio",
    }


@pytest.mark.verbs
def test_the_client_hears_that_the_server_cannot_pin():
    with started(*limited_to(1 << 20), *BENCH, "--listen", "127.0.0.1", "--port", "0") as server:
        result = bench("127.0.0.1", "--port", port_of(server))
        assert server.wait() == 1
    assert result.exit_code == 1
    assert "on the server, registering 1048576 bytes failed" in result.stderr
    assert "ulimit -l" in result.stderr


@pytest.mark.soft
@pytest.mark.parametrize(
    ("loop", "number", "status"),
    [
        ("asyncio", signal.SIGINT, 130),
        ("trio", signal.SIGINT, 130),
        ("asyncio", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_leaves_no_traceback_and_no_peer(loop, number, status):
    # A shell's background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", *BENCH, "--loop", loop, "--seconds", "100"]
    with started(*command) as process:
        assert "round trip" in process.stderr.readline()
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        peer = psutil.Process(int(children))
        process.send_signal(number)
        assert process.communicate() == ("", "")
        with suppress(psutil.NoSuchProcess):
            while peer.status() != psutil.STATUS_ZOMBIE:  # an orphan's end has no event here
                os.sched_yield()
    assert process.returncode == status
