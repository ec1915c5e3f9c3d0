"""A host that lacks something gives an error with the cause and the cure."""

import os
import re
import resource
import subprocess

import pytest
from helpers import PYTHON, footprint

import aiordma
from aiordma.testing import connected_pair

# CAP_IPC_LOCK lifts the locked-memory limit, so root must lose it first.
WITHOUT_IPC_LOCK = ["setpriv", "--bounding-set=-ipc_lock"]
LOCKED_MEMORY = """if True:
    import asyncio, resource, aiordma
    from aiordma.testing import connected_pair

    async def attempt(opening):
        try:
            async with opening:
                print("fine")
        except aiordma.RdmaError as error:
            print(error)

    async def main():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
        async with connected_pair() as (a, b):
            await attempt(a.device.alloc("16MiB"))
            await attempt(a.device.alloc("4MiB"))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
        await attempt(connected_pair())
        await attempt(connected_pair(send_depth=8, recv_depth=4, recv_size=512))
        print(*[line.split()[1] for line in open("/proc/self/status") if "VmPin" in line])

    asyncio.run(main())
"""


@pytest.mark.verbs
def test_locked_memory_of_8_mib_and_of_64_kib():
    command = [*WITHOUT_IPC_LOCK, *PYTHON, "-Werror", "-c", LOCKED_MEMORY]
    large, fits, default, small, pinned = subprocess.check_output(command, text=True).splitlines()
    assert all(text in large for text in ("16777216 bytes", "8388608 bytes", "ulimit -l"))
    assert all(text in default for text in ("196608 bytes", "65536 bytes", "ulimit -l"))
    assert (fits, small, pinned) == ("fine", "fine", "0")


def test_a_missing_libibverbs(tmp_path):
    (tmp_path / "libibverbs.so.1").touch()  # found first, and cannot be loaded
    script = "import asyncio, aiordma; asyncio.run(aiordma.open_device('hardware'))"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [*PYTHON, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "RdmaError: cannot load libibverbs.so.1" in result.stderr
    assert "apt install libibverbs1" in result.stderr


def test_the_soft_device_serves_only_a_host_without_rdma_and_says_so_once():
    script = """if True:
        import asyncio, logging, sys, aiordma
        async def main():
            for _ in range(2):
                async with aiordma.open_device() as device:
                    print(device.name == "soft")
        asyncio.run(main())
        assert "pyverbs" not in sys.modules and not logging.root.handlers
    """
    environment = os.environ | {"AIORDMA_DEVICE": ""}
    result = subprocess.run(
        [*PYTHON, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    has_no_rdma = len(aiordma.list_devices()) == 1
    assert result.stdout.split() == [str(has_no_rdma)] * 2
    assert result.stderr.count("no RDMA device") == has_no_rdma


@pytest.mark.anyio
async def test_each_fd_that_a_connection_needs_is_the_last(rdma_device):
    async with connected_pair():
        pass
    before, errors = footprint(), []
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for spare in range(20):
        fillers = [os.open(os.devnull, os.O_RDONLY) for _ in range(50)]  # no gaps below the limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(fillers) + 1 + spare, limits[1]))
        try:
            async with (
                aiordma.listen("127.0.0.1", 0) as listener,
                aiordma.connect(
                    "127.0.0.1", listener.port, connect_timeout=5 if spare > 3 else 0.2
                ),
            ):
                break
        except aiordma.RdmaError as error:
            errors.append(str(error))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for fd in fillers:
                os.close(fd)
    else:
        pytest.fail(f"no connection with 20 fds to spare: {errors[-1]}")
    assert "ulimit -n" in errors[0]
    for error in errors:  # the rest are the server's shortage, as the client hears of it
        assert re.search("ulimit -n|lacks the resources|no answer", error)
    assert footprint() == before
