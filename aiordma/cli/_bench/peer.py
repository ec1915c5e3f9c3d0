"""A bench's server in a child process that cannot outlive its parent."""

import functools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aiordma import PeerClosedError, RdmaError

from .loops import run
from .server import serve


@contextmanager
def local_peer(device: str | None, loop: str) -> Iterator[tuple[str, int]]:
    """Gives the server's host and port."""
    # -P and our own path: the child imports the same aiordma, whatever is in the working directory.
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as p; p.main()", device or "", loop],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is ours to handle
    ) as child:
        try:
            assert child.stdout is not None
            first, _, rest = child.stdout.readline().strip().partition(" ")
            if not first.isdigit():
                raise RdmaError(rest or f"the server's process ended with status {child.wait()}.")
            yield rest, int(first)
        finally:
            child.kill()


def _die_with_parent() -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    """Prints `PORT HOST`, or `error MESSAGE`."""
    device, loop = sys.argv[1:]
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # The parent warns of the soft device already.
    logging.getLogger("aiordma").addFilter(lambda record: "soft device" not in record.getMessage())

    def announce(host: str, port: int) -> None:
        print(port, host, flush=True)

    try:
        run(loop, functools.partial(serve, "127.0.0.1", 0, device or None, loop, announce))
    except PeerClosedError:
        pass
    except RdmaError as error:
        print("error", error, flush=True)
