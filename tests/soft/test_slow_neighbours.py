"""Connecting, with address resolution that ends as the kernel's can."""

import errno

import pytest

import aiordma
from aiordma._drivers.interface import CmEventType
from aiordma._drivers.soft.cm import SoftCmId

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.usefixtures("rdma_device")]


@pytest.fixture
def resolving(monkeypatch):
    """Gives each resolution's timeout to a function, which returns its errno or 0."""

    def with_outcome(outcome):
        def resolve_address(self, source, peer, seconds):
            if code := outcome(seconds):
                self._report(CmEventType.ADDR_ERROR, -code)
            else:
                resolve(self, source, peer, seconds)

        resolve = SoftCmId.resolve_address
        monkeypatch.setattr(SoftCmId, "resolve_address", resolve_address)

    return with_outcome


async def connect_and_send():
    async with (
        aiordma.listen("127.0.0.1", 0) as listener,
        aiordma.connect("127.0.0.1", listener.port) as client,
        listener.accept() as server,
    ):
        await client.send(b"through")
        assert await server.recv() == b"through"


async def test_a_missed_arp_reply_costs_less_than_a_second(resolving):
    # The kernel then finds the neighbour only when the timeout has passed.
    waits = []
    resolving(waits.append)
    await connect_and_send()
    assert 0 < sum(waits) < 1


async def test_a_neighbour_may_take_seconds_to_answer(resolving):
    resolving(lambda seconds: errno.ETIMEDOUT if seconds < 5 else 0)
    await connect_and_send()


@pytest.mark.parametrize(("code", "tries"), [(errno.ETIMEDOUT, 2), (errno.ENODEV, 1)])
async def test_an_address_that_never_resolves_is_unreachable(resolving, code, tries):
    waits = []
    resolving(lambda seconds: waits.append(seconds) or code)
    with pytest.raises(aiordma.ConnectError, match="ADDR_ERROR") as caught:
        await connect_and_send()
    assert (caught.value.errno, len(waits)) == (errno.EHOSTUNREACH, tries)
