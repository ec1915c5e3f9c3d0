"""Traces and metrics of RPC for OpenTelemetry. It needs the `opentelemetry` extra."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

try:
    from opentelemetry import context, metrics, propagate, trace
except ModuleNotFoundError as error:
    error.add_note("Install it with: pip install 'aiordma[opentelemetry]'")
    raise

from ._client import Client
from ._context import Call, Interceptor, Proceed
from ._counters import BOUNDS
from ._errors import outcome_at_client, outcome_at_server
from ._exporting import CALLS, DURATION, FIGURES, PORT_ERRORS, Sources, port_errors
from ._listener import Listener

__all__ = ["client_interceptor", "export", "server_interceptor"]

_SCOPE = "aiordma.rpc"


class _Recorder:
    """Runs a call in a span, and records its duration."""

    def __init__(
        self,
        kind: trace.SpanKind,
        outcome_of: Callable[[BaseException], str],
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
    ) -> None:
        self._kind, self._outcome_of = kind, outcome_of
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=tracer_provider)
        self._durations = metrics.get_meter(_SCOPE, meter_provider=meter_provider).create_histogram(
            f"rpc.{kind.name.lower()}.call.duration",
            "s",
            DURATION,
            explicit_bucket_boundaries_advisory=BOUNDS,
        )

    async def run(self, call: Call, proceed: Proceed) -> Any:
        labels = {"rpc.system.name": "aiordma", "rpc.method": call.method}
        started, outcome = monotonic(), "ok"
        with self._tracer.start_as_current_span(
            call.method,
            kind=self._kind,
            attributes=labels,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                return await proceed()
            except BaseException as error:
                outcome = self._outcome_of(error)
                if self._is_failure(outcome):
                    span.set_status(trace.StatusCode.ERROR)
                    span.set_attribute("error.type", outcome)
                    span.record_exception(error)
                raise
            finally:
                span.set_attribute("rpc.response.status_code", outcome)
                # Without its code, as a peer could then make any number of series.
                labels["rpc.response.status_code"] = outcome.partition(":")[0]
                self._durations.record(monotonic() - started, labels)

    def _is_failure(self, outcome: str) -> bool:
        """A server that refuses a call, or raises an `rpc.Error`, has not itself failed."""
        return outcome == "error" if self._kind is trace.SpanKind.SERVER else outcome != "cancelled"


def client_interceptor(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> Interceptor:
    """For `connect`: a span and a duration for each call, whose context goes to the server.

    The providers default to the global ones.
    """
    recorder = _Recorder(trace.SpanKind.CLIENT, outcome_at_client, tracer_provider, meter_provider)

    async def trace_call(call: Call, proceed: Proceed) -> Any:
        async def send() -> Any:
            propagate.inject(call.optional_metadata)
            return await proceed()

        return await recorder.run(call, send)

    return trace_call


def server_interceptor(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> Interceptor:
    """For `Server`: a duration for each call, and a span that continues its caller's trace.

    The providers default to the global ones.
    """
    recorder = _Recorder(trace.SpanKind.SERVER, outcome_at_server, tracer_provider, meter_provider)

    async def trace_call(call: Call, proceed: Proceed) -> Any:
        # From an empty context, or a span that was open at `listen` would be every call's parent.
        token = context.attach(propagate.extract(call.metadata, context.Context()))
        try:
            return await recorder.run(call, proceed)
        finally:
            context.detach(token)

    return trace_call


def _observe_figure(
    sources: Sources, role: str, field: str, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    for source in sources.read():
        if source.role == role:
            yield metrics.Observation(getattr(source.stats, field), {"name": source.name})


def _observe_calls(
    sources: Sources, role: str, _: metrics.CallbackOptions
) -> Iterator[metrics.Observation]:
    for source in sources.read():
        for method, stats in source.stats.methods.items() if source.role == role else ():
            for outcome, count in stats.outcomes.items():
                labels = {"name": source.name, "method": method, "outcome": outcome}
                yield metrics.Observation(count, labels)


def _observe_ports(sources: Sources, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
    for device, port, name, value in port_errors(sources.read()):
        yield metrics.Observation(value, {"device": device, "port": port, "counter": name})


def _instruments(meter: metrics.Meter) -> Sources:
    sources = Sources()
    for role in "server", "client":
        for field, is_counter, description in FIGURES:
            observe = partial(_observe_figure, sources, role, field)
            name, unit = f"{_SCOPE}.{role}.{field}", "By" if "bytes" in field else ""
            if is_counter:
                meter.create_observable_counter(name, [observe], unit, description)
            else:
                meter.create_observable_up_down_counter(name, [observe], unit, description)
        observe = partial(_observe_calls, sources, role)
        meter.create_observable_counter(f"{_SCOPE}.{role}.calls", [observe], "", CALLS)
    observe = partial(_observe_ports, sources)
    meter.create_observable_counter("aiordma.port.errors", [observe], "", PORT_ERRORS)
    return sources


_sources: WeakKeyDictionary[metrics.MeterProvider, Sources] = WeakKeyDictionary()
_lock = threading.Lock()


def export(
    source: Listener | Client,
    /,
    *,
    name: str | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Report a listener's or a client's stats until it is closed, and count its calls.

    Call this on its loop. Durations come from the interceptors.

    Args:
        source: What to export.
        name: The value of its `name` attribute. By default it is the server's host and port.
        meter_provider: By default the global one, which must have been set by now.

    Raises:
        ValueError: It is exported already, or the name is taken.
    """
    provider = meter_provider or metrics.get_meter_provider()
    with _lock:
        if provider not in _sources:
            _sources[provider] = _instruments(metrics.get_meter(_SCOPE, meter_provider=provider))
    _sources[provider].add(source, name)
