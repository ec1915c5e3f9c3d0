"""Which thread makes the verbs that block, and what happens when they hang or fail."""

import pytest
from model.snippets import on_model

pytestmark = pytest.mark.rdma_core

NOTHING_IS_LEFT = """
        from aiordma._runtime import finish_destroying
        finish_destroying(hanging=True)
        left = model_nic.counters()
        kinds = "contexts pds mrs comp_channels cqs qps cm_channels cm_ids".split()
        assert not any(left[kind] for kind in kinds), left
"""


@pytest.mark.parametrize("personality", ["mlx5-roce", "irdma-iwarp"])
def test_the_loop_makes_no_control_call(personality):
    snippet = """
        async def fill(target: aiordma.RemoteRegion):
            await aiordma.rpc.current_connection().write(b"filled", target)

        server = aiordma.rpc.Server()
        server.method(fill)
        async with (
            aiordma.open_device() as device,
            device.create_cq() as cq,
            device.alloc(6, access=aiordma.Access.REMOTE_WRITE) as shared,
            server.listen("localhost", 0, device=device) as listener,
        ):
            for how in "aclose", "aclose", "abort":
                client = await aiordma.rpc.connect("localhost", listener.port)
                ended = asyncio.Event()
                listener.connections[0].on_close(ended.set)
                if how == "abort":
                    client.abort()
                else:
                    region = await client.device.alloc(6, access=aiordma.Access.REMOTE_WRITE)
                    await client.call("fill", region.remote)
                    await client.aclose()
                await ended.wait()
            async with aiordma.testing.connected_pair(cq=cq) as (a, b):
                await a.aclose()
                await asyncio.gather(b.recv(), return_exceptions=True)
        on_loop = [call.verb for call in model_nic.calls() if call.control and call.main_thread]
        assert not on_loop, on_loop
    """
    on_model(snippet + NOTHING_IS_LEFT, personality)


def test_abort_returns_only_when_the_nic_cannot_reach_the_users_memory():
    snippet = """
        for exposure in "a receive", "a region":
            async with aiordma.testing.connected_pair(recv_size=None) as (a, b):
                if exposure == "a receive":
                    a.post_recv(bytearray(10))
                else:
                    await a.device.alloc(10, access=aiordma.Access.REMOTE_WRITE)
                model_nic.configure(control_delay_ms=20)
                a.abort()
                assert model_nic.counters()["qps"] == 1, exposure
                model_nic.configure(control_delay_ms=0)
    """
    on_model(snippet + NOTHING_IS_LEFT)


def test_a_connect_that_hangs_is_cancelled_at_once_and_holds_up_nobody():
    snippet = """
        async with aiordma.open_device() as device:
            hanging = [
                asyncio.create_task(aiordma.connect("localhost", 7, device=device))
                for _ in range(10)
            ]
            while model_nic.counters()["blocked_calls"] < len(hanging):
                await asyncio.sleep(0)
            for task in hanging:
                task.cancel()
            await asyncio.wait(hanging)
            async with aiordma.testing.connected_pair(device=device) as (a, b):
                await a.send(b"through")
                assert await b.recv() == b"through"
        assert model_nic.counters()["blocked_calls"] == len(hanging)
        model_nic.configure(hang_seconds=0)
    """
    on_model(snippet + NOTHING_IS_LEFT, "irdma-iwarp", hang_port=7, hang_seconds=1000)


@pytest.mark.parametrize(
    "verb", ["ibv_alloc_pd", "ibv_create_cq", "ibv_reg_mr", "ibv_create_qp", "rdma_create_id"]
)
def test_closing_everything_while_a_worker_is_in_a_verb_leaves_nothing(verb):
    snippet = f"""
        device = await aiordma.open_device()
        listener = await aiordma.listen("localhost", 0, device=device)
        with model_nic.held("{verb}"):
            tasks = [
                asyncio.create_task(opening)
                for opening in (
                    aiordma.connect("localhost", listener.port),
                    aiordma.connect("localhost", listener.port, device=device),
                    device.alloc(100),
                    device.create_qp(),
                )
            ]
            while not model_nic.counters()["blocked_calls"]:
                await asyncio.sleep(0)
            device.abort()
            tasks[0].cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                assert isinstance(outcome, aiordma.RdmaError), repr(outcome)
            elif not isinstance(outcome, asyncio.CancelledError):
                assert outcome.closed
        await asyncio.gather(*asyncio.all_tasks() - {{asyncio.current_task()}})
    """
    on_model(snippet + NOTHING_IS_LEFT)


