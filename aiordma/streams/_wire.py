"""A stream inside messages: each is the next bytes, and an empty one is the end of its direction.

docs/streams.md specifies it.
"""

from collections.abc import Mapping
from typing import Any

from .._pipe import MessageSettings
from ._errors import _BrokenPipe, _Reset  # noqa: F401 (released pickles name them here)

END = b""
LARGEST_CHUNK = 1 << 20


def stream_settings(options: Mapping[str, Any]) -> MessageSettings:
    if "max_size" in options:
        raise TypeError("a stream takes no max_size: it has no messages")
    return MessageSettings({**options, "max_size": LARGEST_CHUNK}, "streams", LARGEST_CHUNK)
