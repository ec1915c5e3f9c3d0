"""Ray's `TensorTransportManager`. Ray's threads call it, and it passes their work to the loop."""

import asyncio
import secrets
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Unpack

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt import util
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from .._arguments import time_limit
from .._core import QPSettings
from .._errors import RdmaError, UnsupportedError
from .._pipe import ConnectionOptions, MessageSettings
from ..sync._thread import block_on, submit
from ._exchange import Exchange, Source, Stats
from ._hosts import node_address
from ._tensors import Form, dense, form_of, on_host, wait_for_gpus

NAME = "aiordma"
DEFAULTS = {"busy_poll": 0}  # a spinning loop would take the GIL from the actor's own work
REMEMBERED_ABORTS = 4096


@dataclass
class Metadata(TensorTransportMetadata):
    forms: list[Form] = field(default_factory=list)
    source: Source | None = None  # None if there are no tensors


@dataclass
class Transfer(CommunicatorMetadata):
    """An object may go to one actor several times, and an abort is for one of them."""

    id: bytes = field(default_factory=lambda: secrets.token_bytes(16))


@dataclass
class Fetch(FetchRequest):
    """`running` is the transfer into `tensors`, if that was started without waiting."""

    metadata: Metadata
    transfer: Transfer
    running: Future[None] | None = None

    def __del__(self) -> None:
        if self.running is not None:
            self.running.cancel()


class Transport(TensorTransportManager):
    options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self) -> None:
        self.exchange = Exchange({**DEFAULTS, **self.options})
        # These two belong to the loop.
        self._running: dict[bytes, asyncio.Timeout] = {}
        self._aborted: deque[bytes] = deque(maxlen=REMEMBERED_ABORTS)

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> Transfer:
        return Transfer()

    # The source's side.

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Metadata:
        if not rdt_object:
            return Metadata(tensor_meta=[])
        values = list(map(dense, rdt_object))
        forms, node = list(map(form_of, values)), node_address()
        wait_for_gpus(values)
        try:
            source = block_on(lambda: self.exchange.publish(obj_id, values, node))
        except UnsupportedError:  # the NIC cannot reach this GPU's memory
            values = on_host(values)
            source = block_on(lambda: self.exchange.publish(obj_id, values, node))
        return Metadata(
            tensor_meta=[(form.shape, form.dtype) for form in forms],
            tensor_device=forms[0].device,
            forms=forms,
            source=source,
        )

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        if tensors:
            block_on(lambda: self.exchange.withdraw(obj_id))

    def send_multiple_tensors(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the transport is one-sided: the receiver reads")

    # The reader's side.

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(
                obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
            )
        )

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> Fetch:
        metadata, transfer = tensor_transport_metadata, communicator_metadata
        if target_buffers is not None:
            # Ray may never wait for this fetch, and the caller's memory must not change after
            # `ray.get` has raised. So only the wait starts it.
            return Fetch(obj_id, target_buffers, metadata, transfer)
        tensors = [form.empty() for form in metadata.forms]
        fetch = Fetch(obj_id, tensors, metadata, transfer)
        if not any(tensor.is_cuda for tensor in tensors):
            fetch.running = submit(lambda: self._read(obj_id, metadata, transfer, tensors))
        return fetch

    def wait_fetch_complete(self, fetch_request: Any, timeout: float = -1) -> list[Any]:
        fetch: Fetch = fetch_request
        seconds = None if timeout < 0 else timeout
        if fetch.running is None:
            self._fill(fetch, seconds)
        else:
            try:
                fetch.running.result(seconds)
            finally:
                fetch.running.cancel()
        return list(fetch.tensors)

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        async def abort() -> None:
            self._aborted.append(communicator_metadata.id)  # it may not have begun
            if (limit := self._running.pop(communicator_metadata.id, None)) is not None:
                limit.reschedule(0)

        block_on(abort)

    def _fill(self, fetch: Fetch, seconds: float | None) -> None:
        """Read into the tensors; or where the NIC cannot, into others, and copy from those."""

        async def read() -> None:
            async with asyncio.timeout(seconds):
                await self._read(fetch.obj_id, fetch.metadata, fetch.transfer, places)

        targets = list(zip(fetch.metadata.forms, fetch.tensors, strict=True))
        places = [one if form.fits(one) else form.empty(one.device) for form, one in targets]
        wait_for_gpus(places)
        try:
            block_on(read)
        except UnsupportedError:
            places = [
                form.empty("cpu") if place.is_cuda else place
                for (form, _), place in zip(targets, places, strict=True)
            ]
            block_on(read)
        for place, tensor in zip(places, fetch.tensors, strict=True):
            if place is not tensor:
                tensor.detach().copy_(place)
        wait_for_gpus(fetch.tensors)

    async def _read(
        self, obj_id: str, metadata: Metadata, transfer: Transfer, places: list[torch.Tensor]
    ) -> None:
        if (source := metadata.source) is None:
            return
        failed = f"aiordma could not read object {obj_id} from {source.host} port {source.port}"
        try:
            async with asyncio.timeout(None) as self._running[transfer.id]:
                if transfer.id in self._aborted:
                    raise TimeoutError
                await self.exchange.fetch(source, obj_id, places)
        except TimeoutError:
            raise RayDirectTransportError(
                f"{failed}: Ray aborted the transfer. If it was only slow, raise "
                "RAY_rdt_fetch_fail_timeout_milliseconds."
            ) from None
        except UnsupportedError:
            raise
        except RdmaError as error:
            hint = " The source actor may have died." if isinstance(error, ConnectionError) else ""
            raise RayDirectTransportError(f"{failed}: {str(error).rstrip('.')}.{hint}") from error
        finally:
            self._running.pop(transfer.id, None)


