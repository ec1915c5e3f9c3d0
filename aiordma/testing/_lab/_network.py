"""Names and addresses inside the lab. Hosts are numbered from 1."""

import socket

from ._options import Options

INTERFACE = "lab0"
CONTROL_INTERFACE = "control0"


def hostname(host: int) -> str:
    return f"lab{host}"


def address(host: int) -> str:
    return f"10.47.0.{host}"


def address6(host: int) -> str:
    return f"fd47::{host}"


def control_address(host: int) -> str:
    return f"10.47.1.{host}"


def gid(ip: str) -> str:
    """The RoCE GID of an address, as sysfs prints it."""
    return socket.inet_pton(socket.AF_INET6, ip if ":" in ip else f"::ffff:{ip}").hex(":", 2)


def variables(host: int, options: Options) -> dict[str, str]:
    """What a command on `host` is told about the lab."""
    values = {
        "AIORDMA_LAB": "1",
        "AIORDMA_LAB_ADDRESS": address(host),
        "AIORDMA_LAB_ADDRESS6": address6(host),
        "AIORDMA_LAB_DEVICE": options.device_name,
        "AIORDMA_LAB_INTERFACE": INTERFACE,
    }
    if options.hosts == 2:
        values["AIORDMA_LAB_PEER_ADDRESS"] = address(3 - host)
        values["AIORDMA_LAB_PEER_ADDRESS6"] = address6(3 - host)
    return values
