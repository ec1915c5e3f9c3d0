"""What a function's definition and annotations say about how it is called."""

import functools
import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, NamedTuple

_ASYNC_ITERATORS = abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator
_ITERATORS = abc.Iterator, abc.Iterable, abc.Generator


class Style(NamedTuple):
    is_async: bool
    is_generator: bool


class Streamed(NamedTuple):
    """An annotation such as `AsyncIterator[int]`."""

    item: Any
    is_async: bool


def style_of(function: Callable[..., Any]) -> Style:
    """Looks through partials, callable objects, and plain wrappers made with `functools.wraps`."""
    for one in function, _definition_of(function):
        if inspect.iscoroutinefunction(one):
            return Style(is_async=True, is_generator=False)
        if inspect.isasyncgenfunction(one):
            return Style(is_async=True, is_generator=True)
        if inspect.isgeneratorfunction(one):
            return Style(is_async=False, is_generator=True)
    return Style(is_async=False, is_generator=False)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """One of a function's annotations as a type. The others need not be resolvable."""
    if annotation is inspect.Parameter.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"it": annotation}
    names = getattr(_definition_of(function), "__globals__", {})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


def streamed(kind: Any) -> Streamed | None:
    origin = typing.get_origin(kind) or kind
    if not any(origin is one for one in _ASYNC_ITERATORS + _ITERATORS):
        return None
    return Streamed((*typing.get_args(kind), Any)[0], origin in _ASYNC_ITERATORS)


def public_methods(cls: type) -> list[str]:
    """The names of its methods and its bases', but those with a leading underscore."""
    members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    return [name for name, one in members.items() if not name.startswith("_") and _is_method(one)]


def _is_method(member: object) -> bool:
    if isinstance(member, classmethod | functools.partialmethod):
        return True
    # A property is not callable, and a nested class or a callable attribute does not bind.
    return callable(member) and hasattr(type(member), "__get__")


def _definition_of(function: Callable[..., Any]) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__
