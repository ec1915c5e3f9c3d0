"""The pytest plugin: fixtures for pytest-asyncio and anyio tests, which fail a test that leaks."""

import functools
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import pytest

from .._core import QP, Device, domain_of, open_device
from .._drivers import is_soft, soft_driver
from .._drivers.soft.nic import SoftContext
from .._drivers.soft.profiles import NIC_PROFILES
from .._errors import RdmaError
from .._runtime import current_runtime, finish_destroying
from ._faults import Faults
from ._pairs import connected_pair
from ._serving import RpcServe

_DEVICE_NAME = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("aiordma")
    group.addoption(
        "--rdma-device",
        metavar="NAME",
        help="the device for aiordma's fixtures: a NIC, hardware, soft or soft:PROFILE. With "
        "several, separated by commas, or soft:all, each test runs on each "
        "(default: AIORDMA_DEVICE, or else soft)",
    )
    group.addoption(
        "--rdma-seed",
        metavar="N",
        type=int,
        help="vary the soft device's timing with this seed",
    )


def _device_names(config: pytest.Config) -> list[str]:
    wanted = config.getoption("rdma_device") or os.environ.get("AIORDMA_DEVICE") or ""
    names: list[str] = []
    for name in wanted.replace(",", " ").split():
        names += NIC_PROFILES if name == "soft:all" else [name]
    return list(dict.fromkeys(names)) or ["soft"]


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("rdma_device"):
        for name in filter(is_soft, _device_names(config)):
            try:
                soft_driver(name)
            except RdmaError as error:
                raise pytest.UsageError(f"--rdma-device: {error}") from None


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"aiordma: device {name}" + (" (TCP, not RDMA)" if is_soft(name) else "")
        for name in _device_names(config)
    ]


def _chooses_its_device(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "rdma_device" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    names = _device_names(metafunc.config)
    if (
        len(names) > 1
        and "rdma_device" in metafunc.fixturenames
        and not _chooses_its_device(metafunc)
    ):
        metafunc.parametrize("rdma_device", names, indirect=True)


@asynccontextmanager
async def _checked_device(name: str, seed: int | None) -> AsyncIterator[Device]:
    async with open_device(name) as device:
        if seed is not None and is_soft(device.name):
            Faults(device).vary_timing(seed)
        resources = current_runtime().resources
        before = set(resources)
        yield device
        left = {resource: resources[resource] for resource in resources if resource not in before}
        leaks = [f"{r!r}, made at {o.origin[0]}:{o.origin[1]}" for r, o in left.items() if o.origin]
        for ownership in left.values():
            ownership.abort()
    finish_destroying()
    if isinstance(context := domain_of(device).context, SoftContext):
        leaks += context.would_have_hung
    if leaks:
        pytest.fail("the test leaked " + "; ".join(leaks), pytrace=False)


async def _device_fixture(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> AsyncIterator[Device]:
    name = request.node.stash[_DEVICE_NAME]
    monkeypatch.setenv("AIORDMA_DEVICE", name)  # for the code under test, and its subprocesses
    async with _checked_device(name, request.config.getoption("rdma_seed")) as device:
        yield device


async def _pair_fixture(rdma_device: Device) -> AsyncIterator[tuple[QP, QP]]:
    async with connected_pair(device=rdma_device) as (client, server):
        yield client, server


async def _serve_fixture(rdma_device: Device) -> AsyncIterator[RpcServe]:
    async with AsyncExitStack() as stack:
        yield RpcServe(stack)


_ASYNC_FIXTURES: dict[str, Callable[..., AsyncIterator[Any]]] = {
    "rdma_device": _device_fixture,
    "qp_pair": _pair_fixture,
    "rpc_serve": _serve_fixture,
}


def _copy_of(function: Callable[..., AsyncIterator[Any]]) -> Any:
    """pytest-asyncio marks the very function that it is given as its own."""

    @functools.wraps(function)
    async def copy(**fixtures: Any) -> AsyncIterator[Any]:
        async with asynccontextmanager(function)(**fixtures) as value:
            yield value

    return copy


def _define_fixtures(loop: str, fixture: Callable[..., Any], **options: str) -> None:
    for name, function in _ASYNC_FIXTURES.items():
        name = f"_{name}_{loop}"
        globals()[name] = fixture(_copy_of(function), name=name, **options)


# Each plugin runs only its own async fixtures, and pytest-asyncio has a loop for each scope.
_define_fixtures("anyio", pytest.fixture)
with suppress(ImportError, TypeError):  # one too old for loop_scope must not stop other tests
    import pytest_asyncio

    for _scope in ("function", "class", "module", "package", "session"):
        _define_fixtures(_scope, pytest_asyncio.fixture, loop_scope=_scope)


def _loop_of(request: pytest.FixtureRequest) -> str:
    if "anyio_backend" in request.fixturenames:
        return "anyio"
    marker = request.node.get_closest_marker("asyncio")
    if marker and (scope := marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")):
        return str(scope)
    try:
        return str(request.config.getini("asyncio_default_test_loop_scope"))
    except ValueError:  # a pytest-asyncio from before that option
        return "function"


def _on_the_tests_loop(request: pytest.FixtureRequest, name: str) -> Any:
    fixture = f"_{name}_{_loop_of(request)}"
    if fixture not in globals():
        pytest.fail(f"{name} needs an anyio test, or pytest-asyncio 0.24 or later", pytrace=False)
    return request.getfixturevalue(fixture)


@pytest.fixture
def rdma_device(request: pytest.FixtureRequest) -> Any:
    """An open `Device`, also made the default. Fails a test that leaks a resource or an ack."""
    request.node.stash[_DEVICE_NAME] = getattr(request, "param", _device_names(request.config)[0])
    return _on_the_tests_loop(request, "rdma_device")


@pytest.fixture
def qp_pair(request: pytest.FixtureRequest, rdma_device: Device) -> Any:
    """Two connected QPs on `rdma_device`."""
    return _on_the_tests_loop(request, "qp_pair")


@pytest.fixture
def rpc_serve(request: pytest.FixtureRequest, rdma_device: Device) -> Any:
    """`client = await rpc_serve(server)` serves an `rpc.Server` until the test ends."""
    return _on_the_tests_loop(request, "rpc_serve")


@pytest.fixture
def rdma_faults(rdma_device: Device) -> Faults:
    """The soft device's `Faults`. On a real device the test is skipped."""
    if not is_soft(rdma_device.name):
        pytest.skip("faults need the soft device")
    return Faults(rdma_device)
