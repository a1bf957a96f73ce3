"""A cluster's gateway. It holds no sandbox and no state, so any number can run, and any can be lost."""

import asyncio
import contextlib
import logging

import h11

from firecell._errors import FirecellError
from firecell._util.tasks import TaskScope
from firecell_gateway._cluster.exchange import ClientExchange
from firecell_gateway._cluster.fleet import Fleet
from firecell_gateway._cluster.peer import ConnectionBroken, HttpConnection
from firecell_gateway._cluster.routing import ClusterRouter
from firecell_gateway._components import stop_on_signals
from firecell_gateway._server import IDLE_CONNECTION_S, ServerSettings, listen

# A worker takes 64 KiB, of which the meta needs a little.
_MAX_HEAD_BYTES = 62 * 2**10

_log = logging.getLogger("firecell")


async def serve_gateway(settings: ServerSettings) -> None:
    sockets, tls, url = listen(settings)
    loop, fleet, tasks = asyncio.get_running_loop(), Fleet(settings), TaskScope("a gateway's task")
    router = ClusterRouter(fleet, settings.config, tasks)

    def on_client(client: HttpConnection) -> None:
        client.on_lost = tasks.spawn(_serve_client(client, router, tasks)).cancel

    def new_client() -> HttpConnection:
        return HttpConnection(h11.SERVER, _MAX_HEAD_BYTES, on_client)

    await fleet.start()
    stop_on_signals(stop := asyncio.Event())
    servers = [await loop.create_server(new_client, sock=one, ssl=tls, backlog=1024) for one in sockets]
    try:
        print(f"backend: {fleet.roster().backend} (on {len(fleet.workers())} nodes)")
        if settings.token is None:
            print(f"token: {fleet.credential.token} (the cluster's; set FIRECELL_TOKEN to choose one)")
        print(f"listening on {url}", flush=True)
        await stop.wait()
    finally:
        for server in servers:
            server.close()
        await fleet.stop(ends_workers=settings.on_stop == "destroy")
        # Only now, so that clients hear from the workers why their cells ended.
        await tasks.close()
        if settings.on_stop != "destroy" and not fleet.is_shared:
            _log.info(
                "left the workers and their sandboxes running. To end them, start a gateway with --on-stop destroy, "
                "and stop it last"
            )


async def _serve_client(client: HttpConnection, router: ClusterRouter, tasks: TaskScope) -> None:
    with contextlib.closing(client.transport), contextlib.suppress(TimeoutError):
        while exchange := await _next_request(client, tasks):
            try:
                await router.answer(exchange)
            except FirecellError as error:
                _log.warning("a request was refused", extra={"fields": {"problem": error.code, "detail": str(error)}})
                exchange.refuse(error)
            except ConnectionBroken:
                # The worker hung up, and so does this.
                pass
            except Exception:
                _log.exception("a request failed")
                exchange.refuse(FirecellError("firecell failed; the gateway's log has the cause"))
            finally:
                exchange.release()
            with contextlib.suppress(ConnectionBroken):
                await exchange.finish_reading()
            if not client.start_over():
                return
            await client.drain()


async def _next_request(client: HttpConnection, tasks: TaskScope) -> ClientExchange | None:
    try:
        async with asyncio.timeout(IDLE_CONNECTION_S):
            exchange = ClientExchange(client, await client.next_event(), tasks)
            await exchange.read_if_small()
    except ConnectionBroken as error:
        if error.args:
            headers = [("Content-Length", "0"), ("Connection", "close")]
            client.send(h11.Response(status_code=error.args[0], headers=headers), h11.EndOfMessage())
        return None
    return exchange
