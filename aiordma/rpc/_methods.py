"""A handler, and checking a call's arguments against its signature."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.msgpack import Decoder

from ._codec import UNTYPED, Extensions, Malformed, Unpacker
from ._errors import INVALID_CALL, Refusal
from ._frames import Attachments
from ._input import Input
from ._signatures import resolved, signature_of, streamed, style_of
from ._threads import each_in_thread, in_thread

_FIXED_ARRAY = 0x90  # MessagePack's first byte for an array of up to 15, plus its length
# Each argument stays encoded until its parameter, and so its type, is known.
_POSITIONAL: Decoder[Any] = Decoder(list[Raw])
_WITH_KEYWORDS: Decoder[Any] = Decoder(tuple[list[Raw], dict[str, Raw]])


class Method:
    def __init__(self, name: str, handler: Callable[..., Any]) -> None:
        self.name = name
        if not callable(handler) or isinstance(handler, type):
            raise TypeError(f"the handler of {name!r} must be a function; for an object, use add()")
        self._is_async, self.is_stream = style_of(handler)
        self.handler = handler
        if not self._is_async:
            self.handler = each_in_thread(handler) if self.is_stream else in_thread(handler)
        # What a partial has bound is the server's choice, and no default for callers to override.
        self._bound = set(handler.keywords if isinstance(handler, functools.partial) else ())
        parameters = signature_of(handler).parameters.values()
        self._signature = inspect.Signature([p for p in parameters if p.name not in self._bound])
        kinds: dict[str, Any] = {}
        self._unpackers: dict[str, Unpacker] = {}
        self._untyped: set[str] = set()
        self._item_unpackers: dict[str, Unpacker] = {}  # for the parameters that are iterators
        for parameter in self._signature.parameters.values():
            try:
                kinds[parameter.name] = self._add_parameter(parameter, handler)
            except (TypeError, NameError) as error:
                raise TypeError(
                    f"the annotation of {parameter.name!r} in {name!r} cannot be checked: {error}"
                ) from None
        # The usual call decodes and checks in one step, with a decoder for its number of arguments.
        self.by_first_byte: dict[int, Unpacker] = {}
        if self._item_unpackers:
            return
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

    def _add_parameter(self, parameter: inspect.Parameter, handler: Callable[..., Any]) -> Any:
        """Make its unpackers, and return the type of a value for it."""
        kind = resolved(parameter.annotation, handler)
        if kind is Any:
            self._untyped.add(parameter.name)
        elif (items := streamed(kind)) is not None:
            if items.is_async != self._is_async:
                raise TypeError("an `async def` takes an AsyncIterator, and a `def` an Iterator")
            self._item_unpackers[parameter.name] = Unpacker(items.item)
            kind = list.__class_getitem__(
                items.item
            )  # a caller may also give all the items at once
        self._unpackers[parameter.name] = Unpacker(kind)
        return kind

    def arguments(
        self, body: bytes, attachments: Attachments, has_keywords: bool, source: Input | None = None
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Raises `Refusal`."""
        try:
            if has_keywords:
                args, kwargs = _WITH_KEYWORDS.decode(body)
            else:
                args, kwargs = _POSITIONAL.decode(body), {}
            if source is not None:
                if isinstance(source.at, str):
                    kwargs[source.at] = source
                else:
                    args[source.at] = source
            if taken := self._bound.intersection(kwargs):
                raise TypeError(f"got an unexpected keyword argument {taken.pop()!r}")
            bound = self._signature.bind(*args, **kwargs)
        except (DecodeError, IndexError, TypeError, UnicodeError, RecursionError) as error:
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
        decode = functools.partial(self._decode_one, name, extensions)
        if parameter.kind is parameter.VAR_POSITIONAL:
            return tuple(map(decode, value))
        if parameter.kind is parameter.VAR_KEYWORD:
            return {key: decode(one) for key, one in value.items()}
        return decode(value)

    def _decode_one(self, name: str, extensions: Extensions, value: Raw | Input) -> object:
        item_unpacker = self._item_unpackers.get(name)
        if isinstance(value, Input):
            if item_unpacker is None and name not in self._untyped:
                raise Malformed("it takes a value, and was given an iterator")
            return value.open(item_unpacker or UNTYPED, blocking=not self._is_async)
        decoded = self._unpackers[name].unpack_part(value, extensions)
        if item_unpacker is None:
            return decoded
        return _each(decoded) if self._is_async else iter(decoded)


async def _each(items: list[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
