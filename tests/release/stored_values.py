"""Values that a program may have pickled. Run by a release, this prints its pickles of them."""

import pickle

import aiordma
from aiordma import messages, rpc, testing

GID = aiordma.Gid(index=1, raw=bytes(range(16)), type=aiordma.GidType.ROCE_V2)
PORT = aiordma.PortInfo(number=1, active=True, ethernet=False, lid=2, mtu=1024, max_message=3)


def counting(kind, names):
    return kind(**{name: index for index, name in enumerate(names.split())})


VALUES = {
    "RemoteRegion": aiordma.RemoteRegion(addr=0x0102030405060708, length=0x1112, rkey=0x21222324),
    "QPAddress": aiordma.QPAddress(
        qp_num=0x010203, psn=0x111213, lid=0x2122, gid=bytes(range(0x30, 0x40)), mtu=1024
    ),
    "Endpoint": aiordma.Endpoint("fd47::1", 7471),
    "Status": aiordma.Status.REM_ACCESS_ERR,
    "RdmaError": aiordma.RdmaError("why"),
    "ClosedError": aiordma.ClosedError("why"),
    "PeerClosedError": aiordma.PeerClosedError("why"),
    "ConnectionLostError": aiordma.ConnectionLostError("why"),
    "ConnectError": aiordma.ConnectError("why", b"private"),
    "QueueFullError": aiordma.QueueFullError("why"),
    "CompletionError": aiordma.CompletionError("why", aiordma.Status.LOC_LEN_ERR),
    "RemoteError": rpc.RemoteError("KeyError", "why"),
    # These pickles name a private module, which must therefore go on having the name.
    "Access": aiordma.Access.REMOTE_READ | aiordma.Access.REMOTE_WRITE,
    "GidType": aiordma.GidType.ROCE_V2,
    "Gid": GID,
    "PortInfo": PORT,
    "DeviceInfo": aiordma.DeviceInfo(name="rxe0", soft=False, ports=(PORT,), gids={1: [GID]}),
    "CQStats": counting(aiordma.CQStats, "completions events arms"),
    "QPStats": counting(
        aiordma.QPStats,
        "sends writes reads atomics receives bytes_sent bytes_written bytes_read bytes_received "
        "doorbells slot_waits pinned_bytes",
    ),
    "ConnectionStats": counting(
        messages.ConnectionStats,
        "messages_sent messages_received bytes_sent bytes_received reads writes bytes_read "
        "bytes_written credit_waits slot_waits pinned_bytes",
    ),
    "Quirk": testing.Quirk.DEFERRED_ARM,
}

if __name__ == "__main__":
    for name, value in VALUES.items():
        print(name, pickle.dumps(value, 4).hex())