_registering = threading.Lock()


def register(
    *,
    device: str | None = None,
    connect_timeout: float | None = None,
    **options: Unpack[ConnectionOptions],
) -> None:
    """Add the tensor transport `"aiordma"` to Ray, for torch's tensors on the CPU or on CUDA.

    Call it before defining the actors that use it, in the process that makes them. Ray passes it on
    to them in the background, with these options; one that calls `ray.put` or `ray.get` itself
    should also call this in its `__init__`. Calling it again does nothing.

    Args:
        device: The NIC's name on every node. By default `AIORDMA_DEVICE` there, or the NIC that has
            the node's address, or the first.
        connect_timeout: Seconds for connecting to a source (10).
        **options: See `ConnectionOptions`, but for `secret`: each process makes its own.

    Raises:
        TypeError, ValueError: An option is wrong, or differs from an earlier call's.
    """
    if not isinstance(device, str | None):
        raise TypeError(f"device must be a NIC's name, not {type(device).__name__}")
    if "secret" in options:
        raise TypeError("there is no secret to give: each process makes its own")
    QPSettings.of(MessageSettings(options).qp)
    given: dict[str, Any] = dict(options)
    if device is not None:
        given["device"] = device
    if connect_timeout is not None:
        given["connect_timeout"] = time_limit("connect_timeout", connect_timeout)
    with _registering:
        if (known := util.transport_manager_info.get(NAME.upper())) is None:
            # Ray sends the class to each actor. It cannot import this one, so it sends it whole.
            with_options = type("AiordmaTransport", (Transport,), {"options": given})
            register_tensor_transport(NAME, ["cpu", "cuda"], with_options, torch.Tensor)
        elif given and given != (first := getattr(known.transport_manager_class, "options", None)):
            raise ValueError(f"the transport is registered already, with the options {first}")


def stats() -> Stats:
    """The transport's counters in this process. Raises `ValueError` before `register`."""
    transport = util.get_tensor_transport_manager(NAME.upper())
    assert isinstance(transport, Transport)

    async def read() -> Stats:
        return transport.exchange.stats()

    found: Stats = block_on(read)
    return found
