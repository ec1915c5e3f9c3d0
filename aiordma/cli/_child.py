"""A command's server in a child process that cannot outlive its parent."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiordma import PeerClosedError, RdmaError

Announce = Callable[[str, int], object]  # told a server's host and port once it listens


@contextmanager
def child_server(serve: Callable[..., object], *arguments: str | None) -> Iterator[tuple[str, int]]:
    """Run `serve("127.0.0.1", 0, announce, *arguments)` there, and give what it announces."""
    program = (
        f"from {__name__} import main; from {serve.__module__} import {serve.__name__} as serve; "
        "main(serve)"
    )
    # -P and our own path: the child imports the same aiordma, whatever is in the working directory.
    with subprocess.Popen(
        [sys.executable, "-P", "-c", program, *(argument or "" for argument in arguments)],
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


def main(serve: Callable[..., object]) -> None:
    """Prints `PORT HOST`, or `error MESSAGE`."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # The parent warns of the soft device already.
    logging.getLogger("aiordma").addFilter(lambda record: "soft device" not in record.getMessage())

    def announce(host: str, port: int) -> None:
        print(port, host, flush=True)

    try:
        serve("127.0.0.1", 0, announce, *(argument or None for argument in sys.argv[1:]))
    except PeerClosedError:
        pass
    except RdmaError as error:
        print("error", error, flush=True)