def test_memory_that_is_being_given_back_is_waited_for():
    snippet = """
        async with aiordma.open_device() as device:
            qp = await device.create_qp()
            model_nic.configure(control_delay_ms=20)
            qp.abort()
            await (await device.alloc("192k")).aclose()
    """
    on_model(snippet + NOTHING_IS_LEFT, max_pinned=200 << 10)


@pytest.mark.parametrize("verb", ["ibv_dereg_mr", "ibv_destroy_qp", None])
def test_memory_is_never_freed_if_the_nic_may_still_have_it(verb):
    snippet = f"""
        import gc, weakref
        class Buffer(bytearray): ...

        async with aiordma.testing.connected_pair(recv_size=None) as (a, b):
            posted, registered = Buffer(10), Buffer(10)
            alive = weakref.ref(posted), weakref.ref(registered)
            region = await a.device.register(registered)
            a.post_recv(posted), a.post_recv(region)
            if {verb!r}:
                model_nic.fail({verb!r}, errno.EBUSY, 10)
            a.abort()
        del a, b, region, posted, registered
        gc.collect()
        print([one() is not None for one in alive])
    """
    assert on_model(snippet, stderr_ok=True).strip() == str([verb is not None] * 2)


def test_every_event_is_acknowledged_by_the_devices_own_count():
    snippet = """
        async with aiordma.testing.connected_pair(busy_poll=0) as (a, b):
            for _ in range(20):
                await asyncio.gather(b.recv(), a.send(b"x"))
            assert b.cq.events_fetched == b.cq.events_acked > 0
            assert model_nic.counters()["unacked_cq_events"] == 0
    """
    on_model(snippet + NOTHING_IS_LEFT)


def test_a_cq_with_an_unacknowledged_event_is_reported_and_not_waited_for():
    snippet = """
        import logging
        from aiordma._core import domain_of

        logging.basicConfig(stream=sys.stdout)
        async with aiordma.open_device() as device, device.create_cq() as cq:
            a, b = await aiordma.testing.connected_pair(cq=cq, busy_poll=0)
            await asyncio.sleep(0)
            a.post_send(b"x")
            assert domain_of(device).adapter.channel.get_event()  # behind the engine's back
            assert cq.events_fetched - cq.events_acked == 1
            assert model_nic.counters()["unacked_cq_events"] == 1
            a.abort(), b.abort()
    """
    assert "destroy a CQ: [Errno 16] 1 of its events are not acknowledged" in on_model(snippet)


def test_other_threads_run_during_each_control_verb():
    snippet = """
        import threading, time

        async def session():
            async with aiordma.listen("localhost", 0, on_request=lambda _: False) as listener:
                await asyncio.gather(
                    aiordma.connect("localhost", listener.port), return_exceptions=True
                )
            async with aiordma.testing.connected_pair():
                pass

        def start_session():
            thread = threading.Thread(target=lambda: asyncio.run(session()))
            thread.start()
            return thread

        from aiordma._runtime import finish_destroying
        for _ in range(2):  # the first also makes the calls that a process makes only once
            model_nic.clear_calls()
            start_session().join()
            finish_destroying(hanging=True)
        for verb in sorted({call.verb for call in model_nic.calls() if call.control}):
            print(verb, flush=True)
            with model_nic.held(verb):  # if the verb keeps the GIL, this block never ends
                thread = start_session()
                while not model_nic.counters()["blocked_calls"]:
                    time.sleep(0)
            thread.join()
            finish_destroying(hanging=True)
    """
    verbs = on_model(snippet).split()
    assert {"ibv_modify_qp", "ibv_destroy_qp", "ibv_dereg_mr", "rdma_destroy_id"} <= set(verbs)


def test_a_client_that_gives_up_while_it_is_being_accepted_is_no_fault_of_the_server():
    snippet = """
        async def until(name, count):
            while model_nic.counters()[name] != count:
                await asyncio.sleep(0)

        async with aiordma.listen("localhost", 0) as listener:
            with model_nic.held("rdma_accept"):
                connecting = asyncio.create_task(aiordma.connect("localhost", listener.port))
                await until("blocked_calls", 1)
                # So the accept fails before the loop has read the event that says why.
                fd = listener._listener._ids[0].dispatcher.channel.target.fd
                asyncio.get_running_loop().remove_reader(fd)
                connecting.cancel()
                await until("cm_ids", 2)
            await until("qps", 0)
    """
    on_model(snippet)  # which fails if anything is logged
