"""Steering and watching the model, from a process that runs on it."""

import ctypes
import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace

from .launch import LIBRARY, Value, as_text


class Call(SimpleNamespace):
    """One call of a verb. Its other attributes are the verb's arguments, as numbers or text."""

    verb: str
    main_thread: int
    control: int
    injected: int


@cache
def _library() -> ctypes.CDLL:
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(LIBRARY)
        library.model_read_log.restype = ctypes.c_size_t
        return library
    raise RuntimeError("this process is not on the model NIC: start it with on_model_nic.py")


def _verb(name: str) -> bytes:
    if not hasattr(_library(), name):
        raise ValueError(f"the model NIC has no verb {name!r}")
    return name.encode()


def _fields(words: list[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        name, _, value = word.partition("=")
        yield name, value


def configure(**settings: Value) -> None:
    """Change settings. Lowering a delay also shortens the calls that are in it."""
    for name, value in settings.items():
        code = _library().model_set(name.encode(), as_text(value).encode())
        if code == errno.ENOENT:
            raise TypeError(f"the model NIC has no setting {name!r}")
        if code:
            raise ValueError(f"the model NIC's {name} cannot be {value!r}")


def fail(verb: str, code: int, times: int = 1) -> None:
    """Make the next calls of a verb do nothing, and fail with that errno."""
    _library().model_fail(_verb(verb), code, times)


@contextmanager
def held(verb: str) -> Iterator[None]:
    """Make calls of a verb block, before they do anything, until the block ends."""
    _library().model_hold(_verb(verb), True)
    try:
        yield
    finally:
        _library().model_hold(_verb(verb), False)


def change_address() -> None:
    """Raise RDMA_CM_EVENT_ADDR_CHANGE on every id that is bound to a device."""
    _library().model_change_address()


def counters() -> dict[str, int]:
    """Live objects, unacknowledged events, pinned bytes and a few totals."""
    text = ctypes.create_string_buffer(4096)
    _library().model_counters(text, ctypes.c_size_t(len(text)))
    return {name: int(value) for name, value in _fields(text.value.decode().split())}


def calls(*verbs: str) -> list[Call]:
    """The calls of those verbs, or of all, in the order that they began. Needs `log`."""
    wanted = {_verb(verb).decode() for verb in verbs}
    size = _library().model_read_log(None, ctypes.c_size_t(0))
    text = ctypes.create_string_buffer(size)
    size = min(size, _library().model_read_log(text, ctypes.c_size_t(size)))
    found = []
    for verb, *words in map(str.split, text.raw[:size].decode().splitlines()):
        if not wanted or verb in wanted:
            fields = {
                name: int(value) if value.removeprefix("-").isdigit() else value
                for name, value in _fields(words)
            }
            found.append(Call(verb=verb, **fields))
    return found


def clear_calls() -> None:
    _library().model_clear_log()
