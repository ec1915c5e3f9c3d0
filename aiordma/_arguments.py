"""Checking arguments, in the forms in which people give them."""

import operator
import socket
from datetime import timedelta
from typing import Any

FOR_EVER = 1e9  # seconds: 31 years, which every loop's timers can hold

Port = int | str | None


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {number}")
    return number


def byte_count(name: str, value: int | str, lowest: int = 0, highest: int = (1 << 63) - 1) -> int:
    """A number of bytes, or text such as `64k` or `1MiB`; both count in powers of 1024."""
    if isinstance(value, str):
        import humanfriendly  # slow to import, and seldom needed

        try:
            value = humanfriendly.parse_size(value, binary=True)
        except humanfriendly.InvalidSize:
            raise ValueError(f"{name} must be a size such as 64k or 1MiB, not {value!r}") from None
    return whole_number(name, value, lowest, highest)


def port_number(port: Port, lowest: int) -> int:
    """A number, its digits, or a service's name. None is 0, which asks for any free port."""
    if isinstance(port, str):
        try:
            port = int(port) if port.strip().isdecimal() else socket.getservbyname(port, "tcp")
        except (OSError, ValueError):
            raise ValueError(f"port must be a number or a service's name, not {port!r}") from None
    if port is None and lowest:
        raise TypeError("port must be the listener's port, not None")
    return whole_number("port", 0 if port is None else port, lowest, 65535)


def duration(name: str, value: Any, longest: float = FOR_EVER) -> float:
    """Any real number of seconds, or a `timedelta`. Unless `longest` is given, infinity too."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    is_number = hasattr(value, "__float__") and not isinstance(value, bool | str | bytes)
    if not is_number or (hasattr(value, "dtype") and value.dtype.kind not in "iuf"):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    seconds = float(value)
    if not seconds >= 0:
        raise ValueError(f"{name} must be 0 seconds or more, not {value}")
    if longest < FOR_EVER and seconds > longest:
        raise ValueError(f"{name} must be from 0 to {longest:g} seconds, not {value}")
    return min(seconds, FOR_EVER)


def time_limit(name: str, value: Any) -> float | None:
    """As `duration`, or None for no limit."""
    return None if value is None else duration(name, value)
