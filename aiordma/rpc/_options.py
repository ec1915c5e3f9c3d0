"""How an RPC connection's options differ from a plain one's."""

from collections.abc import Mapping
from typing import Any

from .._core.options import byte_count
from ..messages._options import Settings
from ._frames import MIN_MAX_SIZE, SERVICE

MAX_SIZE = 4 << 30


def settings_of(options: Mapping[str, Any]) -> Settings:
    max_size = byte_count("max_size", options.get("max_size", MAX_SIZE), MIN_MAX_SIZE)
    return Settings({**options, "max_size": max_size}, SERVICE)
