"""mw.instrument: what logs and OpenTelemetry are told. It loads OpenTelemetry only on request."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .._checks import import_extra, one_of
from .._errors import ConfigurationError
from .._runtime.tracing import settings

_SIGNALS = ("TRACES", "METRICS")


def instrument(
    *,
    opentelemetry: Any = False,
    metrics: Any = None,
    by_tenant: bool = False,
    content: bool = False,
) -> None:
    """Set up OpenTelemetry, and what traces and logs may contain, for the whole process.

    Args:
        opentelemetry: True makes spans and metrics with the global providers. You may also pass a
            tracer provider, for spans alone.
        metrics: True records metrics with the global meter provider, and False records none. You
            may also pass a meter provider.
        by_tenant: Label every metric with its tenant. Each tenant then adds its own time series.
        content: Include prompts, replies, tool data and error messages in spans and logs.
    """
    one_of("content", content, (True, False))
    one_of("by_tenant", by_tenant, (True, False))
    _check_provider("opentelemetry", opentelemetry, "tracer")
    _check_provider("metrics", metrics, "meter")
    if metrics is None:
        metrics = opentelemetry is True
    if by_tenant and not metrics:
        raise ConfigurationError("by_tenant labels metrics, which are off. Pass metrics=True.")
    exporter = None
    if opentelemetry or metrics:
        exporter = _otel().Exporter(opentelemetry, metrics, by_tenant)
    settings.tracer = exporter
    settings.on_cost = exporter.metrics.record_cost if exporter and metrics else None
    settings.content = content


@contextlib.contextmanager
def instrumented_from_environment(by_tenant: bool = False) -> Iterator[None]:
    """For a server: export what the standard OTEL_* variables ask for, and flush at the end."""
    exporters = {signal: _exporter_for(signal) for signal in _SIGNALS}
    wanted = {signal: name != "none" for signal, name in exporters.items()}
    if by_tenant and not wanted["METRICS"]:
        raise ConfigurationError(
            "There are no metrics to label by tenant. Set OTEL_EXPORTER_OTLP_ENDPOINT."
        )
    if not any(wanted.values()):
        yield
        return
    otel = _otel()
    # The specification has these defaults, but Python's SDK leaves them to whoever starts it.
    for signal, name in exporters.items():
        os.environ[f"OTEL_{signal}_EXPORTER"] = name
    os.environ.setdefault("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    _start_sdk()
    instrument(
        opentelemetry=wanted["TRACES"],
        metrics=wanted["METRICS"],
        by_tenant=by_tenant,
        content=settings.content,
    )
    try:
        yield
    finally:
        # A server that a signal has stopped may end without running the SDK's own exit handlers.
        otel.trace.get_tracer_provider().force_flush()
        otel.metrics.get_meter_provider().force_flush()


def clients_trace(headers: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """For a server: continue the trace that a client's headers name."""
    if not settings.tracer:
        return contextlib.nullcontext()
    trace: contextlib.AbstractContextManager[None] = _otel().continuing(headers)
    return trace


def _exporter_for(signal: str) -> str:
    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip()

    if setting("SDK_DISABLED").lower() == "true":
        return "none"
    has_address = setting("EXPORTER_OTLP_ENDPOINT") or setting(f"EXPORTER_OTLP_{signal}_ENDPOINT")
    return setting(f"{signal}_EXPORTER").lower() or ("otlp" if has_address else "none")


def _start_sdk() -> None:
    # The SDK's one way to start from the environment, which its own launcher uses too.
    sdk = import_extra("opentelemetry.sdk._configuration", "otel")
    try:
        sdk._OTelSDKConfigurator().configure()  # noqa: SLF001
    except (RuntimeError, ValueError) as error:
        raise ConfigurationError(
            f"The OTEL_* variables cannot be followed: {error}. Check them, and that the exporter "
            "that they name is installed."
        ) from None


def _otel() -> Any:
    return import_extra("manyways._observe.otel", "otel")


def _check_provider(name: str, value: object, kind: str) -> None:
    is_provider = hasattr(value, f"get_{kind}") and not isinstance(value, type)
    if not (is_provider or isinstance(value, bool | None)):
        raise ConfigurationError(f"{name} must be True, False or a {kind} provider; got {value!r}.")
