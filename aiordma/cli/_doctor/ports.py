"""Checks of each port: its state, addresses, GIDs and MTU."""

from collections.abc import Generator, Iterator

from aiordma import DeviceInfo, Gid, GidType, PortInfo, RdmaError
from aiordma._core import MTUS, describe_nic
from aiordma._drivers import best_first, verbs_driver

from .._kinds import SYSFS
from .finding import Finding, Verdict


def check_ports(nics: list[str]) -> Generator[Finding, None, list[str]]:
    """Returns the devices with a usable port. If there is one, a bad port is only a warning."""
    findings = [(nic, group) for nic in nics for group in _by_port(nic)]
    usable = [nic for nic, group in findings if all(f.verdict is not Verdict.FAIL for f in group)]
    for _, group in findings:
        for finding in group:
            spared = usable and finding.verdict is Verdict.FAIL
            yield finding._replace(verdict=Verdict.WARN) if spared else finding
    return list(dict.fromkeys(usable))


def _by_port(nic: str) -> list[list[Finding]]:
    try:
        if nic not in verbs_driver.nic_names():
            detail = f"libibverbs has no provider for {nic}."
            cure = "`apt install ibverbs-providers`, or install your NIC vendor's provider."
            return [[Finding(Verdict.FAIL, "libraries", detail, cure)]]
        device = describe_nic(verbs_driver, nic)
    except RdmaError as error:
        return [[Finding(Verdict.FAIL, "devices", str(error))]]
    return [list(_check_port(device, port)) for port in device.ports]


def _check_port(device: DeviceInfo, port: PortInfo) -> Iterator[Finding]:
    nic, transport = device.name, device.capabilities.transport
    addresses = ", ".join(map(str, device.addresses[port.number]))
    where = f"{nic} port {port.number}"
    interface = _interface(nic, port.number)
    if not port.active:
        cure = f"Check the cable, and run `ip link set {interface} up`."
        if not port.ethernet:
            cure = "Check the cable, and that the fabric has a subnet manager, such as opensm."
        yield Finding(Verdict.FAIL, "port state", f"{where} is down.", cure)
        return
    yield Finding(Verdict.OK, "port state", f"{where} is active")
    if addresses:
        yield Finding(Verdict.OK, "address", f"{where} has {addresses}")
    elif port.ethernet:
        yield Finding(
            Verdict.FAIL,
            "address",
            f"{where} has no routable IP address.",
            f"`ip address add ADDRESS/PREFIX dev {interface}`. A container needs that interface "
            "in its own network namespace, as with `--network host`.",
        )
    else:
        yield Finding(
            Verdict.WARN,
            "address",
            f"{where} has LID {port.lid} but no IPoIB address, so it connects only by QPAddress.",
            "`modprobe ib_ipoib`, and give the new interface an IP address.",
        )
    is_roce = port.ethernet and transport != "iwarp"
    if is_roce and addresses:
        yield _check_gids(where, device.gids[port.number])
    if is_roce and port.mtu < MTUS[-1]:
        yield Finding(
            Verdict.WARN,
            "MTU",
            f"{where} has {port.mtu} bytes; {MTUS[-1]} gives more bandwidth.",
            f"`ip link set {interface} mtu 9000`, if every switch and peer allows it.",
        )
    else:
        yield Finding(Verdict.OK, "MTU", f"{where} has {port.mtu} bytes")


def _check_gids(where: str, gids: list[Gid]) -> Finding:
    for gid in best_first(gids):
        if gid.type is GidType.ROCE_V2 and not gid.ip.is_link_local:
            return Finding(Verdict.OK, "GIDs", f"{where} has RoCE v2 at index {gid.index}")
    return Finding(
        Verdict.WARN,
        "GIDs",
        f"{where} has only RoCE v1, which crosses no router and reaches no v2 peer.",
        "Enable RoCE v2 in the NIC's driver or firmware.",
    )


def _interface(nic: str, port: int) -> str:
    """The port's network interface, for a cure to name."""
    folder = SYSFS / nic
    for path in (folder / "parent", folder / f"ports/{port}/gid_attrs/ndevs/0"):
        try:
            return path.read_text().strip()
        except OSError:  # only rxe has the first, and a port that is down may lack the second
            continue
    return "INTERFACE"
