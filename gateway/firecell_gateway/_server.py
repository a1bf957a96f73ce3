"""Start the gateway, take up what the last one left, and stop it."""

import asyncio
import gc
import logging
import os
import re
import resource
import socket
import ssl
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application

from firecell._backends.registry import open_backend
from firecell._config import Config
from firecell._errors import FirecellError
from firecell._manager.manager import Manager
from firecell._store.keyring import operator_token
from firecell._store.recovery import OnStop
from firecell._util.clock import discount_stalls
from firecell_gateway import _v1
from firecell_gateway._application import Health
from firecell_gateway._components import Components
from firecell_gateway._e2b import api as e2b
from firecell_gateway._jupyter.access import JupyterHandler
from firecell_gateway._jupyter.channels import CHANNELS, ChannelsSocket
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._jupyter.routes import KernelRoutes
from firecell_gateway._metrics import CONTENT_TYPE, Metrics
from firecell_gateway._openapi import openapi_document
from firecell_gateway._previews import add_previews
from firecell_gateway._tls import server_context
from firecell_gateway._v1.command_socket import SOCKET, CommandSocket
from firecell_gateway._web.access import AccessControl, Audience
from firecell_gateway._web.handler import Call, Handler, Route

DEFAULT_TTL_S = 3600.0
IDLE_CONNECTION_S = 300.0
_ONE_MACHINE = Components()
_LAST_REPLIES_S = 0.1
_BODY_CHUNK_BYTES = 2**18

_log = logging.getLogger("firecell")


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    backend: str
    data_dir: Path
    pool_size: int
    token: str | None
    cull_idle_s: float
    on_stop: OnStop | None
    snapshot_quota_mb: int | None
    trusts_output: bool
    config: Config


def _own_routes(manager: Manager, metrics: Metrics, site: Components) -> list[Route]:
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
        *site.routes(_v1.ROUTES),
        Route("GET", "/healthz", "Say whether the gateway is well", health, reply=Health, audience=Audience.ANYONE),
        Route("GET", "/metrics", "Fetch Prometheus metrics", get_metrics, reply=bytes, media=(CONTENT_TYPE,)),
        Route("GET", "/openapi.json", "This document", openapi, reply=dict, audience=Audience.SANDBOX_TOKEN),
    ]
    return routes


def _application(manager: Manager, kernels: KernelRegistry, access: AccessControl, site: Components) -> Application:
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
            (_pattern(CHANNELS), ChannelsSocket, {"kernels": kernels, "manager": manager, "access": access}),
            (_pattern(SOCKET), CommandSocket, {"manager": manager, "access": access}),
            *rules(JupyterHandler, KernelRoutes(kernels).routes(), "/(?:api|kernelspecs)/.*"),
            *(rule for group in e2b.groups(manager.config) for rule in rules(*group)),
            *rules(Handler, _own_routes(manager, metrics, site), ".*"),
        ],
        # Each handler reports its own request.
        log_function=lambda _: None,
        on_report=metrics.note_request,
    )
    add_previews(application, manager, access)
    e2b.admit_to_ports(access, manager.config)
    return application


def _pattern(path: str) -> str:
    return re.sub(r"/{(\w+)}", _parameter_pattern, path.replace(".", r"\."))


def _parameter_pattern(parameter: re.Match[str]) -> str:
    """An empty path, which names the home, needs no slash before it."""
    return "(?:/|$)(?P<path>.*)" if parameter[1] == "path" else f"/(?P<{parameter[1]}>[^/]+)"


def serve_cluster(settings: ServerSettings, ray_address: str) -> None:
    """Be one of a cluster's gateways. Only this imports Ray."""
    from firecell_gateway._cluster.connect import join

    join(settings, ray_address)


def listen(settings: ServerSettings) -> tuple[list[socket.socket], ssl.SSLContext | None, str]:
    """With the gateway's URL."""
    tls = server_context(settings.config.tls) if settings.config.tls else None
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        sockets = bind_sockets(settings.port, settings.host, backlog=1024)
    except OSError as error:
        raise FirecellError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
    return sockets, tls, _url("https" if tls else "http", settings.host, sockets[0].getsockname()[1])


async def serve(
    settings: ServerSettings, site: Components = _ONE_MACHINE, before_exit: Callable[[], object] = lambda: None
) -> None:
    """Serve until SIGINT, SIGTERM or a SIGHUP that is not ignored. If sandboxes are left, the process ends here."""
    discount_stalls(asyncio.get_running_loop())
    sockets, tls, url = listen(settings)
    site.watch_for_stop(stop := asyncio.Event())
    async with site.open_store(settings.data_dir, url) as store:
        contents = store.contents()
        token = operator_token(store.snapshots.with_name("token"), settings.token, bool(contents.sandboxes))
        backend = await open_backend(settings.backend, settings.data_dir, settings.config.limits.require_hard)
        keeper = site.journal(store, backend, settings.snapshot_quota_mb)
        manager = site.manager(
            backend,
            settings.pool_size,
            DEFAULT_TTL_S,
            settings.data_dir,
            keeper,
            store.snapshots,
            keeper,
            settings.config,
        )
        tenure = site.lifespan(store, keeper, manager)
        try:
            access = site.access(site.keyring(store.database, token, manager.is_live), settings.config)
            await tenure.recover(contents)
        except BaseException:
            await manager.stop_starting()
            await backend.close()
            raise
        kernels = KernelRegistry(manager, settings.cull_idle_s, settings.trusts_output)
        sweeper = asyncio.create_task(kernels.sweep_for_ever())
        entrance = site.delegate(_application(manager, kernels, access, site), kernels)
        server = HTTPServer(
            entrance, ssl_options=tls, idle_connection_timeout=IDLE_CONNECTION_S, chunk_size=_BODY_CHUNK_BYTES
        )
        try:
            _settle_memory()
            server.add_sockets(sockets)
            if site.on_listening:
                site.on_listening(url)
            else:
                _announce(settings, manager, url, token)
            await stop.wait()
        finally:
            server.stop()
            sweeper.cancel()
            leaves_some = await tenure.shut_down(settings.on_stop)
            # The cells that were running have just ended, and their clients are owed the reason.
            await asyncio.sleep(_LAST_REPLIES_S)
            await server.close_all_connections()
    if leaves_some:
        before_exit()
        # An orderly exit would cancel their work, which would release what the next gateway is to find.
        os._exit(0)


def _settle_memory() -> None:
    # A full collection would stop every request while it went through all that was imported.
    gc.freeze()
    # glibc keeps twice the largest block that was ever freed. Otherwise each chunk of a transfer faults in new pages.
    bytes(8 * _BODY_CHUNK_BYTES)


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _announce(settings: ServerSettings, manager: Manager, url: str, token: str) -> None:
    reason = "the strongest that is ready" if settings.backend == "auto" else "as asked"
    soft = f"; soft limits: {', '.join(manager.backend.soft_limits)}" if manager.backend.soft_limits else ""
    try:
        print(f"backend: {manager.backend.name} ({reason}{soft})")
        if settings.token is None:
            print(f"token: {token} (generated; set FIRECELL_TOKEN to choose one)")
        print(f"listening on {url}", flush=True)
    except OSError as error:
        # A log on a full disk is no reason to leave the sandboxes that were just taken over unserved.
        _log.warning("listening on %s, but cannot write to standard output: %s", url, error.strerror)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
