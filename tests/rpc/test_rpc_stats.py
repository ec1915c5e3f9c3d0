"""Counters, and the Prometheus and OpenTelemetry extras.

Their libraries are imported by the tests that use them, as that is slow in the lab.
"""

import math
import pickle
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest
from helpers import until

from aiordma import RdmaError, messages, rpc
from aiordma.rpc import _counters, _exporting, _stats

pytestmark = pytest.mark.anyio


async def echo(value):
    return value


async def fail(code=None):
    raise KeyError if code is None else rpc.Error(code)


async def hang():
    await anyio.sleep_forever()


async def numbers(stop):
    for number in range(stop):
        yield number


def outcomes_of(source):
    return {name: stats.outcomes for name, stats in source.stats().methods.items()}


@pytest.mark.soft
async def test_calls_are_counted_by_method_and_outcome(serve):
    async def call(*args, **options):
        with suppress(RdmaError, TimeoutError):
            await client.call(*args, **options)

    on = {"count_calls": True}
    async with serve(echo, fail, hang, numbers, client=on, **on) as (client, listener):
        for args in ("echo", 1), ("echo",), ("fail",), ("fail", "gone"), ("nothing",):
            await call(*args)
        await call("echo", 1, timeout=500)
        assert len([item async for item in client.stream("numbers", 3)]) == 3
        async with client.stream("numbers", 100) as items:
            await anext(items)
        await call("hang", timeout=0.06)
        await until(lambda: not listener.stats().open_calls and not client.stats().open_calls)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, "hang")
            await until(lambda: listener.stats().open_calls == client.stats().open_calls == 1)
            listener.connections[0].abort()
        await until(lambda: not listener.stats().open_calls)
    both = {
        "echo": {"ok": 2, "refused": 1},
        "fail": {"error": 1, "error:gone": 1},
        "numbers": {"ok": 1, "cancelled": 1},
    }
    hung = {"timeout": 1, "lost": 1}
    assert outcomes_of(client) == both | {"nothing": {"refused": 1}, "hang": hung}
    at_server = outcomes_of(listener)
    assert at_server.pop("hang") in (hung, {"cancelled": 1, "lost": 1})  # whichever end was first
    assert at_server == both | {"(other)": {"refused": 1}}
    stats = pickle.loads(pickle.dumps(client.stats())).methods["hang"]
    assert stats.calls == stats.latency[math.inf] == 2
    assert stats.latency[0.05] <= 1
    assert 0.05 < stats.quantile(1) <= 2.5 * stats.seconds


@pytest.mark.soft
@pytest.mark.one_loop
async def test_totals_outlast_their_connections(serve):
    async with serve(echo, client={"reconnect": True}) as (client, listener):
        for _ in range(3):
            for connection in listener.connections:
                connection.abort()
            await until(lambda: not client.connected)
            await client.call("echo", bytes(1000))
        for stats in client.stats(), listener.stats():
            assert isinstance(stats, messages.ConnectionStats)
            assert (stats.connections, stats.connections_made, stats.methods) == (1, 4, {})
            assert 3000 < stats.bytes_sent < 3200
            assert stats.pinned_bytes
    assert (listener.stats().connections, listener.stats().pinned_bytes) == (0, 0)
    assert listener.stats().bytes_received == client.stats().bytes_sent


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.needs("shared_receive_queues", "rnr_retries")
async def test_a_listener_counts_the_memory_that_its_clients_share(serve, rdma_device, monkeypatch):
    monkeypatch.setattr("aiordma._core.qp_pool.UNPOOLED", 0)
    async with serve(echo, device=rdma_device) as (_, listener):
        own = listener.connections[0].stats().pinned_bytes
        assert listener.stats().pinned_bytes > own + (128 << 10)


def test_names_and_codes_cannot_grow_without_limit():
    counters = _counters.Counters()
    for number in range(2000):
        counters.count(f"method {number}", "ok", 0)
        counters.count("method 0", f"error:{number}", 0)
    assert len(counters.tallies) == 1025
    assert counters.tallies["(other)"].outcomes == {"ok": 976}
    assert counters.tallies["method 0"].outcomes["error"] == 2000 - 63


@pytest.fixture
def faulty_port(rdma_device, tmp_path, monkeypatch):
    files = {
        "counters/symbol_error": "3\n",
        "counters/port_xmit_data": "900\n",
        "counters/link_downed": "N/A (no PMA)\n",
        "hw_counters/out_of_buffer": "5\n",
    }
    for name, text in files.items():
        (path := tmp_path / rdma_device.name / "ports/1" / name).parent.mkdir(0o700, True, True)
        path.write_text(text)
    monkeypatch.setattr(_stats, "_SYSFS", tmp_path)


@pytest.mark.verbs
@pytest.mark.one_loop
async def test_the_kernels_port_counters(serve, rdma_device):
    async with serve() as (client, _):
        errors = client.stats().port_errors()[rdma_device.name, 1]
    if Path(f"/sys/class/infiniband/{rdma_device.name}/ports/1/hw_counters").exists():  # not siw
        assert errors["retry_exceeded_err"] >= 0
    assert "sent_pkts" not in errors


