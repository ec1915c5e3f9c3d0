"""From two layouts to the loops that move one into the other. All checking is here."""

from collections.abc import Sequence

from .._engine import LoopNest, Memory, Reactor, Strided, next_turn
from ._layout import ADDRESS_MASK, Form, Layout, quoted

TENSORS_PER_TURN = 512  # at about a microsecond each
FORMS_PER_TURN = 64


async def plan(
    reactor: Reactor,
    memory: Memory,
    mine: Layout,
    theirs: Layout,
    lease: bytes | None,
    *,
    is_pull: bool,
) -> Strided:
    """Raises `ValueError` for the first tensor that differs, or cannot be a destination."""
    strided = Strided(memory, len(mine.names), lease)
    nests: dict[int, LoopNest | None] = {}  # for each pair of forms
    planned: dict[int, int] = {}  # by local address, the last tensor there
    budget = TENSORS_PER_TURN
    places = places_in(theirs, mine)
    for here, there in enumerate(places):
        my_form, their_form = mine.forms[mine.form_of[here]], theirs.forms[theirs.form_of[there]]
        pair = mine.form_of[here] * len(theirs.forms) + theirs.form_of[there]
        if pair not in nests:
            _check_match(mine.names[here], my_form, their_form)
            _check_destination(mine.names[here], my_form if is_pull else their_form)
            nests[pair] = _nest(my_form, their_form)
            budget -= TENSORS_PER_TURN // FORMS_PER_TURN
        addr, their_addr = mine.addrs[here], theirs.addrs[there]
        twin = planned.get(addr)
        is_tied = (
            twin is not None
            and mine.form_of[twin] == mine.form_of[here]
            and theirs.form_of[places[twin]] == theirs.form_of[there]
            and theirs.addrs[places[twin]] == their_addr
            and theirs.rkeys[places[twin]] == theirs.rkeys[there]
        )
        if (nest := nests[pair]) is not None and not is_tied:
            planned[addr] = here
            strided.add(
                nest,
                (addr + my_form.offset) & ADDRESS_MASK,
                mine.lkeys[here],
                (their_addr + their_form.offset) & ADDRESS_MASK,
                theirs.rkeys[there],
            )
        budget -= 1
        if budget <= 0:
            budget = TENSORS_PER_TURN
            await next_turn(reactor)
    return strided


def places_in(theirs: Layout, mine: Layout) -> Sequence[int]:
    """Where the peer has each of our names."""
    if mine.names == theirs.names:
        return range(len(mine.names))
    for has, lacks, side in (mine, theirs, "the peer's"), (theirs, mine, "this"):
        if not has.places.keys() <= lacks.places.keys():
            name = next(name for name in has.names if name not in lacks.places)
            raise ValueError(
                f"{side} set has no tensor named {quoted(name)}. "
                "To move only some tensors, take a subset()"
            )
    return list(map(theirs.places.__getitem__, mine.names))


def _check_match(name: str, mine: Form, theirs: Form) -> None:
    if (mine.dtype, mine.itemsize) != (theirs.dtype, theirs.itemsize):
        raise ValueError(
            f"{quoted(name)} has the dtype {mine.dtype!r} here and {theirs.dtype!r} at the peer"
        )
    if mine.shape != theirs.shape:
        raise ValueError(
            f"{quoted(name)} has the shape {mine.shape} here and {theirs.shape} at the peer"
        )


def _check_destination(name: str, form: Form) -> None:
    if form.nbytes and any(axis.size > 1 and not axis.stride for axis in form.axes):
        raise ValueError(
            f"{quoted(name)} is expanded, so its elements share memory and it cannot be written. "
            "Leave it out with subset(), or make it contiguous"
        )


def _nest(mine: Form, theirs: Form) -> LoopNest | None:
    """None if there are no elements."""
    if not mine.nbytes:
        return None
    loops = [
        (here.size, here.stride, there.stride, here.pages, there.pages)
        for here, there in zip(mine.axes, theirs.axes, strict=True)
        if here.size > 1 or here.pages or there.pages
    ]
    # In the order of the peer's memory, since one request can gather ours but not the peer's.
    loops.sort(key=lambda loop: (loop[0] == 1, abs(loop[2])), reverse=True)
    nbytes = mine.itemsize
    while loops and loops[-1][1:] == (nbytes, nbytes, None, None):
        nbytes *= loops.pop()[0]
    return LoopNest(nbytes, loops)
