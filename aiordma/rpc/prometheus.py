"""RPC's stats as Prometheus metrics. It needs the `prometheus` extra."""

import threading
from collections.abc import Iterator
from weakref import WeakKeyDictionary

try:
    from prometheus_client import REGISTRY, CollectorRegistry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    error.add_note("Install it with: pip install 'aiordma[prometheus]'")
    raise

from ._client import Client
from ._exporting import CALLS, DURATION, FIGURES, PORT_ERRORS, Source, Sources, port_errors
from ._listener import Listener

__all__ = ["export"]


class _Collector(Collector):
    """One for each registry, as a metric may appear only once in a scrape."""

    def __init__(self) -> None:
        self.sources = Sources()

    def collect(self) -> Iterator[Metric]:
        sources = self.sources.read()
        for role in "server", "client":
            if of_role := [one for one in sources if one.role == role]:
                yield from _families(f"aiordma_rpc_{role}", of_role)
        if errors := port_errors(sources):
            labels = ["device", "port", "counter"]
            family = CounterMetricFamily("aiordma_port_errors", PORT_ERRORS, labels=labels)
            for device, port, name, value in errors:
                family.add_metric([device, port, name], value)
            yield family


def _families(prefix: str, sources: list[Source]) -> Iterator[Metric]:
    for figure in FIGURES:
        kind = CounterMetricFamily if figure.is_counter else GaugeMetricFamily
        family = kind(f"{prefix}_{figure.field}", figure.description, labels=["name"])
        for source in sources:
            family.add_metric([source.name], getattr(source.stats, figure.field))
        yield family
    calls = CounterMetricFamily(f"{prefix}_calls", CALLS, labels=["name", "method", "outcome"])
    durations = HistogramMetricFamily(
        f"{prefix}_call_duration_seconds", DURATION, labels=["name", "method"]
    )
    for source in sources:
        for method, stats in source.stats.methods.items():
            for outcome, count in stats.outcomes.items():
                calls.add_metric([source.name, method, outcome], count)
            buckets = [(floatToGoString(bound), count) for bound, count in stats.latency.items()]  # type: ignore[no-untyped-call]
            durations.add_metric([source.name, method], buckets, stats.seconds)
    yield calls
    yield durations


_collectors: WeakKeyDictionary[CollectorRegistry, _Collector] = WeakKeyDictionary()
_lock = threading.Lock()


def export(
    source: Listener | Client, /, *, name: str | None = None, registry: CollectorRegistry = REGISTRY
) -> None:
    """Put a listener's or a client's stats in a registry until it is closed, and count its calls.

    Call this on its loop. The registry may then be scraped from any thread.

    Args:
        source: What to export.
        name: The value of its `name` label. By default it is the server's host and port.
        registry: By default, that which `prometheus_client.start_http_server` serves.

    Raises:
        ValueError: It is exported already, or the name is taken.
    """
    with _lock:
        if registry not in _collectors:
            registry.register(collector := _Collector())
            _collectors[registry] = collector
    _collectors[registry].sources.add(source, name)
