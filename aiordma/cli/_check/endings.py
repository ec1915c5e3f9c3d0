"""Checks of cancelling and closing."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from aiordma import ClosedError, PeerClosedError

from .data import blank, pattern, raises, require, verify
from .trial import Trial

T = TypeVar("T")
_TURNS = (1, 2, 3, 5, 10, 30, 100)  # of the loop, before a cancellation


async def _cancel_after(turns: int, trial: Trial, call: Coroutine[Any, Any, T]) -> T | None:
    """The call's result, if it came first."""
    task = trial.start(call)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def cancel_recv(trial: Trial) -> None:
    """However often `recv` is cancelled, no message is lost."""
    depth = 8
    qp = await trial.connect(recv_depth=depth)
    async for number in trial.paced(range(100), depth):
        trial.doing = f"message {number}"
        if trial.acts:
            await qp.send(pattern(100, number))
            continue
        turns = number % 3
        while (message := await _cancel_after(turns, trial, qp.recv())) is None:
            turns = turns % 5 + 1
        verify(trial.doing, message, pattern(100, number))


async def cancel_transfer(trial: Trial) -> None:
    """Once a cancelled read or write has returned, the NIC leaves its buffer alone."""
    size = min(trial.session.large, 256 << 10)
    data = pattern(size, "cancel")
    qp = await trial.connect(cancel_grace=trial.session.timeout)
    if not trial.acts:
        target = await trial.expose(qp, data)
        trial.doing = "waiting for the cancelled transfers"
        for _ in _TURNS:
            await qp.recv()
            verify("what a cancelled write left", target.view, data)
            await trial.meet()
        return
    local, remote = await trial.region(qp, data), await trial.remote()
    for turns in _TURNS:
        trial.doing = f"cancelling a read after {turns} turns"
        await _cancel_after(turns, trial, qp.read(local, remote))
        local.view[:] = blank(size)
        await qp.read(bytearray(1), remote[:1])  # completes after all that was posted before it
        verify("a buffer that was reused after its read was cancelled", local.view, blank(size))

        trial.doing = f"cancelling a write after {turns} turns"
        local.view[:] = data
        await _cancel_after(turns, trial, qp.write(local, remote))
        local.view[:] = blank(size)  # which the target must never see
        await qp.send(b"cancelled")
        await trial.meet()


async def cancel_connect(trial: Trial) -> None:
    """Clients that give up at any stage leave both ends able to connect."""
    if trial.acts:
        port = await trial.hear(int)
        for turns in _TURNS:
            if too_quick := await _cancel_after(turns, trial, trial.dial(port)):
                too_quick.abort()
        qp = await trial.dial(port, private_data=b"last")
        await qp.send(b"connected")
        return
    listener = await trial.listen()
    while not (qp := trial.keep(await listener.accept())).private_data.startswith(b"last"):
        qp.abort()
    verify("the last client's message", await qp.recv(), b"connected")


async def close(trial: Trial) -> None:
    """What was posted before an orderly close arrives, whichever end closes."""
    messages = [pattern(4096, number) for number in range(24)]
    for closer, closes in (("connecting", trial.acts), ("accepting", not trial.acts)):
        qp = await trial.connect(cancel_grace=trial.session.timeout)
        await trial.open_both_ways(qp)
        trial.doing = f"a close by the {closer} end"
        if closes:
            for message in messages:
                qp.post_send(message)
            await qp.aclose()
            continue
        for number, message in enumerate(messages):
            verify(f"message {number} before {trial.doing}", await qp.recv(), message)
        with raises(PeerClosedError, f"recv after {trial.doing}"):
            await qp.recv()


async def abort(trial: Trial) -> None:
    """Posted receives end with an error at both ends, and their buffers stay as they were."""
    qp = await trial.connect(recv_size=None)
    buffers = [bytearray(blank(100)) for _ in range(8)]
    receives = [qp.post_recv(buffer) for buffer in buffers]
    await trial.meet()
    trial.doing = "waiting for receives to fail"
    if trial.acts:
        qp.abort()
        require(all(receive.done() for receive in receives), "abort() left a receive pending")
    for receive, buffer in zip(receives, buffers, strict=True):
        with raises(ClosedError if trial.acts else ConnectionError, "a receive, after abort(),"):
            await receive
        verify("the buffer of a failed receive", buffer, blank(100))
