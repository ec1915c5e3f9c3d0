"""From a driver's errno to an error that names the cause and the cure."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from .._drivers import Context
from .._errors import RdmaError

_CURES = {
    errno.EFAULT: "The memory is not mapped, is not writable, or is of a kind the NIC cannot pin.",
    errno.EACCES: "Check the permissions of /dev/infiniband; ports below 1024 need root.",
    errno.ENOENT: "Load ib_uverbs and rdma_ucm, and give a container /dev/infiniband.",
    errno.ENODEV: "No RDMA device serves it. `aiordma doctor` says what is missing.",
    errno.EIO: "The device has failed or been removed. Open it again.",
    errno.EADDRINUSE: "Another listener has that port. Choose another, or 0 for any.",
    errno.EADDRNOTAVAIL: "No RDMA port of this host has that address. See `aiordma devices`.",
    errno.ENETUNREACH: "There is no route to it from an RDMA port. See `aiordma devices`.",
}


def describe(doing: str, error: OSError, context: Context | None = None, nbytes: int = 0) -> str:
    cure = _CURES.get(error.errno or 0, "`aiordma doctor` checks the usual causes.")
    if error.errno in (errno.EMFILE, errno.ENFILE):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cure = f"The process may open {limit} files. Close some, or raise it with `ulimit -n`."
    elif error.errno in (errno.ENOMEM, errno.EPERM, errno.EAGAIN) and context is not None:
        locked = context.locked_memory_limit()
        cure = (
            f"{'The memory is not mapped, or the' if nbytes else 'The'} host or the NIC is out of "
            "resources. Close what is not in use."
        )
        if locked is not None:
            cure = (
                f"It pins {f'{nbytes} bytes of ' if nbytes else ''}memory, and the process's "
                f"locked-memory limit is {locked} bytes in all. Raise it: `ulimit -l unlimited`, "
                "LimitMEMLOCK=infinity under systemd, or `--ulimit memlock=-1` under Docker."
            )
    return f"{doing} failed ({error.strerror or error}). {cure}"


@contextmanager
def explained(
    doing: str,
    context: Context | None = None,
    nbytes: int = 0,
    kind: type[RdmaError] = RdmaError,
) -> Iterator[None]:
    try:
        yield
    except RdmaError:
        raise
    except OSError as error:
        raise kind(describe(doing, error, context, nbytes)) from error
