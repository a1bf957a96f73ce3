"""Start the gateway, recover what the last one left, and stop it."""

import asyncio
import gc
import logging
import os
import resource
import socket
import ssl
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from firecell._backends.registry import open_backend
from firecell._config import Config
from firecell._config.gateway import TlsConfig
from firecell._errors import FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._store.keyring import operator_token
from firecell._store.recovery import OnStop
from firecell._util.clock import discount_stalls
from firecell._util.tasks import TaskScope
from firecell_gateway import _v1
from firecell_gateway._application import build_application
from firecell_gateway._components import Components
from firecell_gateway._jupyter.kernels import KernelRegistry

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


def listen(settings: ServerSettings) -> tuple[list[socket.socket], ssl.SSLContext | None, str]:
    """Bind the gateway's sockets. Return them with the TLS context, if any, and the gateway's URL."""
    tls = server_context(settings.config.tls) if settings.config.tls else None
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        sockets = bind_sockets(settings.port, settings.host, backlog=1024)
    except OSError as error:
        raise FirecellError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return sockets, tls, f"{'https' if tls else 'http'}://{host}:{sockets[0].getsockname()[1]}"


async def serve(
    settings: ServerSettings, components: Components = _ONE_MACHINE, before_exit: Callable[[], object] = lambda: None
) -> None:
    """Serve until SIGINT, SIGTERM or a SIGHUP that is not ignored.

    It stops in this order: the listening sockets, the culling of kernels, the sandboxes, the open connections, any
    other task, and the store. If sandboxes are left running for the next gateway, the process ends here.
    """
    discount_stalls(asyncio.get_running_loop())
    sockets, tls, url = listen(settings)
    components.watch_for_stop(stop := asyncio.Event())
    async with components.open_store(settings.data_dir, url) as store:
        contents = store.contents()
        token = operator_token(store.snapshots.with_name("token"), settings.token, bool(contents.sandboxes))
        backend = await open_backend(settings.backend, settings.data_dir, settings.config.limits.require_hard)
        journal = components.journal(store, backend, settings.snapshot_quota_mb)
        manager = components.manager(
            backend,
            settings.pool_size,
            DEFAULT_TTL_S,
            settings.data_dir,
            journal,
            store.snapshots,
            journal,
            settings.config,
        )
        lifespan = components.lifespan(store, journal, manager)
        try:
            access = components.access(components.keyring(store.database, token, manager.is_live), settings.config)
            await lifespan.recover(contents)
        except BaseException:
            await manager.stop_starting()
            await backend.close()
            raise
        kernels = KernelRegistry(manager, settings.cull_idle_s, settings.trusts_output)
        tasks = TaskScope("a task of the gateway")
        culler = tasks.spawn(kernels.cull_forever())
        application = build_application(manager, kernels, access, components.routes(_v1.ROUTES), tasks)
        server = HTTPServer(
            components.delegate(application, kernels),
            ssl_options=tls,
            idle_connection_timeout=IDLE_CONNECTION_S,
            chunk_size=_BODY_CHUNK_BYTES,
        )
        try:
            _tune_memory()
            server.add_sockets(sockets)
            if components.on_listening:
                components.on_listening(url)
            else:
                _announce(settings, manager, url, token)
            await stop.wait()
        finally:
            server.stop()
            culler.cancel()
            leaves_sandboxes = await lifespan.shut_down(settings.on_stop)
            # The cells that were running have just ended, and their clients are owed the reason.
            await asyncio.sleep(_LAST_REPLIES_S)
            await server.close_all_connections()
            if not leaves_sandboxes:
                await tasks.close()
    if leaves_sandboxes:
        before_exit()
        # An orderly exit would cancel their work, which would release what the next gateway is to find.
        os._exit(0)


def _tune_memory() -> None:
    # A full collection would stop every request while it went through all that was imported.
    gc.freeze()
    # glibc keeps twice the largest block that was ever freed. Otherwise each chunk of a transfer faults in new pages.
    bytes(8 * _BODY_CHUNK_BYTES)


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


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    """Load the gateway's certificate, or say what is wrong with it."""
    key = tls.key or tls.certificate

    def refuse_to_prompt() -> NoReturn:
        raise InvalidRequest(f"`tls.key`: {key} has a password, and a gateway cannot ask for one")

    for name, path in (("certificate", tls.certificate), ("key", key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise InvalidRequest(f"`tls.{name}`: cannot read {path}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(tls.certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidRequest(f"`tls.key`: {key} is not the key of {tls.certificate}") from None
        cause = f" ({error.reason})" if error.reason else ""
        raise InvalidRequest(
            f"`tls`: {tls.certificate} must hold a certificate in PEM, and {key} its private key in PEM{cause}"
        ) from None
    return context
