"""One suite for every loop and both drivers.

An unmarked test runs on whichever device `--rdma-device` names. The markers in pyproject.toml say
where the others belong; elsewhere they are left out, and the summary says so.
"""

import os
import signal

import pytest
from helpers import capabilities, on_soft

LOOPS = {"asyncio": ("asyncio", {}), "uvloop": ("asyncio", {"use_uvloop": True}), "trio": "trio"}
NEAR_THE_DRIVER = "test_data_path", "test_cancellation", "test_adopted_data_path"


def pytest_addoption(parser):
    parser.addoption("--loops", default="asyncio,uvloop,trio", help="the loops to test on")
    parser.addoption("--boot-lab", action="store_true", help="also test `aiordma lab` itself")
    parser.addoption("--pyverbs", action="store_true", help="also test adoption, in the lab")
    parser.addoption("--releases", help="the folder that tests/release/releases.py has filled")
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Subprocesses, and tests without the fixtures, use the same device.
    os.environ["AIORDMA_DEVICE"] = name = config.getoption("rdma_device") or "soft"
    if "," in name or name == "soft:all":
        raise pytest.UsageError("this suite runs on one device at a time")


def pytest_generate_tests(metafunc):
    """Run each anyio test on each loop; one that fixes `anyio_backend` itself, on that."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "anyio_backend" in metafunc.fixturenames and not any(
        "anyio_backend" in mark.args[0] for mark in marks
    ):
        names = metafunc.config.getoption("loops").split(",")
        if metafunc.definition.get_closest_marker("asyncio_only"):
            names = [name for name in names if name != "trio"]
        # An emulated guest is slow, so there only the tests nearest to the driver use each loop.
        is_once_enough = not on_soft() and metafunc.definition.path.stem not in NEAR_THE_DRIVER
        if is_once_enough or metafunc.definition.get_closest_marker("one_loop"):
            names = ["uvloop"] if "uvloop" in names else names[:1]
        metafunc.parametrize("anyio_backend", [LOOPS[name] for name in names], ids=names)


@pytest.fixture
def anyio_backend():
    raise AssertionError("pytest_generate_tests gives this its values")


def suits_the_device(mark):
    if mark.name in ("needs", "lacks"):
        return all(getattr(capabilities(), name) == (mark.name == "needs") for name in mark.args)
    return True


def pytest_collection_modifyitems(config, items):
    soft = on_soft()
    available = {
        "soft": soft,
        "verbs": not soft,
        "lab_root": not soft and "AIORDMA_LAB" in os.environ,
        "two_hosts": not soft and "AIORDMA_LAB_PEER_ADDRESS" in os.environ,
        "boots_lab": config.getoption("boot_lab"),
        "rdma_core": config.getoption("boot_lab"),
        "pyverbs": config.getoption("pyverbs"),
        "release": config.getoption("releases"),
        "slow": config.getoption("slow"),
    }
    kept, left_out = [], []
    for item in items:
        marks = list(item.iter_markers())
        can_run = all(available.get(mark.name, True) and suits_the_device(mark) for mark in marks)
        (kept if can_run else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = sorted(kept, key=lambda item: bool(item.get_closest_marker("last")))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"These tests ran on the device {os.environ['AIORDMA_DEVICE']}.")
    if on_soft():
        terminalreporter.write_line(
            "The lab was left out of this run, so nothing ran on real verbs: see `tox -e lab`."
        )
