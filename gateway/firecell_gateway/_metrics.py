"""Prometheus metrics. Every label's values are the operator's or firecell's own, so a client cannot multiply them."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from firecell._manager.manager import Manager
from firecell._models.audit import AuditEntry
from firecell._models.callers import DEFAULT_TENANT, OPERATOR
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._web.reporting import RequestReport

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_HELD = ("sandboxes", "memory_mb", "snapshots", "snapshots_mb", "disk_mb")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600)


class Metrics:
    def __init__(self, manager: Manager, kernels: KernelRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(_Gauges(manager, kernels))
        ProcessCollector(registry=self._registry)
        self._requests = self._counter("http_requests", "Requests that have ended.", "method", "route", "status")
        self._request_seconds = self._histogram("http_request", "From a request to its reply's end.", "method", "route")
        self._tenants_requests = self._counter("tenant_requests", "Requests with a good token.", "tenant", "outcome")
        self._events = self._counter("sandbox_events", "Starts, ends, pauses and the like.", "tenant", "event")
        self._executions = self._counter("executions", "Executions that have ended.", "tenant", "kind", "status")
        self._execution_seconds = self._histogram("execution", "How long code ran, without its wait.", "kind")
        self._cpu = self._counter("execution_cpu_seconds", "The CPU time of executions.", "tenant")
        self._connections = self._counter("network_connections", "Through the host's proxy.", "tenant", "outcome")
        self._bytes = self._counter("network_bytes", "Through the host's proxy.", "tenant", "direction")
        manager.audit.trail.on_put = self._note_entry

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def note_request(self, report: RequestReport) -> None:
        self._requests.labels(report.method, report.route, report.status).inc()
        self._request_seconds.labels(report.method, report.route).observe(report.seconds)
        if report.tenant:
            self._tenants_requests.labels(report.tenant, report.problem or "ok").inc()

    def _note_entry(self, entry: AuditEntry) -> None:
        if entry.event != "execution":
            # One with an end has been put before.
            self._events.labels(entry.tenant, entry.event).inc(0 if entry.ended_at else 1)
        elif entry.ended_at:
            self._executions.labels(entry.tenant, entry.kind, entry.status).inc()
        else:
            # It will be put again, in full.
            return
        if entry.usage:
            self._execution_seconds.labels(entry.kind).observe(entry.usage.wall_ms / 1000)
            self._cpu.labels(entry.tenant).inc(max(0.0, entry.usage.cpu_ms) / 1000)
        # A command's contacts are also in the entry of a cell or of the background.
        for contact in () if entry.kind in ("command", "terminal") else entry.network:
            self._connections.labels(entry.tenant, contact.outcome).inc(contact.connections)
            self._bytes.labels(entry.tenant, "sent").inc(contact.bytes_sent)
            self._bytes.labels(entry.tenant, "received").inc(contact.bytes_received)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"firecell_{name}_total", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(f"firecell_{name}_seconds", meaning, labels, registry=self._registry, buckets=_SECONDS)


class _Gauges(Collector):
    """Gauges that are read at each scrape, so that they are right after a restart too."""

    def __init__(self, manager: Manager, kernels: KernelRegistry) -> None:
        self._manager = manager
        self._kernels = kernels

    def collect(self) -> Iterator[Metric]:
        manager = self._manager
        quotas = manager.config.quotas
        tenants = sorted({DEFAULT_TENANT, *quotas.tenants, *manager.quotas.held})
        states = {(tenant, state): 0 for tenant in tenants for state in ("idle", "busy", "paused")}
        frozen = {(tenant, may_release): 0 for tenant in tenants for may_release in ("true", "false")}
        for one in manager.all():
            stored = one.stored()
            states[stored.tenant, "paused" if one.is_paused else "busy" if one.is_busy else "idle"] += 1
            if stored.freeze:
                frozen[stored.tenant, "true" if stored.freeze.may_release else "false"] += 1
        held = {(tenant, name): manager.quotas.held[tenant][name] for tenant in tenants for name in _HELD}
        allowed = {
            (tenant, name): most
            for tenant in tenants
            for name, most in asdict(quotas.of(tenant)).items()
            if most is not None
        }
        yield _gauge("sandboxes", "Sandboxes that have an owner.", ["tenant", "state"], states)
        yield _gauge("frozen_sandboxes", "Paused sandboxes that hold memory.", ["tenant", "releasable"], frozen)
        yield _gauge("quota_used", "What a tenant holds, in the quota's unit.", ["tenant", "quota"], held)
        yield _gauge("quota_limit", "A tenant's quota, where it has one.", ["tenant", "quota"], allowed)
        yield _gauge("pool_ready", "Sandboxes that are ready and unclaimed.", [], {(): len(manager.pool)})
        yield _gauge("jupyter_connections", "Open WebSockets to kernels.", [], {(): self._kernels.connections})
        waiting = len(manager.audit.approvals.all(OPERATOR, None))
        yield _gauge("approvals_waiting", "Code or output that a hook holds for a person.", [], {(): waiting})
        about = {(version("firecell"), manager.backend.name): 1}
        yield _gauge("info", "Always 1.", ["version", "backend"], about)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"firecell_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
