"""aiordma's datagram QP."""

import aiordma

from . import SMALL, Run, Setup, check


async def _open(setup: Setup) -> tuple[aiordma.DatagramQP, aiordma.DatagramAddress]:
    device = await aiordma.open_device(setup.device, gid_index=setup.gid_index)
    ud = await device.create_datagram_qp(**setup.qp_options)
    theirs = setup.swap(ud.address.to_bytes().hex())
    return ud, aiordma.DatagramAddress.from_bytes(bytes.fromhex(theirs))


async def server(setup: Setup) -> None:
    ud, _ = await _open(setup)
    while True:
        datagram = await ud.recv()
        await ud.send(datagram.data, datagram.source)


async def client(setup: Setup) -> dict[str, Run]:
    ud, theirs = await _open(setup)

    async def round_trip(count: int) -> None:
        for _ in range(count):
            await ud.send(SMALL, theirs)
            echo = await ud.recv()
        check(echo.data)

    return {"round-trip": round_trip}
