"""aiordma runs on the model NIC, and a test can steer and watch it."""

import pytest
from model.snippets import on_model

pytestmark = pytest.mark.rdma_core


@pytest.mark.parametrize(
    "settings", [{}, {"gbps": 1}, {"personality": "mlx5-ib"}, {"personality": "siw"}], ids=str
)
def test_messages_arrive_whole_and_nothing_is_left(settings):
    snippet = """
        async with (
            aiordma.messages.listen("localhost", 0, busy_poll=0) as listener,
            aiordma.messages.connect("localhost", listener.port, busy_poll=0) as near,
            listener.accept() as far,
        ):
            for size in 1, 5000, 3_000_001:
                data = os.urandom(size)
                assert (await asyncio.gather(near.send(data), far.recv()))[1] == data
            assert model_nic.counters()["qps"] == 2
        live = "pds", "mrs", "cqs", "qps", "cm_ids", "pinned_bytes", "unacked_cq_events"
        while any(model_nic.counters()[name] for name in live):
            await asyncio.sleep(0)
    """
    on_model(snippet, **settings)


@pytest.mark.parametrize(("copy_limit", "copied"), [(0, 20_000), (8192, 8192)])
def test_a_write_between_two_devices_by_hand(copy_limit, copied):
    snippet = """
        async with aiordma.open_device("model0") as one, aiordma.open_device("model1") as other:
            a, b = await one.create_qp(), await other.create_qp()
            await a.connect(b.address)
            await b.connect(a.address)
            target = await other.alloc(20_000, access=aiordma.Access.REMOTE_WRITE)
            await a.write(b"x" * 20_000, target.remote)
            print(bytes(target.view).count(b"x"))
    """
    assert int(on_model(snippet, devices=2, gbps=100, copy_limit=copy_limit)) == copied


def test_the_log_has_arguments_and_threads():
    on_model("""
        import ctypes
        from model_nic.launch import LIBRARY

        async with aiordma.listen("localhost", 0):
            (bound,) = model_nic.calls("rdma_bind_addr")
            assert (bound.host, bound.port) == ("127.47.0.1", 0)

        os.environ["MLX5_SCATTER_TO_CQE"] = "0"
        async with aiordma.open_device() as device:
            await device.create_qp()
            assert model_nic.calls("ibv_create_qp")[-1].scatter_to_cqe == 0
            assert model_nic.calls("ibv_modify_qp")[0].pkey_index == 0

        model_nic.clear_calls()
        assert not model_nic.calls("ibv_create_qp")
        before, fork_init = model_nic.counters()["fork_inits"], ctypes.CDLL(LIBRARY).ibv_fork_init
        fork_init()
        await asyncio.to_thread(fork_init)
        assert [call.main_thread for call in model_nic.calls("ibv_fork_init")] == [True, False]
        assert model_nic.counters()["fork_inits"] == before + 2
    """)


def test_registering_fails_once_when_asked_and_beyond_the_limit():
    snippet = """
        async def can_alloc(nbytes):
            try:
                return bool(await device.alloc(nbytes))
            except aiordma.RdmaError:
                return False

        async with aiordma.open_device() as device:
            model_nic.fail("ibv_reg_mr", errno.EFAULT)
            print(await can_alloc(4096), await can_alloc(4096), await can_alloc(2 << 20))
    """
    assert on_model(snippet, max_pinned=1 << 20).split() == ["False", "True", "False"]


@pytest.mark.parametrize(
    ("block", "release"),
    [
        ("stack.enter_context(model_nic.held('rdma_create_event_channel'))", "stack.close()"),
        ("model_nic.configure(control_delay_ms=1e6)", "model_nic.configure(control_delay_ms=0)"),
    ],
    ids=["held", "delayed"],
)
def test_a_call_blocks_until_it_is_released(block, release):
    on_model(f"""
        import contextlib, ctypes

        stack = contextlib.ExitStack()
        {block}
        verb = ctypes.CDLL("librdmacm.so.1").rdma_create_event_channel
        call = asyncio.create_task(asyncio.to_thread(verb))
        while not model_nic.counters()["blocked_calls"]:
            assert not call.done()
            await asyncio.sleep(0)
        assert model_nic.counters()["cm_channels"] == 0
        {release}
        await call
        assert model_nic.counters()["cm_channels"] == 1
    """)


def test_the_helper_fails_with_its_snippet():
    with pytest.raises(AssertionError, match=r"(?s)await asyncio.sleep\(1 / 0\).*ZeroDivision"):
        on_model("await asyncio.sleep(1 / 0)")
    with pytest.raises(AssertionError, match="left open"):
        on_model("import warnings; warnings.warn('left open', ResourceWarning)")
