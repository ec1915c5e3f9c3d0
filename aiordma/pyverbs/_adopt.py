"""The front door: one function for every kind of object."""

from typing import Any

from .._arguments import duration
from .._core import QPSettings
from .._runtime import Resource, Runtime, current_runtime, factory
from ._cq import borrow_cq
from ._loans import Loan, borrow, kind_of
from ._qp import adopt_qp
from ._region import adopt_mr

_QP_OPTIONS = (
    *("send_depth", "recv_depth", "recv_size", "busy_poll", "cancel_grace"),
    # These count only if it is aiordma that connects the QP.
    *("ack_timeout", "retries", "rnr_delay", "rnr_retries", "outstanding_reads"),
    *("traffic_class", "service_level"),
)


@factory
async def adopt(thing: Any, /, **options: Any) -> Any:
    """Borrow a pyverbs object until the result is closed. It is never destroyed.

    A `QP` or `QPEx` gives an `AdoptedQP`, a `CQ` or `CQEX` an `AdoptedCQ`, and an `MR` a `Region`.

    Args:
        thing: The pyverbs object.
        options: For a QP, the `QPOptions` except `cq` and `srq`. `recv_size` defaults to None, and
            the depths to what the QP and its CQs have room for. For a CQ, `busy_poll`.

    Raises:
        TypeError: It is none of these, or an option does not apply to it.
        ValueError: It is closed or adopted already; a CQ has no completion channel; a QP is not
            RC, is reset or has failed.
        RdmaError: This pyverbs has an unknown layout, or another loop has the CQ's channel.
    """
    runtime = current_runtime()
    await runtime.checkpoint()
    loan = borrow(thing)
    if kind_of(thing, "QP"):
        _check_names(options, "a QP", _QP_OPTIONS)
        return adopt_qp(runtime, loan, options)
    if kind_of(thing, "MR"):
        _check_names(options, "an MR", ())
        return adopt_mr(runtime, loan)
    _check_names(options, "a CQ", ("busy_poll",))
    return _adopt_cq(runtime, loan, options.get("busy_poll", QPSettings().busy_poll))


def _adopt_cq(runtime: Runtime, loan: Loan, busy_poll: float) -> Resource:
    busy_poll = duration("busy_poll", busy_poll)
    state = borrow_cq(runtime, loan)
    if state.ownership.origin is not None:
        raise ValueError("the CQ is adopted already. Use that adoption, or end it first")
    state.ownership.give_to_caller()
    state.busy_poll(busy_poll)
    return state.cq


def _check_names(options: dict[str, Any], what: str, known: tuple[str, ...]) -> None:
    for name in options:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise TypeError(f"unknown option {name!r}; adopting {what} takes {takes}")
