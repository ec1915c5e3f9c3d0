"""A set of registered tensors, and a peer's."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Protocol, Self

from .._core import Device, MemoryPath, RegionSet, domain_of, posting_directly
from .._drivers import Access
from .._engine import byte_view, gpu_memory_of
from .._errors import ClosedError
from .._pipe import Lendable
from ._description import Description, pack, parse
from ._layout import Layout, quoted
from ._plan import plan
from ._rails import Rails, bond_of, move


class Carrier(Protocol):
    """A QP, a message connection, or either end of an RPC connection."""

    def read_many(self, pairs: Any) -> Awaitable[None]: ...

    def write_many(self, pairs: Any) -> Awaitable[None]: ...


class Registration(NamedTuple):
    """What a `TensorSet` shares with its views."""

    regions: Sequence[RegionSet]  # one for each device
    read_only: str | None  # the name of a tensor that is, which makes the whole set so


class NamedTensors:
    """What both kinds of set have. A view copies no data, and views can be taken of views."""

    _layout: Layout

    @property
    def names(self) -> tuple[str, ...]:
        """The tensors' names, in order. Iterating gives these too."""
        return tuple(self._layout.names)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape, by name."""
        return self._by_name([form.shape for form in self._layout.forms])

    @property
    def dtypes(self) -> dict[str, str]:
        """Each tensor's dtype, such as `"bfloat16"`, by name."""
        return self._by_name([form.dtype for form in self._layout.forms])

    @property
    def nbytes(self) -> int:
        """The size of all the tensors' elements."""
        uses = Counter(self._layout.form_of)
        return sum(self._layout.forms[form].nbytes * count for form, count in uses.items())

    def subset(self, names: Iterable[str | int]) -> Self:
        """A view of those tensors. Raises `ValueError` for a name that the set lacks."""
        return self._view(self._layout.subset(names))

    def pages(self, numbers: Any, dim: int = 0) -> Self:
        """A view of those indices along `dim` of every tensor, in that order, as `index_select`.

        `numbers` is any sequence, array or tensor of integers, and is copied. Raises `ValueError`
        if one is negative or past the end, or a tensor has no such dimension.
        """
        return self._view(self._layout.pages(numbers, dim))

    def narrow(
        self, dim: int, start: int, length: int, *, names: Iterable[str | int] | None = None
    ) -> Self:
        """A view of `length` indices from `start` along `dim` of every tensor, as `torch.narrow`.

        With `names`, only those tensors are cut, and the others stay whole. Raises `ValueError` if
        the range, the dimension or a name does not exist.
        """
        return self._view(self._layout.narrow(dim, start, length, names))

    def __len__(self) -> int:
        return len(self._layout.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.names)

    def __contains__(self, name: object) -> bool:
        return name in self._layout.places

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} tensors, {self.nbytes} bytes>"

    def _by_name(self, by_form: list[Any]) -> dict[str, Any]:
        layout = self._layout
        return dict(zip(layout.names, map(by_form.__getitem__, layout.form_of), strict=True))

    def _view(self, layout: Layout) -> Self:
        raise NotImplementedError


