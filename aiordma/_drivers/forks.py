"""The fds that a forked child must not keep.

A child's copy would hold the parent's ports and connections open after the parent has died.
"""

import os

_fds: set[int] = set()


def close_in_children(*fds: int) -> None:
    _fds.update(fds)


def forget(*fds: int) -> None:
    """Call this before closing them, as their numbers are used again."""
    _fds.difference_update(fds)


def _close_all() -> None:
    """Each becomes /dev/null, so that an inherited object cannot close a new file by its number."""
    if _fds:
        os.close(first := _fds.pop())  # so that opening cannot fail for lack of fds
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in {first, *_fds} - {nothing}:
            os.dup2(nothing, fd, inheritable=False)
        if nothing != first:
            os.close(nothing)
        _fds.clear()


os.register_at_fork(after_in_child=_close_all)
