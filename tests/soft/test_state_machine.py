"""Random histories of posting, completing, cancelling and closing, under random quirks."""

import asyncio
from collections import Counter

import pytest
from helpers import ALL_ACCESS, open_fds
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from inside import driver_qp, nic_of

import aiordma
from aiordma import Status
from aiordma.testing import Faults, Quirk, connected_pair

pytestmark = pytest.mark.soft
SIDES = st.sampled_from([0, 1])
SURVIVABLE = [quirk for quirk in Quirk if quirk is not Quirk.FAILING_ARM]


@seed(20261225)
@settings(
    max_examples=150,
    stateful_step_count=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
class TwoQPs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.fds = open_fds()
        self.runner = asyncio.Runner()
        self.loop_errors = []
        self.runner.get_loop().set_exception_handler(lambda _, e: self.loop_errors.append(e))
        self.tasks = []
        self.endings = Counter()
        self.numbered = [0, 0]  # messages that each side has tried to send
        self.confirmed = [set(), set()]  # those whose send returned
        self.received = [[], []]
        self.is_disturbed = False
        self.device = None

    @initialize(
        quirks=st.sets(st.sampled_from(SURVIVABLE)),
        timing=st.none() | st.integers(0, 999),
        depth=st.sampled_from([1, 2, 5]),
        shared=st.booleans(),
        busy_poll=st.sampled_from([0, 1e-4]),
    )
    def connect(self, quirks, timing, depth, shared, busy_poll):
        async def make():
            self.device = await aiordma.open_device("soft")
            self.faults = Faults(self.device)
            self.faults.set_quirks(*quirks)
            if timing is not None:
                self.faults.vary_timing(timing)
            self.region = await self.device.alloc(4096, access=ALL_ACCESS)
            self.qps = await connected_pair(
                device=self.device,
                cq=await self.device.create_cq() if shared else None,
                send_depth=depth,
                recv_depth=depth,
                recv_size=8192,
                busy_poll=busy_poll,
                rnr_delay=0,
                ack_timeout=0.001,
                cancel_grace=100,
            )

        self.runner.run(make())

    def start(self, coroutine):
        task = self.runner.get_loop().create_task(coroutine)
        task.add_done_callback(lambda task: self.endings.update([task]))
        self.tasks.append(task)

    def is_alive(self, side):
        return driver_qp(self.qps[side]).qp_num in nic_of(self.device).qps

    @rule(
        side=SIDES, size=st.sampled_from([4, 3000, 8000]), kind=st.sampled_from([bytes, bytearray])
    )
    def send(self, side, size, kind):
        number = self.numbered[side]
        self.numbered[side] += 1

        async def send():
            await self.qps[side].send(kind(number.to_bytes(4) * (size // 4)))
            self.confirmed[side].add(number)

        self.start(send())

    async def take(self, side):
        data = await self.qps[side].recv()
        assert data == data[:4] * (len(data) // 4)
        self.received[side].append(int.from_bytes(data[:4]))

    @rule(side=SIDES)
    def receive(self, side):
        self.start(self.take(side))

    @rule(side=SIDES, count=st.integers(0, 12), read=st.booleans())
    def transfer(self, side, count, read):
        qp, pair = self.qps[side], (self.region[:8], self.region.remote[8:16])
        self.start((qp.read_many if read else qp.write_many)([pair] * count))

    @rule(count=st.integers(1, 6))
    def turn(self, count):
        for _ in range(count):
            self.runner.run(asyncio.sleep(0))

    @rule(side=SIDES, count=st.sampled_from([0, 1, 2, None]))
    def hold_or_release(self, side, count):
        if self.is_alive(side):
            self.faults.hold(self.qps[side])
            self.faults.release(self.qps[side], count)

    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        if running := [task for task in self.tasks if not task.done()]:
            running[index % len(running)].cancel()

    @rule(side=SIDES, how=st.sampled_from(["abort", "aclose", "fail", "cut", "arm", *[None] * 15]))
    def disturb(self, side, how):
        qp = self.qps[side]
        if how is None or not self.is_alive(side):
            return
        self.is_disturbed = True
        {
            "abort": qp.abort,
            "aclose": lambda: self.start(qp.aclose()),
            "fail": lambda: self.faults.fail(qp, Status.REM_OP_ERR),
            "cut": lambda: self.faults.cut(qp),
            "arm": lambda: self.faults.set_quirks(Quirk.FAILING_ARM),
        }[how]()

    @invariant()
    def messages_arrive_once_and_in_order(self):
        for numbers in self.received:
            assert numbers == sorted(set(numbers))

    async def finish(self):
        """With completions flowing and someone receiving, all else must end by itself."""

        async def receive_for_ever(side):
            while True:
                await self.take(side)

        for side in (0, 1):
            if self.is_alive(side):
                self.faults.release(self.qps[side])
        others = [task for task in self.tasks if task.get_coro().__name__ != "take"]
        self.start(receive_for_ever(0))
        self.start(receive_for_ever(1))
        if others:
            await asyncio.wait(others)
        if not self.is_disturbed:
            for side in (0, 1):
                while not self.confirmed[side] <= set(self.received[1 - side]):
                    await asyncio.sleep(0)
        nic, cqs = nic_of(self.device), [qp.cq for qp in self.qps]
        self.qps.abort()
        await asyncio.wait(self.tasks)
        assert self.region._uses == 0
        await self.device.aclose()
        assert nic.locked.used == 0
        assert all(cq.events_fetched == cq.events_acked for cq in cqs)
        assert not self.device._runtime.resources

    def teardown(self):
        with self.runner:
            if self.device is not None:
                self.runner.run(self.finish())
        assert [self.endings[task] for task in self.tasks] == [1] * len(self.tasks)
        expected = aiordma.RdmaError if self.is_disturbed else aiordma.ClosedError
        for task in self.tasks:
            assert task.cancelled() or isinstance(task.exception(), expected | None)
        self.messages_arrive_once_and_in_order()
        assert not self.loop_errors
        assert open_fds() == self.fds


TestTwoQPs = TwoQPs.TestCase
