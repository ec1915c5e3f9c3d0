"""Objects whose methods call a server's."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ._codec import unpacker_for
from ._frames import checked_metadata
from ._signatures import public_methods, resolved, signature_of, streamed, style_of

if TYPE_CHECKING:
    from ._client import Client


class Binding(NamedTuple):
    client: "Client"
    prefix: str
    timeout: float | None
    metadata: dict[str, str] | None


class Stub:
    """The base of each interface's stub class. It has no public name for a method to clash with."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._binding.client!r}>"


def make_stub(
    client: "Client",
    interface: object,
    prefix: str,
    timeout: float | None,
    metadata: Mapping[str, str] | None,
) -> Any:
    if not isinstance(interface, type):
        raise TypeError(f"a stub needs a class or a Protocol, not {type(interface).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    checked = None if metadata is None else checked_metadata(metadata)
    return _class_for(interface)(Binding(client, prefix, timeout, checked))


@functools.lru_cache(maxsize=256)  # so that a stub for one call, with its own timeout, is cheap
def _class_for(interface: type) -> type[Stub]:
    methods = {name: _method(interface, name) for name in public_methods(interface)}
    if not methods:
        raise TypeError(f"{interface.__name__} has no public method")
    return type(f"{interface.__name__}Stub", (Stub,), methods)


def _method(interface: type, name: str) -> Callable[..., Any]:
    function = getattr(interface, name)
    try:
        returns = resolved(signature_of(function).return_annotation, function)
        items = streamed(returns)
        returns = returns if items is None else items.item
        unpacker_for(returns)
    except (TypeError, NameError) as error:
        raise TypeError(
            f"the return annotation of {interface.__name__}.{name} cannot be checked: {error}"
        ) from None

    def stream(self: Stub, /, *args: Any, **kwargs: Any) -> Any:
        client, prefix, timeout, metadata = self._binding
        return client.stream(
            prefix + name, *args, kwargs=kwargs, timeout=timeout, returns=returns, metadata=metadata
        )

    async def call(self: Stub, /, *args: Any, **kwargs: Any) -> Any:
        client, prefix, timeout, metadata = self._binding
        return await client.call(
            prefix + name, *args, kwargs=kwargs, timeout=timeout, returns=returns, metadata=metadata
        )

    method = stream if items is not None or style_of(function).is_generator else call
    method.__name__, method.__doc__ = name, function.__doc__
    return method