class RemoteTensorSet(NamedTensors):
    """What a peer needs to reach a `TensorSet`: its names, dtypes, shapes, strides and keys.

    It is frozen and picklable, and travels as an RPC value or by `to_bytes`.
    """

    def __init__(self, description: Description) -> None:
        if not isinstance(description, Description):
            raise TypeError("get one from TensorSet.remote or RemoteTensorSet.from_bytes")
        self._description = description
        self._layout = description.layout

    def to_bytes(self) -> bytes:
        """Its description, in a versioned layout. Raises `ValueError` past 64 MiB."""
        return pack(self._description)

    @classmethod
    def from_bytes(cls, data: Any) -> Self:
        """The reverse of `to_bytes`. Raises `ValueError` for any other bytes."""
        return cls(parse(byte_view(data)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def _view(self, layout: Layout) -> Self:
        return type(self)(self._description._replace(layout=layout))


class TensorSet(NamedTensors, Lendable[RemoteTensorSet]):
    """Named tensors that the NIC may use where they are, from `register`.

    It closes as a `Region` does. A set and its views share one registration, so closing any of them
    closes all.
    """

    def __init__(self, registration: Registration, layout: Layout) -> None:
        self._registration = registration
        self._regions = registration.regions
        self._layout = layout

    @property
    def device(self) -> Device:
        """The device that it is registered on; of several, the first."""
        return self._regions[0].device

    @property
    def devices(self) -> tuple[Device, ...]:
        """All the devices that it is registered on."""
        return tuple([region.device for region in self._regions])

    @property
    def access(self) -> Access:
        """Who may touch it."""
        return self._regions[0].access

    @property
    def path(self) -> MemoryPath:
        """How the NIC reaches its CUDA tensors, as `Region.path`; of several NICs, the worst."""
        paths = [region.path for region in self._regions]
        return max(paths, key=("host", "dmabuf", "peermem", "staged").index)

    async def synchronize(self) -> None:
        """As `Region.synchronize`, for a set of CUDA tensors whose own `remote` a peer has."""
        self._check_open()
        await next(region for region in self._regions if not region.closed).synchronize()

    @property
    def remote(self) -> RemoteTensorSet:
        """The `RemoteTensorSet` to give to a peer for good. For one call, `lend` the set."""
        self._check_reachable()
        return RemoteTensorSet(Description(self._layout, self.access))

    async def pull(self, connection: Carrier | Rails, theirs: RemoteTensorSet) -> None:
        """Fill each tensor from the peer's tensor of the same name, with RDMA reads.

        `connection` is a QP, a message connection, either end of an RPC connection, or `Rails`.
        Cancelling waits until the NIC has stopped, as `QP.read` does. After an error or a
        cancellation, any part may have been moved.

        Raises:
            ValueError: The names, a dtype or a shape differ; the destination is read-only or
                expanded; or the peer's set lacks the access. Nothing was posted.
            LeaseEndedError: The peer has ended the lease on `theirs`. The connection goes on.
            ClosedError: The set or the connection is closed.
            PeerClosedError, ConnectionLostError, CompletionError: The connection has ended.
        """
        await self._move(connection, theirs, is_pull=True)

    async def push(self, connection: Carrier | Rails, theirs: RemoteTensorSet) -> None:
        """Copy each tensor to the peer's tensor of the same name, with RDMA writes.

        The peer has the bytes before any message, call or reply that is sent afterwards. Errors and
        cancellation are as for `pull`.
        """
        await self._move(connection, theirs, is_pull=False)

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return all(region.closed for region in self._regions)

    async def aclose(self) -> None:
        """Wait up to a second for transfers that use it, and unpin it. If cancelled, it aborts."""
        await self.__aexit__(None, None, None)

    def abort(self) -> None:
        """Unpin it at once, and abort the connections that are still using it."""
        for region in self._regions:
            region.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with ExitStack() as undo:
            undo.callback(self.abort)
            for region in self._regions:
                await region.__aexit__(kind, error, traceback)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TensorSet cannot be copied or pickled; give a peer its .remote")

    def _view(self, layout: Layout) -> Self:
        return type(self)(self._registration, layout)

    def _for_lease(self) -> tuple[Sequence[RegionSet], Callable[[bytes], RemoteTensorSet]]:
        self._check_reachable()
        layout, access = self._layout, self.access
        return self._regions, lambda lease: RemoteTensorSet(Description(layout, access, lease))

    def _check_reachable(self) -> None:
        self._check_open()
        for region in self._regions:
            if region.path == "staged" and not region.closed:
                gpu_memory_of(region).check_reachable()

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("the TensorSet is closed")

    async def _move(
        self, connection: Carrier | Rails, theirs: RemoteTensorSet, *, is_pull: bool
    ) -> None:
        layout, _, lease = description = self._checked(theirs, is_pull=is_pull)
        if isinstance(connection, Rails):
            bond = bond_of(connection)
            async with posting_directly(self._regions, is_pull=is_pull):
                await move(bond, self._regions, self._layout, description, is_pull=is_pull)
            return
        if len(self._regions) > 1 or len(layout.devices) > 1:
            raise ValueError(
                "a set that is registered on several devices moves only over rails. "
                "For one connection, register it on conn.device"
            )
        reactor = domain_of(self.device).runtime.reactor
        strided = await plan(
            reactor, self._regions[0], self._layout, layout, lease, is_pull=is_pull
        )
        await (connection.read_many(strided) if is_pull else connection.write_many(strided))

    def _checked(self, theirs: RemoteTensorSet, *, is_pull: bool) -> Description:
        if not isinstance(theirs, RemoteTensorSet):
            raise TypeError(
                f"the peer's side must be a RemoteTensorSet, not {type(theirs).__name__}"
            )
        domain_of(self.device).runtime.reactor.check()
        self._check_open()
        needs = Access.REMOTE_READ if is_pull else Access.REMOTE_WRITE
        description = theirs._description  # noqa: SLF001 (a plain name would be public)
        if needs not in description.access:
            raise ValueError(f"the peer must register its tensors with access=Access.{needs.name}")
        if is_pull and (name := self._registration.read_only) is not None:
            raise ValueError(
                f"{quoted(name)} is read-only or a copy, so nothing can be pulled into its set. "
                "Register the other tensors without it"
            )
        return description
