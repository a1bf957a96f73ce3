"""OpenTelemetry spans, as a collector and an embedding program receive them."""

import json
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support import Gateway
from support.hooks import ObedientHook, serving, write_config

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

EMBEDDING = """
import json, sys
from firecell import Sandbox

with Sandbox(backend="process") as box:
    box.run("1")
    assert not any(name.startswith(("opentelemetry", "re2")) for name in sys.modules)

    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    with trace.get_tracer("agent").start_as_current_span("step"):
        box.run("1 / 0")
        with Sandbox(sys.argv[1], "test-token") as remote:
            remote.run("2")
cell, step = exporter.get_finished_spans()
assert cell.parent.span_id == step.context.span_id
print(json.dumps([dict(cell.attributes), f"{step.context.trace_id:032x}"]))
"""


@pytest.mark.process_only
def test_spans_join_the_callers_trace_and_hold_nothing_of_the_users(backend, tmp_path):
    bodies, hook = [], ObedientHook()
    with serving(lambda _, body: bodies.append(body) or (200, b"")) as collector, serving(hook) as hook_url:
        config = write_config(tmp_path, f"[tracing]\nendpoint = '{collector}'\n[[hooks.before]]\nurl = '{hook_url}'")
        with Gateway(tmp_path, f"--backend={backend}", "--pool=1", f"--config={config}") as gateway:
            printed = subprocess.check_output([sys.executable, "-c", EMBEDDING, gateway.url])
            with gateway.sandbox(metadata={"private": "private"}) as box:
                box.files.write("private.txt", "private")
                request = {"json": {"code": "raise type('private', (Exception,), {})('private')"}}
                traceparent = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
                gateway.http.post(f"/v1/sandboxes/{box.id}/executions", headers=traceparent, **request)
                assert gateway.http.get("/private", headers={"traceparent": "private"}).status_code == 404
    assert not any(b"private" in body for body in bodies)
    batches = [batch for body in bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]

    asked, cell, request = (span for span in spans if span.trace_id.hex() == TRACE)
    names = ["firecell.hook", "firecell.execution", "POST /v1/sandboxes/{id}/executions"]
    assert [span.name for span in (asked, cell, request)] == names
    assert (asked.parent_span_id, cell.parent_span_id) == (cell.span_id, request.span_id)
    assert request.parent_span_id.hex() == PARENT
    assert hook.headers["traceparent"].startswith(f"00-{TRACE}-{asked.span_id.hex()}")
    assert {one.key: one.value.string_value for one in cell.attributes}["firecell.sandbox.id"] == box.id

    attributes, agents_trace = json.loads(printed)
    assert attributes["firecell.status"] == "error"
    assert {"firecell.create", "firecell.execution"} <= {
        one.name for one in spans if one.trace_id.hex() == agents_trace
    }
