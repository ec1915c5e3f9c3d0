"""The one coroutine of the loop layer that must not be compiled."""

from .interface import Run


async def in_python_frame(run: Run) -> None:
    """`Task.print_stack` fails on a task whose own coroutine is Cython's: it has no line number."""
    await run()
