"""The Tornado application: every protocol's routes, and the gateway's own."""

import re
from typing import Any

import msgspec
from tornado.web import Application

from firecell._manager.manager import Manager
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b import api as e2b
from firecell_gateway._jupyter.channels import CHANNELS, ChannelsSocket
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._jupyter.routes import JupyterHandler, KernelRoutes
from firecell_gateway._metrics import CONTENT_TYPE, Metrics
from firecell_gateway._openapi import openapi_document
from firecell_gateway._previews import add_previews
from firecell_gateway._v1.command_socket import SOCKET, CommandSocket
from firecell_gateway._web.access import AccessControl, Audience
from firecell_gateway._web.handler import Call, Handler, Route


class Health(msgspec.Struct):
    """`status` is ok, or with 503 disk-full or store-behind. `pool` counts the sandboxes that are ready."""

    status: str
    backend: str
    pool: int


def _documented_routes(manager: Manager, metrics: Metrics, v1_routes: list[Route]) -> list[Route]:
    """Return the routes of the OpenAPI document: those of /v1, and the gateway's own."""

    async def health(call: Call) -> Health:
        if trouble := manager.journal.trouble():
            call.response.set_status(503)
        return Health(trouble or "ok", manager.backend.name, len(manager.pool))

    async def get_metrics(call: Call) -> None:
        call.response.set_header("Content-Type", CONTENT_TYPE)
        call.response.write(metrics.render())

    async def openapi(call: Call) -> dict[str, Any]:
        return openapi_document(routes)

    routes = [
        *v1_routes,
        Route("GET", "/healthz", "Say whether the gateway is well", health, reply=Health, audience=Audience.ANYONE),
        Route("GET", "/metrics", "Fetch Prometheus metrics", get_metrics, reply=bytes, media=(CONTENT_TYPE,)),
        Route("GET", "/openapi.json", "This document", openapi, reply=dict, audience=Audience.SANDBOX_TOKEN),
    ]
    return routes


def build_application(
    manager: Manager, kernels: KernelRegistry, access: AccessControl, v1_routes: list[Route], tasks: TaskScope
) -> Application:
    def rules(handler: type[Handler], routes: list[Route], the_rest: str) -> list[Any]:
        by_pattern: dict[str, dict[str, Route]] = {}
        for route in routes:
            by_pattern.setdefault(_pattern(route.path), {})[route.method] = route
        by_pattern[the_rest] = {}
        return [
            (pattern, handler, {"routes": by_method, "manager": manager, "access": access})
            for pattern, by_method in by_pattern.items()
        ]

    metrics = Metrics(manager, kernels)
    application = Application(
        [
            (_pattern(CHANNELS), ChannelsSocket, {"manager": manager, "access": access}),
            (_pattern(SOCKET), CommandSocket, {"manager": manager, "access": access}),
            *rules(JupyterHandler, KernelRoutes(kernels).routes(), "/(?:api|kernelspecs)/.*"),
            *(rule for group in e2b.groups(manager.config, tasks) for rule in rules(*group)),
            *rules(Handler, _documented_routes(manager, metrics, v1_routes), ".*"),
        ],
        # Each handler reports its own request.
        log_function=lambda _: None,
        on_report=metrics.note_request,
        kernels=kernels,
        tasks=tasks,
    )
    add_previews(application, manager, access)
    e2b.admit_to_ports(access, manager.config)
    return application


def _pattern(path: str) -> str:
    return re.sub(r"/{(\w+)}", _parameter_pattern, path.replace(".", r"\."))


def _parameter_pattern(parameter: re.Match[str]) -> str:
    """Match one path parameter. An empty `path`, which names the home, needs no slash before it."""
    return "(?:/|$)(?P<path>.*)" if parameter[1] == "path" else f"/(?P<{parameter[1]}>[^/]+)"
