"""From Dask's configuration to ours."""

import sys
from collections.abc import Mapping
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from .._pipe import MessageSettings
from ._addresses import PREFIX

_DEFAULTS = {
    # A task that holds the GIL can block a worker's loop for minutes, and that is not death.
    "keepalive": None,
    # A spinning loop would take the GIL from the threads that compute.
    "busy_poll": 0,
    "max_size": sys.maxsize,
}
_DURATIONS = ("keepalive", "busy_poll", "cancel_grace", "ack_timeout", "rnr_delay")


def configured() -> tuple[str | None, MessageSettings]:
    """The device and the connection options under `distributed.comm.rdma`."""
    section = dask.config.get("distributed.comm.rdma", None) or {}
    options = {name.replace("-", "_"): value for name, value in section.items()}
    for name in _DURATIONS:
        if isinstance(options.get(name), str):  # such as "30s", as everywhere in Dask
            options[name] = parse_timedelta(options[name])
    device = options.pop("device", None)
    return device, MessageSettings(_DEFAULTS | options, "dask")


def timeout(name: str) -> float:
    return float(parse_timedelta(dask.config.get(f"distributed.comm.timeouts.{name}")))


def refuse_encryption(location: str, connection_args: Mapping[str, Any]) -> None:
    if connection_args.get("require_encryption"):
        raise RuntimeError(
            f"encryption required by Dask configuration, refusing communication from/to "
            f"{PREFIX + location!r}: RDMA is not encrypted. Use tls://."
        )