@pytest.mark.soft
async def test_prometheus_scrapes_from_any_thread(serve, rdma_device, faulty_port, monkeypatch):
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.parser import text_string_to_metric_families

    from aiordma.rpc import prometheus

    def scrape():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = [sample for family in families for sample in family.samples]
        return {(one.name, *one.labels.values()): one.value for one in samples}

    registry, odd = CollectorRegistry(), 'a"} 1\nfake 2'
    monkeypatch.setattr(_exporting, "PATIENCE_SECONDS", 200)
    async with (
        serve(echo, fail) as (client, listener),
        rpc.connect(listener.host, listener.port) as second,
    ):
        prometheus.export(listener, name="store", registry=registry)
        for one in client, second:
            prometheus.export(one, registry=registry)
        with pytest.raises(ValueError, match="already"):
            prometheus.export(client, registry=registry)
        await client.call("echo", 1)
        with pytest.raises(rpc.RemoteError):
            await second.call("fail", odd)
        address = f"127.0.0.1:{listener.port}"
        expected = {
            ("aiordma_rpc_server_connections", "store"): 2,
            ("aiordma_rpc_server_calls_total", "echo", "store", "ok"): 1,
            ("aiordma_rpc_server_call_duration_seconds_bucket", "+Inf", "fail", "store"): 1,
            ("aiordma_rpc_client_calls_total", "fail", f"{address}#2", f"error:{odd}"): 1,
            ("aiordma_rpc_client_bytes_sent_total", address): client.stats().bytes_sent,
            ("aiordma_port_errors_total", "symbol_error", rdma_device.name, "1"): 3,
        }
        assert expected.items() <= (await anyio.to_thread.run_sync(scrape)).items()
        assert expected.items() <= scrape().items()

        monkeypatch.setattr(_exporting, "PATIENCE_SECONDS", 0)
        scraped = {}
        (thread := threading.Thread(target=lambda: scraped.update(scrape()))).start()
        thread.join()  # which blocks the loop, so it gets the last figures
        assert expected.items() <= scraped.items()
        assert client.stats().port_errors() == {
            (rdma_device.name, 1): {"symbol_error": 3, "out_of_buffer": 5}
        }
    assert not scrape()


@pytest.fixture
def spans():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    exporter.provider = TracerProvider(shutdown_on_exit=False)
    exporter.provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter


@pytest.mark.soft
async def test_a_trace_crosses_nested_calls_and_streams(serve, spans, faulty_port):
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from aiordma.rpc import opentelemetry

    async def outer():
        assert [item async for item in client.stream("numbers", 1)] == [0]
        with suppress(rpc.RemoteError):
            await client.call("fail", "gone")
        raise KeyError

    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    providers = {"tracer_provider": spans.provider, "meter_provider": meters}
    async with serve(
        outer,
        numbers,
        fail,
        interceptors=[opentelemetry.server_interceptor(**providers)],
        client={"interceptors": [opentelemetry.client_interceptor(**providers)]},
    ) as (client, listener):
        opentelemetry.export(listener, name="store", meter_provider=meters)
        with pytest.raises(rpc.RemoteError, match="KeyError"):
            await client.call("outer")
        data = reader.get_metrics_data().resource_metrics[0].scope_metrics[0]

    names = {
        one.context.span_id: f"{one.kind.name} {one.name}" for one in spans.get_finished_spans()
    }
    assert {
        names[one.context.span_id]: (one.parent and names[one.parent.span_id], one.status.is_ok)
        for one in spans.get_finished_spans()
    } == {
        "CLIENT outer": (None, False),
        "SERVER outer": ("CLIENT outer", False),
        "CLIENT numbers": ("SERVER outer", True),
        "SERVER numbers": ("CLIENT numbers", True),
        "CLIENT fail": ("SERVER outer", False),
        "SERVER fail": ("CLIENT fail", True),
    }
    points = {metric.name: metric.data.data_points for metric in data.metrics}
    assert [one.count for one in points["rpc.client.call.duration"]] == [1, 1, 1]
    assert [one.value for one in points["aiordma.rpc.server.connections"]] == [1]
    assert {one.value for one in points["aiordma.port.errors"]} == {3, 5}
    outcomes = {one.attributes["outcome"] for one in points["aiordma.rpc.server.calls"]}
    assert outcomes == {"ok", "error", "error:gone"}


@pytest.mark.soft
@pytest.mark.one_loop
async def test_tracing_does_not_fail_a_call_to_a_released_server(serve, spans, as_released):
    from aiordma.rpc import opentelemetry

    tracing = opentelemetry.client_interceptor(tracer_provider=spans.provider)
    async with serve(echo, client={"interceptors": [tracing]}) as (client, _):
        assert await client.call("echo", 1) == 1
    assert len(spans.get_finished_spans()) == 1
