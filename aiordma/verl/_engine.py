"""verl's `CheckpointEngine`, as a broadcast of one bucket after another.

The connections live on the loop thread of `aiordma.sync`. So a bucket travels while the worker's
own loop gathers or loads the next, and a long training step cannot starve a keepalive.
"""

import asyncio
import functools
import logging
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import msgspec
import torch
from verl.checkpoint_engine import base

from .. import tensors
from .._arguments import byte_count
from .._core import Device, QPSettings
from .._drivers import Access
from .._errors import UnsupportedError
from .._pipe import MessageSettings
from ..ray._hosts import node_address, open_on_node
from ..sync._thread import block_on, submit
from ._buckets import Contents, Unpacker

logger = logging.getLogger("aiordma")

WORKER_NAME = "rollout worker {}"

Weight = tuple[str, torch.Tensor]


class Bucket(NamedTuple):
    memory: torch.Tensor
    registered: tensors.TensorSet


@base.CheckpointEngineRegistry.register("aiordma")
class CheckpointEngine(base.CheckpointEngine):
    """Sends the master trainer's weights to every rollout worker, through a relaying broadcast.

    Args:
        bucket_size: The bytes sent at a time. During an update, each end holds two buckets.
        is_master: Whether this is the trainer that sends.
        device: Where the buckets are, and the weights arrive. By default `cuda`, if there is one.
        nic: The NIC's name. By default `AIORDMA_DEVICE`, or the one that suits the node's address.
        relay_keepalive: As for `tensors.connect_broadcast`.
        **options: See `ConnectionOptions`, but for `secret`: each update has its own.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        device: str | None = None,
        nic: str | None = None,
        relay_keepalive: float = 5.0,
        **options: Any,
    ) -> None:
        if "secret" in options:
            raise TypeError("there is no secret to give: each update has its own")
        QPSettings.of(MessageSettings(options).qp)  # so that a mistake shows before any training
        self.bucket_size = byte_count("bucket_size", bucket_size, 1)
        self.is_master = is_master
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._nic, self._relay_keepalive = nic, relay_keepalive
        self._options = {"busy_poll": 0, **options}  # spinning would take the GIL from the worker
        self._open = AsyncExitStack()
        self._sender: tensors.BroadcastSender | None = None
        self._receiver: tensors.BroadcastReceiver | None = None
        self._buckets: list[Bucket] = []
        self._workers: set[str] = set()

    def prepare(self) -> dict[str, Any]:
        """On the master, start listening, and return how to join."""
        self.finalize()  # verl does not, after an update that failed
        if not self.is_master:
            return {}
        node, secret = node_address(), secrets.token_bytes(32)

        async def listen() -> tensors.BroadcastSender:
            device, host = await open_on_node(self._nic, node)
            await self._open.enter_async_context(device)
            return await self._open.enter_async_context(
                tensors.listen_broadcast(host, 0, device=device, secret=secret, **self._options)
            )

        sender = self._sender = block_on(listen)
        self._make_buckets(sender.device)
        return {"host": sender.host, "port": sender.port, "secret": secret}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Tell each rollout worker where the master is. Raises `ValueError` unless there is one."""
        masters = [one for one in metadata[:actor_wg_world_size] if one]
        if len(masters) != 1:
            raise ValueError(f"one trainer must have is_master=True, not {len(masters)}")
        return (
            {"workers": [rollout_world_size] * actor_wg_world_size},
            {"rank": list(range(rollout_world_size)), "master": masters * rollout_world_size},
        )

    def init_process_group(
        self, *, workers: int = 0, rank: int = 0, master: dict[str, Any] | None = None
    ) -> None:
        """On a rollout worker, join the master. Raises `ConnectError` if that fails."""
        if master is None:
            self._workers = set(map(WORKER_NAME.format, range(workers)))
            return

        async def join() -> tensors.BroadcastReceiver:
            joining = tensors.connect_broadcast(
                **master,
                name=WORKER_NAME.format(rank),
                device=self._nic,
                relay_keepalive=self._relay_keepalive,
                **self._options,
            )
            return await self._open.enter_async_context(joining)

        receiver = self._receiver = block_on(join)
        self._make_buckets(receiver.device)

    def finalize(self) -> None:
        """Close the connections, and free the buckets."""
        self._sender = self._receiver = None
        self._buckets = []
        block_on(self._open.aclose)

    async def send_weights(
        self, weights: Iterable[Weight] | AsyncIterable[Weight], global_steps: int | None = None
    ) -> dict[str, int]:
        """Send them all, and return a metric of how many workers were lost, which is no error.

        If this raises or is cancelled, so does each worker's `receive_weights`.
        """
        if not self.is_master:
            async for _ in _each(weights):  # making each may be a collective of all the trainers
                pass
            return {}
        if (sender := self._sender) is None:
            raise RuntimeError("call prepare and init_process_group before send_weights")
        lost: dict[str, str] = {}

        async def send(bucket: Bucket, contents: Contents) -> None:
            used = bucket.registered.narrow(0, 0, contents.nbytes)
            result = await sender.send(used, note=msgspec.msgpack.encode(contents))
            for name in self._workers.difference(result.received, lost):
                lost[name] = result.failed.get(name, "it has gone")
                logger.warning("%s did not get the weights: %r", name, lost[name])

        sending: asyncio.Future[None] | None = None
        try:
            async for bucket, contents in self._filled_buckets(weights):
                self._wait_for_gpu()
                if sending is not None:
                    await sending
                sending = asyncio.wrap_future(submit(functools.partial(send, bucket, contents)))
            assert sending is not None
            await sending
        except BaseException:
            if sending is not None:
                sending.cancel()
            submit(functools.partial(_abort, sender))
            raise
        return {"checkpoint_engine/lost_workers": len(lost)}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Weight]:
        """Yield each name and weight. Most are views of a bucket, so copy each before the next.

        A worker that stops early leaves the update, and the others go on.

        Raises:
            ConnectionLostError: The master has failed, or is lost.
        """
        if (receiver := self._receiver) is None:
            raise RuntimeError("call prepare and init_process_group before receive_weights")

        async def receive(bucket: Bucket) -> Contents:
            contents = msgspec.msgpack.decode((await receiver.next_offer()).note, type=Contents)
            if contents.nbytes > self.bucket_size:
                raise ValueError("the trainer's bucket_size is larger than this worker's")
            await receiver.recv(bucket.registered.narrow(0, 0, contents.nbytes))
            return contents

        def start(bucket: Bucket) -> asyncio.Future[Contents]:
            self._wait_for_gpu()  # the caller's copies from it
            return asyncio.wrap_future(submit(functools.partial(receive, bucket)))

        unpacker, (bucket, spare) = Unpacker(self.device), self._buckets
        receiving = start(bucket)
        try:
            while True:
                contents = await receiving
                if not contents.is_last:
                    receiving = start(spare)
                for weight in unpacker.weights(bucket.memory, contents):
                    yield weight
                if contents.is_last:
                    return
                bucket, spare = spare, bucket
        except BaseException:
            receiving.cancel()
            submit(functools.partial(_abort, receiver))
            raise

    async def _filled_buckets(
        self, weights: Iterable[Weight] | AsyncIterable[Weight]
    ) -> AsyncIterator[tuple[Bucket, Contents]]:
        """Each in turn. On resuming, the one before the last that was given must be free."""
        (bucket, spare), contents = self._buckets, Contents()
        async for name, weight in _each(weights):
            weight, start = weight.detach().contiguous(), 0
            while (stop := contents.put(bucket.memory, name, weight, start)) != weight.nbytes:
                yield bucket, contents
                bucket, spare, contents = spare, bucket, Contents()
                start = start if stop is None else stop
        contents.is_last = True
        yield bucket, contents

    def _make_buckets(self, device: Device) -> None:
        async def register(memory: torch.Tensor) -> Bucket:
            is_iwarp = device.capabilities.transport == "iwarp" and not self.is_master
            access = Access.REMOTE_READ | (Access.REMOTE_WRITE if is_iwarp else Access(0))
            async with AsyncExitStack() as undo:
                registered = await undo.enter_async_context(
                    tensors.register(device, [memory], access=access)
                )
                registered.remote.to_bytes()
                self._open.push_async_exit(undo.pop_all())
            return Bucket(memory, registered)

        def make(**where: Any) -> Bucket:
            memory = torch.empty(self.bucket_size, dtype=torch.uint8, **where)
            bucket: Bucket = block_on(lambda: register(memory))
            return bucket

        try:
            self._buckets = [make(device=self.device) for _ in range(2)]
        except UnsupportedError:  # the NIC cannot reach this GPU's memory
            self._buckets = [make(device="cpu", pin_memory=True) for _ in range(2)]

    def _wait_for_gpu(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


async def _each(weights: Iterable[Weight] | AsyncIterable[Weight]) -> AsyncIterator[Weight]:
    if isinstance(weights, AsyncIterable):
        async for weight in weights:
            yield weight
    else:
        for weight in weights:
            yield weight


async def _abort(end: tensors.BroadcastSender | tensors.BroadcastReceiver) -> None:
    end.abort()
