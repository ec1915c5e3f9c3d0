"""Carry the command's standard streams between the first guest and our own.

Each has a thread, so a reader that stalls delays neither the others nor the time limit.
"""

import os
import select
import socket
import threading
from contextlib import suppress

_CHUNK = 1 << 16


def reserve_standard_fds() -> None:
    """Put /dev/null on any that is closed, or one of our sockets would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def forward_input(port: socket.socket) -> None:
    def pump() -> None:
        with suppress(OSError):
            # A background job that reads its terminal is stopped.
            if not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp():
                while select.select([0], [], []) and (data := os.read(0, _CHUNK)):
                    port.sendall(data)
        with suppress(OSError):
            port.shutdown(socket.SHUT_WR)

    threading.Thread(target=pump, daemon=True).start()


class Output:
    """Copies `port` to `fd`. If `fd` fails, it shuts `control` down to end the run."""

    def __init__(self, port: socket.socket, fd: int, control: socket.socket) -> None:
        self.error: OSError | None = None
        self._copied = 0
        self._ended = False
        self._progress = threading.Condition()
        threading.Thread(target=self._pump, args=(port, fd, control), daemon=True).start()

    def wait(self, size: float, timeout: float | None) -> bool:
        """Wait until `size` bytes are out or no more can be. False means that time ran out."""
        with self._progress:
            return self._progress.wait_for(lambda: self._ended or self._copied >= size, timeout)

    def _pump(self, port: socket.socket, fd: int, control: socket.socket) -> None:
        try:
            while data := port.recv(_CHUNK):
                _write_all(fd, data)
                with self._progress:
                    self._copied += len(data)
                    self._progress.notify()
        except OSError as error:
            self.error = error
            with suppress(OSError):
                control.shutdown(socket.SHUT_RD)
        with self._progress:
            self._ended = True
            self._progress.notify()


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
