"""The outcome of a run, as JSON and as text."""

import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

import click
import msgspec

from .._bench.client import Report as Speed
from .._bench.figures import SOFTWARE_NOTE, figures
from .._describe import DeviceFacts, capability_text
from .._kinds import DESCRIPTIONS
from .._output import print_table, printable
from .facts import HostFacts, Nic

Role = Literal["client", "server"]
ROLES: tuple[Role, Role] = ("client", "server")
_DIRECTIONS = {"client": "client to server", "server": "server to client"}
# Capabilities that no check tries.
_UNTRIED = ("datagrams", "dmabuf")


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"  # it does not apply to these devices
    NOT_RUN = "not run"  # an earlier failure prevented it


class Result(msgspec.Struct):
    """One check in one direction. `errors` says what each end found."""

    name: str
    actor: Role
    status: Status
    seconds: float = 0.0
    errors: dict[Role, str] = {}
    reason: str | None = None


class End(msgspec.Struct):
    device: Nic | None
    host: HostFacts


class Report(msgspec.Struct):
    """The keys of `--json`."""

    passed: bool
    failed: list[str]
    client: End
    server: End
    large_size: int
    checks: list[Result]
    untried: list[str]
    speed: dict[Role, Speed]

    @classmethod
    def of(
        cls,
        *,
        hosts: Mapping[Role, HostFacts],
        nics: Mapping[Role, Nic],
        large_size: int,
        results: list[Result],
        speeds: dict[Role, Speed],
    ) -> "Report":
        failed = list(dict.fromkeys(r.name for r in results if r.status is Status.FAILED))
        client, server = (End(nics.get(role), hosts[role]) for role in ROLES)
        untried = [
            name
            for name in _UNTRIED
            if nics and all(nic.capabilities.get(name) for nic in nics.values())
        ]
        return cls(not failed, failed, client, server, large_size, results, untried, speeds)


def progress_line(result: Result) -> str:
    return f"{result.name}, {_DIRECTIONS[result.actor]}: {result.status.value}"


def print_report(report: Report) -> None:
    for rows in (_end_rows(report), _check_rows(report), _speed_rows(report)):
        if len(rows) > 1:
            print_table([[printable(cell) for cell in row] for row in rows])
            click.echo()
    for line in (*_failures(report), *_notes(report), _verdict(report)):
        click.echo(printable(line))


def _end_rows(report: Report) -> list[list[str]]:
    client, server = dict(_describe(report.client)), dict(_describe(report.server))
    rows = [[key, client.get(key, "-"), server.get(key, "-")] for key in client | server]
    return [["", "CLIENT", "SERVER"], *rows]


def _describe(end: End) -> Iterator[tuple[str, str]]:
    host, nic = end.host, end.device
    yield "aiordma", host.aiordma
    yield "Python", host.python
    yield "system", host.system
    yield "kernel", host.kernel
    yield "libibverbs", host.libibverbs or "not loaded"
    yield "locked memory", "unlimited" if host.locked_memory is None else str(host.locked_memory)
    if nic is None:  # nothing connected, so show what there was to choose from
        for device in host.devices:
            addresses = " ".join(address for port in device.ports for address in port.addresses)
            yield f"addresses of {device.name}", addresses or "none"
        return
    yield "device", f"{nic.name} ({nic.kind})"
    yield "address", nic.address
    for device in host.devices:
        if device.name == nic.name:
            yield from _describe_device(device)
    yield "path MTU", capability_text(nic.path_mtu)
    for name, value in nic.capabilities.items():
        yield name, capability_text(value)


def _describe_device(device: DeviceFacts) -> Iterator[tuple[str, str]]:
    for key in ("model", "driver", "firmware"):
        if value := getattr(device, key):
            yield key, value
    for port in device.ports:
        rate = f", {port.rate}" if port.rate and device.kind == "hardware" else ""
        state = "active" if port.active else "down"
        yield f"port {port.number}", f"{state}, {port.link}, MTU {port.mtu}{rate}"


def _check_rows(report: Report) -> list[list[str]]:
    rows = [["CHECK", *(direction.upper() for direction in _DIRECTIONS.values()), ""]]
    for pair in zip(report.checks[::2], report.checks[1::2], strict=True):
        words = ["FAILED" if r.status is Status.FAILED else r.status.value for r in pair]
        reasons = dict.fromkeys(result.reason for result in pair if result.reason)
        rows.append([pair[0].name, *words, "; ".join(reasons)])
    return rows


def _speed_rows(report: Report) -> list[list[str]]:
    actors = [role for role in ROLES if role in report.speed]
    rows = [["SPEED", "SIZE", *(_DIRECTIONS[actor].upper() for actor in actors)]]
    for same in zip(*(figures(report.speed[actor]) for actor in actors), strict=True):
        rows.append([*same[0][:2], *(figure for _, _, figure in same)])
    return rows


def _failures(report: Report) -> Iterator[str]:
    for result in report.checks:
        if result.errors:
            yield f"FAILED {result.name}, {_DIRECTIONS[result.actor]}"
            yield from (f"  on the {role}: {error}" for role, error in result.errors.items())
            yield ""


def _notes(report: Report) -> Iterator[str]:
    nics = [end.device for end in (report.client, report.server) if end.device]
    if "connect" in report.failed:
        yield "Give HOST as an address of an RDMA port, and run `aiordma doctor` on both hosts."
    if report.untried:
        yield f"Claimed by both devices, but not tried: {', '.join(report.untried)}."
    software = dict.fromkeys(
        f"{nic.name} is {DESCRIPTIONS[nic.kind]}." for nic in nics if nic.kind != "hardware"
    )
    yield from software
    if software and report.speed:
        yield SOFTWARE_NOTE


def _verdict(report: Report) -> str:
    counts = Counter(result.status for result in report.checks)
    tally = ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])
    return f"PASSED ({tally})" if report.passed else f"FAILED: {', '.join(report.failed)} ({tally})"
