"""OpenTelemetry spans. Nothing is imported or made unless this process already uses OpenTelemetry.

Attributes are ids, counts and firecell's own words. An exception's message can quote a user, so only its type is kept.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_Attribute = str | int | bool


class Span:
    def __init__(self, span: Any = None) -> None:
        self._span = span

    def set(self, attributes: Mapping[str, _Attribute]) -> None:
        if self._span:
            self._span.set_attributes(attributes)

    def fail(self, kind: str) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", kind)
            self._span.set_status(StatusCode.ERROR)


_NOTHING = Span()


@contextlib.contextmanager
def span(name: str, attributes: Mapping[str, _Attribute], traceparent: str | None = None) -> Iterator[Span]:
    """Open a span. With a `traceparent`, even an empty one, it is a server's span for a request with that header."""
    if not _is_in_use():
        yield _NOTHING
        return
    from opentelemetry import context, trace

    parent, kind = None, trace.SpanKind.INTERNAL
    if traceparent is not None:
        parent, kind = _propagator().extract({"traceparent": traceparent}, context.Context()), trace.SpanKind.SERVER
    with trace.get_tracer("firecell").start_as_current_span(
        name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
    ) as started:
        try:
            yield Span(started)
        except Exception as error:
            Span(started).fail(type(error).__name__)
            raise


def headers() -> dict[str, str]:
    """Return the HTTP headers that make another service's spans children of the current one."""
    carried: dict[str, str] = {}
    if _is_in_use():
        _propagator().inject(carried)
    return carried


def _is_in_use() -> bool:
    return "opentelemetry.trace" in sys.modules


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
