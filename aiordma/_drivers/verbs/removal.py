"""Letting go of a device whose removal waits for us.

Hardware drivers revoke a context and say so with an event. Soft-RoCE does neither: `rdma link
delete` blocks until every process has closed the device, and the only sign of it is the kernel's
uevent for the device file.
"""

import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress

from ..._loops import Loop

_NETLINK_KOBJECT_UEVENT = 15
_REMOVED = re.compile(rb"remove@[^\0]*/infiniband_verbs/(\w+)\0")

nic_of_node: dict[str, str] = {}  # uverbs0: rxe0, for each device that we have opened
_librdmacms: dict[str, tuple[int, int, os.stat_result]] = {}


def note_librdmacms_context(node: str, cmd_fd: int, async_fd: int) -> None:
    if _librdmacms.get(node, (-1,))[0] != cmd_fd:
        _librdmacms[node] = cmd_fd, async_fd, os.fstat(cmd_fd)


def release_librdmacms_context(node: str) -> None:
    """librdmacm has no call that closes its own context, so swap its fds for harmless ones."""
    if (known := _librdmacms.pop(node, None)) is None:
        return
    cmd_fd, async_fd, identity = known
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        if os.path.samestat(os.fstat(cmd_fd), identity):
            os.dup2(nothing.fileno(), cmd_fd, inheritable=False)
            os.dup2(nothing.fileno(), async_fd, inheritable=False)


class RemovalWatch:
    def __init__(self, loop: Loop, on_removal: Callable[[str], object]) -> None:
        self._loop = loop
        self._on_removal = on_removal
        self._socket: socket.socket | None = None
        with suppress(OSError):  # a sandbox may forbid it; hardware does not need it
            self._socket = socket.socket(
                socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_KOBJECT_UEVENT
            )
            self._socket.bind((0, 1))
            loop.add_reader(self._socket.fileno(), self._read)

    def _read(self) -> None:
        assert self._socket is not None
        try:
            uevent, (sender, _) = self._socket.recvfrom(512)
        except OSError:
            return
        if sender == 0 and (match := _REMOVED.match(uevent)):  # 0 is the kernel
            node = match[1].decode()
            release_librdmacms_context(node)
            self._on_removal(nic_of_node.get(node, ""))

    def cancel(self) -> None:
        if self._socket is not None:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None
