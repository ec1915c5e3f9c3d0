"""Finding the C objects inside pyverbs' own. All that we assume about its layout is here.

pyverbs is imported only once we hold one of its objects, because importing it sets up logging.
"""

import ctypes
import gc
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from .._drivers import verbs
from .._errors import RdmaError

_WORD = ctypes.sizeof(ctypes.c_void_p)
# An object's header, Cython's method table, the weak references and the logger.
_BASE_SIZE = object.__basicsize__ + 3 * _WORD
# For each kind: which of its own fields is the C pointer, what reads the C struct, and the
# attribute that both must agree on.
_KINDS: dict[str, tuple[int, Callable[[int], dict[str, int]], str | None]] = {
    "QP": (0, verbs.qp_fields, "qp_num"),
    "CQ": (0, verbs.cq_fields, "cqe"),
    "CQEX": (0, verbs.cq_fields, None),  # it has none; its context is checked instead
    "MR": (2, verbs.mr_fields, "lkey"),
}
_LARGEST_STRUCT_READ = 64


@dataclass(frozen=True, slots=True)
class Loan:
    """A pyverbs object, and the address of the C pointer in it, which its `close` clears."""

    lender: Any
    guard: int

    @property
    def pointer(self) -> int:
        return _word_at(self.guard)

    def related(self, pointer: int, *kinds: str) -> "Loan":
        """The pyverbs object around a C object that ours refers to. Most have no accessor."""
        seen, queue = {id(self.lender)}, deque([self.lender])
        while queue:
            for other in neighbours(queue.popleft()):
                if id(other) in seen:
                    continue
                if kind_of(other, *kinds) and (guard := _field_holding(other, pointer)):
                    return Loan(other, guard)
                seen.add(id(other))
                queue.append(other)
        raise _unknown_layout(self.lender, f"it does not lead to its {kinds[0]}")


def kind_of(thing: object, *kinds: str) -> type | None:
    """The pyverbs class with one of these names that `thing` is an instance of."""
    for cls in type(thing).__mro__:
        if cls.__name__ in kinds and cls.__module__.startswith("pyverbs."):
            return cls
    return None


def neighbours(lender: object) -> Iterator[object]:
    """The pyverbs objects that this one was made from, and those that were made from it."""
    for field in gc.get_referents(lender):
        for other in field if isinstance(field, WeakSet) else [field]:
            if kind_of(other, "PyverbsCM"):
                yield other


def borrow(lender: Any) -> Loan:
    """Find the C object in a QP, a CQ or an MR, reading nothing that has not been checked."""
    cls = kind_of(lender, *_KINDS)
    if cls is None:
        raise TypeError(f"expected a pyverbs QP, CQ, CQEX or MR, not {type(lender).__name__}")
    index, read_fields, witness = _KINDS[cls.__name__]
    pointer = _public_pointer(lender, cls.__name__)
    if pointer is None:
        guard = _private_field(lender, cls, index)
        pointer = _word_at(guard)
    else:
        guard = _field_holding(lender, pointer)
    if not pointer:
        raise ValueError(f"the pyverbs {cls.__name__} is closed. Adopt one that is open")
    if not guard or not is_readable(pointer, _LARGEST_STRUCT_READ):
        raise _unknown_layout(lender, "its C pointer is not where it used to be")
    if witness and read_fields(pointer)[witness] != getattr(lender, witness):
        raise _unknown_layout(lender, f"its C object has another {witness}")
    return Loan(lender, guard)


def is_readable(addr: int, nbytes: int) -> bool:
    """Has the kernel try, since it answers EFAULT where we would crash."""
    source, sink = os.pipe()
    try:
        return os.write(sink, verbs.borrow_memory(None, addr, nbytes)) == nbytes
    except OSError:
        return False
    finally:
        os.close(source)
        os.close(sink)


def _public_pointer(lender: Any, kind: str) -> int | None:
    from pyverbs.qp import QP

    # `QP.qp` came with v61. `CQ.cq` is older, but until then reading it corrupted the CQ.
    if kind in ("QP", "CQ") and hasattr(QP, "qp"):
        return int(getattr(lender, kind.lower()))
    return None


def _private_field(lender: object, cls: type, index: int) -> int:
    offset = _BASE_SIZE + index * _WORD
    base = cls.__mro__[1]
    if base.__basicsize__ != _BASE_SIZE or cls.__basicsize__ < offset + _WORD:
        raise _unknown_layout(lender, "its size is not what it used to be")
    if _word_at(id(lender) + offset) in map(id, gc.get_referents(lender)):
        raise _unknown_layout(lender, "a Python object is where its C pointer used to be")
    return id(lender) + offset


def _field_holding(lender: object, pointer: int) -> int:
    fields = range(id(lender), id(lender) + type(lender).__basicsize__, _WORD)
    return next((field for field in fields if _word_at(field) == pointer), 0)


def _word_at(addr: int) -> int:
    return ctypes.c_size_t.from_address(addr).value


def _unknown_layout(lender: object, reason: str) -> RdmaError:
    return RdmaError(
        f"this pyverbs {type(lender).__name__} cannot be adopted safely: {reason}. "
        "Use a version of pyverbs that aiordma's manual lists, and please report this one."
    )
