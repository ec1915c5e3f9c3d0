"""``aiordma ping``: round trips to a messages or RPC listener.

It speaks the message protocol itself, on a plain QP, so that one `PING` frame serves every
service and runs no handler.
"""

import asyncio
import os
import re
import statistics
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import BinaryIO

import click
import msgspec

import aiordma
from aiordma import QP, ConnectError, PeerClosedError, RdmaError
from aiordma._pipe import (
    CLOSE,
    MAGIC,
    MIN_WINDOW,
    PING,
    PONG,
    RESERVED_SLOTS,
    SLOT_BYTES,
    Handshake,
    RecvLimits,
    Refused,
    check_greeting,
    greeting,
)

from ._options import Seconds, device_option, json_option, without_port
from ._output import print_json

SERVICES = ("messages", "rpc", "streams", "dask")
# Whatever the server sends is dropped unread, so no size is too large.
_LIMITS = RecvLimits(window=MIN_WINDOW, slot_bytes=SLOT_BYTES, max_size=(1 << 63) - 1)
_MAX_SECRET_BYTES = 1 << 16


class _RefusedError(click.ClickException):
    """Something listens there, but it did not let us in."""

    exit_code = 3


class _Report(msgspec.Struct):
    """The keys of `--json`."""

    host: str
    port: int
    service: str
    device: str
    connect_us: float
    round_trips_us: list[float]


@click.command(context_settings={"show_default": True})
@click.argument("host", callback=without_port("{host} {port}"))
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("-c", "--count", type=click.IntRange(1, 10**6), default=4, help="Pings to send.")
@click.option("--interval", type=Seconds(zero=True), default=0.2, help="The pause between pings.")
@click.option("--timeout", type=Seconds(), default=5.0, help="For connecting, and for each answer.")
@click.option(
    "--service",
    type=click.Choice(SERVICES),
    help="What the listener must serve. By default it is found out, which can leave a warning in "
    "the server's log.",
)
@click.option(
    "--secret-file",
    type=click.File("rb"),
    help="A file that holds the listener's secret; - for standard input. By default "
    "$AIORDMA_SECRET.",
)
@device_option
@json_option
def ping(
    host: str,
    port: int,
    count: int,
    interval: float,
    timeout: float,
    service: str | None,
    secret_file: BinaryIO | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Time round trips to a messages or RPC listener.

    The server's event loop answers each ping; no handler runs.

    The exit status is 0 if every ping was answered, 1 if the listener could not be reached or
    stopped answering, and 3 if it refused: for a wrong secret, say, or another protocol.
    """
    pinger = _Pinger(host, port, device, _read_secret(secret_file), timeout)
    echo = (lambda line: None) if as_json else click.echo
    report = asyncio.run(pinger.run(service, count, interval, echo))
    if as_json:
        print_json(report)
        return
    trips = report.round_trips_us
    click.echo(
        f"{len(trips)} answered: min {min(trips):,.1f}, median {statistics.median(trips):,.1f}, "
        f"max {max(trips):,.1f} us"
    )


def _read_secret(file: BinaryIO | None) -> bytes | None:
    if file is None:
        return os.environb.get(b"AIORDMA_SECRET") or None
    secret = re.sub(rb"\r?\n\Z", b"", file.read(_MAX_SECRET_BYTES + 1))
    if not 0 < len(secret) < _MAX_SECRET_BYTES:
        problem = "it is too large to be a secret." if secret else "it is empty."
        raise click.BadParameter(problem, param_hint="'--secret-file'")
    return secret


class _Pinger:
    def __init__(
        self, host: str, port: int, device: str | None, secret: bytes | None, timeout: float
    ) -> None:
        self._host, self._port, self._device = host, port, device
        self._secret = secret
        self._timeout = timeout
        self._where = f"{host} port {port}"

    async def run(
        self, service: str | None, count: int, interval: float, echo: Callable[[str], object]
    ) -> _Report:
        try:
            start = perf_counter()
            qp, service = await self._connect(service)
            async with qp:
                await asyncio.wait_for(self._shake_hands(qp, service), self._timeout)
                report = _Report(self._host, self._port, service, qp.device.name, _since(start), [])
                echo(
                    f"{self._where} serves aiordma.{service}. "
                    f"Connected through {report.device} in {report.connect_us / 1e3:,.1f} ms"
                )
                for number in range(count):
                    await asyncio.sleep(interval if number else 0)
                    async with asyncio.timeout(self._timeout):
                        report.round_trips_us.append(await _round_trip(qp))
                    echo(f"ping {number + 1}: {report.round_trips_us[-1]:,.1f} us")
                await _say_goodbye(qp, self._timeout)
                return report
        except Refused as refusal:
            hint = " Use --secret-file or $AIORDMA_SECRET." if "secret" in str(refusal) else ""
            raise _RefusedError(f"cannot ping {self._where}: {refusal}.{hint}") from None
        except TimeoutError:
            raise RdmaError(
                f"{self._where} did not answer in {self._timeout:g} seconds. Its loop is blocked, "
                "its process is stopped, or the link is down."
            ) from None

    async def _connect(self, service: str | None) -> tuple[QP, str]:
        """A listener for another service than ours names its own as it rejects us."""
        attempt = service or SERVICES[0]
        try:
            qp = await aiordma.connect(
                self._host,
                self._port,
                device=self._device,
                private_data=greeting(attempt),
                connect_timeout=self._timeout,
                recv_depth=_LIMITS.window + RESERVED_SLOTS,
                recv_size=_LIMITS.slot_bytes,
            )
        except ConnectError as error:
            named = re.search(rb"speaks aiordma\.(\w{1,16});", error.private_data)
            if named and service is None:
                return await self._connect(named[1].decode())
            if error.private_data.strip(b"\0"):
                raise _RefusedError(str(error)) from None
            raise
        return qp, attempt

    async def _shake_hands(self, qp: QP, service: str) -> None:
        if not qp.private_data.startswith(MAGIC):
            raise Refused("it accepts RDMA connections, but is not a messages or RPC listener")
        check_greeting(qp.private_data, service)
        handshake = Handshake(qp.post_send, _LIMITS, self._secret, is_client=True)
        while handshake.receive(await qp.recv()) is None:
            pass


async def _round_trip(qp: QP) -> float:
    start = perf_counter()
    qp.post_send(bytes([PING, 0]))
    while (kind := (await qp.recv())[:1]) != bytes([PONG]):
        if kind == bytes([PING]):
            await qp.send(bytes([PONG, 0]))
        elif kind == bytes([CLOSE]):
            raise PeerClosedError("the server closed the connection before it answered.")
    return _since(start)


async def _say_goodbye(qp: QP, timeout: float) -> None:
    """Without this frame the server would take the connection for lost."""
    with suppress(RdmaError, TimeoutError):  # it may hang up as soon as it has the frame
        await asyncio.wait_for(qp.send(bytes([CLOSE, 0])), timeout)


def _since(start: float) -> float:
    return round((perf_counter() - start) * 1e6, 1)
