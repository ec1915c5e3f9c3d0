"""Tasks, on any loop."""

import functools
from collections.abc import Sequence

from ..._loops import Run
from ..._runtime import Runtime


async def together(runtime: Runtime, runs: Sequence[Run]) -> None:
    """Run each in a task. An error or a cancellation cancels all, and waits for them to end."""
    changes = runtime.wait_queue()
    errors: list[Exception] = []
    left = len(runs)

    async def guarded(run: Run) -> None:
        try:
            await run()
        except Exception as error:
            errors.append(error)

    def then() -> None:
        nonlocal left
        left -= 1
        changes.wake_all()

    jobs = [runtime.loop.spawn(functools.partial(guarded, run), then) for run in runs]
    try:
        await changes.until(lambda: errors or not left)
    finally:
        if left:
            for job in jobs:
                job.cancel()
            await changes.until(lambda: not left, shield=True)
    if errors:
        raise errors.pop(0)
