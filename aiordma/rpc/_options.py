"""How an RPC connection's options differ from a plain one's."""

from collections.abc import Mapping
from typing import Any

from .._pipe import MessageSettings
from ._frames import MIN_MAX_SIZE, SERVICE

MAX_SIZE = 4 << 30


def settings_of(options: Mapping[str, Any]) -> MessageSettings:
    return MessageSettings({"max_size": MAX_SIZE, **options}, SERVICE, least_size=MIN_MAX_SIZE)
