"""Checks of the ways to connect."""

import aiordma
from aiordma import ConnectError, ConnectRequest, GidType, QPAddress

from .data import Failure, pattern, verify
from .facts import Nic
from .trial import Trial, unless

_REQUEST, _REPLY, _REJECTION = (pattern(size, "private") for size in (56, 196, 148))


async def connect(trial: Trial) -> None:
    ours = Nic.of(await trial.connect())
    trial.tell(ours)
    trial.session.nics = ours, await trial.hear(Nic)


async def private_data(trial: Trial) -> None:
    """As much as a request and a rejection can hold, and nearly as much as a reply can."""
    reply = _REPLY[:188]  # ports with different MTUs need the rest
    if trial.acts:
        port = await trial.hear(int)
        try:
            await trial.dial(port, private_data=b"reject me")
        except ConnectError as error:
            verify("the rejection's data", error.private_data[: len(_REJECTION)], _REJECTION)
        else:
            raise Failure("a rejected client got a connection")
        qp = await trial.dial(port, private_data=_REQUEST)
        verify("the reply's data", qp.private_data[: len(reply)], reply)
        return

    def screen(request: ConnectRequest) -> None:
        if request.private_data.startswith(b"reject me"):
            request.reject(_REJECTION)

    listener = await trial.listen(private_data=reply, on_request=screen)
    qp = trial.keep(await listener.accept())
    verify("the request's data", qp.private_data[: len(_REQUEST)], _REQUEST)


def why_not_by_hand(actor: Nic, target: Nic) -> str | None:
    if actor.kind == "tcp" and actor.address != target.address:
        return "between hosts, the soft device would need AIORDMA_SOFT_ADDRESS"
    return unless("connects_by_hand")(actor, target)


async def by_hand(trial: Trial) -> None:
    trial.doing = "making a QP"
    port, gid_index = _port_and_gid(trial.nic)
    device = trial.keep(await aiordma.open_device(trial.nic.name, port=port, gid_index=gid_index))
    qp = await device.create_qp()
    trial.tell(qp.address.to_bytes())
    trial.doing = "connecting by address"
    await qp.connect(QPAddress.from_bytes(await trial.hear(bytes)))
    await trial.meet()
    trial.doing = "sending both ways"
    await qp.send(pattern(4096, trial.acts))
    verify("the message", await qp.recv(), pattern(4096, not trial.acts))


def _port_and_gid(nic: Nic) -> tuple[int | None, int | None]:
    """Those with the address that rdma_cm used, as the others may lead elsewhere."""
    for device in aiordma.list_devices():
        for port, addresses in device.addresses.items():
            if device.name == nic.name and nic.address in map(str, addresses):
                indices = (
                    gid.index
                    for gid in device.gids[port]
                    if gid.type is GidType.ROCE_V2 and str(gid.ip) == nic.address
                )
                return port, next(indices, None)
    return None, None
