"""A handler, and checking a call's arguments against its signature."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.msgpack import Decoder

from ._codec import Extensions, Malformed, Unpacker
from ._errors import INVALID_CALL, Refusal
from ._frames import Attachments

_FIXED_ARRAY = 0x90  # MessagePack's first byte for an array of up to 15, plus its length
# Each argument stays encoded until its parameter, and so its type, is known.
_POSITIONAL = Decoder(list[Raw])
_WITH_KEYWORDS = Decoder(tuple[list[Raw], dict[str, Raw]])


class Method:
    def __init__(self, name: str, handler: Callable[..., Any]) -> None:
        self.name = name
        self.handler = handler
        self.is_stream = inspect.isasyncgenfunction(handler)
        if not (self.is_stream or inspect.iscoroutinefunction(handler)):
            raise TypeError(f"the handler of {name!r} must be an `async def`")
        # What a partial has bound is the server's choice, and no default for callers to override.
        self._bound = set(handler.keywords if isinstance(handler, functools.partial) else ())
        parameters = _parameters_of(handler)
        self._signature = inspect.Signature([p for p in parameters if p.name not in self._bound])
        kinds: dict[str, Any] = {}
        self._unpackers: dict[str, Unpacker] = {}
        for parameter in self._signature.parameters.values():
            try:
                kinds[parameter.name] = _annotation_of(parameter, handler)
                self._unpackers[parameter.name] = Unpacker(kinds[parameter.name])
            except (TypeError, NameError) as error:
                raise TypeError(
                    f"the annotation of {parameter.name!r} in {name!r} cannot be checked: {error}"
                ) from None
        # The usual call decodes and checks in one step, with a decoder for its number of arguments.
        self.by_first_byte: dict[int, Unpacker] = {}
        positional = [
            kinds[parameter.name]
            for parameter in self._signature.parameters.values()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        for count in range(min(len(positional), 15) + 1):
            try:
                self._signature.bind(*range(count))
            except TypeError:
                continue
            kind = tuple.__class_getitem__(tuple(positional[:count]))
            self.by_first_byte[_FIXED_ARRAY + count] = Unpacker(kind)

    def arguments(
        self, body: bytes, attachments: Attachments, has_keywords: bool
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Raises `Refusal`."""
        try:
            if has_keywords:
                args, kwargs = _WITH_KEYWORDS.decode(body)
            else:
                args, kwargs = _POSITIONAL.decode(body), {}
            if taken := self._bound.intersection(kwargs):
                raise TypeError(f"got an unexpected keyword argument {taken.pop()!r}")
            bound = self._signature.bind(*args, **kwargs)
        except (DecodeError, TypeError, UnicodeError, RecursionError) as error:
            raise Refusal(INVALID_CALL, f"{self.name}(): {error}") from None
        extensions = Extensions(attachments)
        for name, value in bound.arguments.items():
            try:
                bound.arguments[name] = self._decode(name, value, extensions)
            except Malformed as error:
                raise Refusal(INVALID_CALL, f"{self.name}(), argument {name}: {error}") from None
        return bound.args, bound.kwargs

    def _decode(self, name: str, value: Any, extensions: Extensions) -> object:
        parameter = self._signature.parameters[name]
        decode = functools.partial(self._unpackers[name].unpack_part, extensions=extensions)
        if parameter.kind is parameter.VAR_POSITIONAL:
            return tuple(map(decode, value))
        if parameter.kind is parameter.VAR_KEYWORD:
            return {key: decode(one) for key, one in value.items()}
        return decode(value)


def _parameters_of(handler: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(handler, annotation_format=Format.FORWARDREF).parameters.values()
    return inspect.signature(handler).parameters.values()


def _annotation_of(parameter: inspect.Parameter, handler: Callable[..., Any]) -> Any:
    """One at a time, since the return annotation need not be resolvable."""
    if parameter.annotation is parameter.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"it": parameter.annotation}
    function = inspect.unwrap(getattr(handler, "func", handler))  # through a partial
    names = getattr(function, "__globals__", {})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]
