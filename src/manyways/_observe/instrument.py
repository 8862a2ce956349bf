"""mw.instrument: what logs and OpenTelemetry are told."""

from typing import Any

from .._checks import import_extra, one_of
from .._errors import ConfigurationError
from .._runtime.tracing import settings


def instrument(*, opentelemetry: Any = False, content: bool = False) -> None:
    """Set up OpenTelemetry, and what traces and logs may contain, for the whole process.

    Args:
        opentelemetry: True makes spans with the global tracer provider. You may also pass a
            provider.
        content: Include prompts, replies, tool data and error messages in spans and logs.
    """
    one_of("content", content, (True, False))
    if not isinstance(opentelemetry, bool | None) and (
        isinstance(opentelemetry, type) or not hasattr(opentelemetry, "get_tracer")
    ):
        raise ConfigurationError(
            f"opentelemetry must be True, False or a tracer provider; got {opentelemetry!r}."
        )
    tracer = None
    if opentelemetry:
        provider = None if opentelemetry is True else opentelemetry
        tracer = import_extra("manyways._observe.otel", "otel").Tracer(provider)
    settings.tracer = tracer
    settings.content = content
