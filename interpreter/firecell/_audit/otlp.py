"""Export of a gateway's spans to the operator's OpenTelemetry collector."""

import contextlib
from collections.abc import Iterator

from firecell._config.audit import TracingConfig
from firecell._errors import InvalidRequest

_FLUSH_S = 5


@contextlib.contextmanager
def exporting_spans(config: TracingConfig) -> Iterator[None]:
    if config.endpoint is None:
        yield
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise InvalidRequest("`tracing.endpoint` needs OpenTelemetry: install firecell[otel]") from None
    provider = TracerProvider(resource=Resource.create({"service.name": config.service_name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(config.endpoint, timeout=_FLUSH_S)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()
