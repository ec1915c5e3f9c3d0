"""Running on the event loop that was asked for."""

import asyncio
import importlib
import importlib.util
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

import click

T = TypeVar("T")
LOOPS = ("asyncio", "uvloop", "trio")


def require(loop: str) -> None:
    if importlib.util.find_spec(loop) is None:
        raise click.ClickException(f"{loop} is not installed. Run `pip install 'aiordma[{loop}]'`.")


def run(loop: str, main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if loop == "asyncio":
        return asyncio.run(main())
    library = importlib.import_module(loop)
    return cast(T, library.run(main if loop == "trio" else main()))
