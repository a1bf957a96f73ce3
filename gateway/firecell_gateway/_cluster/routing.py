"""The routing of each request to the worker that can answer it, or to them all."""

import asyncio
import http
import time
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from firecell._cluster.models import Requirements
from firecell._cluster.placement import Placer
from firecell._config import Config
from firecell._errors import NodeLost
from firecell._util.tasks import TaskScope
from firecell_gateway._application import Health
from firecell_gateway._cluster import merging
from firecell_gateway._cluster.directory import Located, OwnerDirectory
from firecell_gateway._cluster.exchange import ClientExchange, WorkerReply
from firecell_gateway._cluster.fleet import Fleet
from firecell_gateway._cluster.subjects import may_wake, subject_in, subject_of
from firecell_gateway._cluster.worker_client import Unreached, WorkerClient

_JSON = b"application/json"
_NEXT_TOKEN = b"x-next-token"
_ATTEMPTS = 3


class ClusterRouter:
    def __init__(self, fleet: Fleet, config: Config, tasks: TaskScope) -> None:
        self._fleet = fleet
        self._directory = OwnerDirectory(fleet, config.cluster.lease)
        self._placer = Placer(config, fleet.roster, tasks)

    async def answer(self, exchange: ClientExchange) -> None:
        if subject := subject_of(exchange.path, exchange.query, exchange.headers) or await self._signer(exchange):
            exchange.keep_little()
            reply = await self._ask_owner(exchange, subject)
        elif (exchange.method, exchange.path) == ("GET", "/healthz"):
            self._say_health(exchange)
            return
        else:
            hint = subject_in(exchange.body_so_far)
            reply = await (self._ask_owner(exchange, hint) if hint else self._ask_any(exchange))
            if _may_be_anothers(exchange, reply):
                reply = await self._search(exchange, reply)
            elif exchange.method == "GET" and reply.status == http.HTTPStatus.OK:
                await self._merge(exchange, reply)
                return
        if reply.meta.wanted:
            reply = await self._place(exchange, reply, reply.meta.wanted)
        for made in reply.meta.made:
            self._directory.remember(made, reply.worker)
        if exchange.path.startswith("/v1/nodes/") and reply.status < 300:
            await self._fleet.refresh()
        await exchange.relay(reply)

    def _say_health(self, exchange: ClientExchange) -> None:
        self._fleet.any()
        troubles = [worker.trouble for worker in self._fleet.workers()]
        pool = sum(worker.pool for worker in self._fleet.workers())
        health = Health(next(filter(None, troubles), "ok"), self._fleet.roster().backend, pool)
        # One node's trouble must not have a load balancer drop every gateway.
        exchange.respond(
            503 if all(troubles) else 200,
            [(b"Server", b"firecell"), (b"Content-Type", _JSON)],
            msgspec.json.encode(health),
        )

    async def _signer(self, exchange: ClientExchange) -> str | None:
        """Find the sandbox of one of E2B's signed URLs, which only the node that has the token can tell."""
        if exchange.path != "/files" or "signature" not in (query := dict(parse_qsl(exchange.query, True))):
            return None
        operation = "read" if exchange.method == "GET" else "write"
        calls = (worker.call("signer", operation=operation, query=query) for worker in self._fleet.workers())
        return next((one for one in await asyncio.gather(*calls, return_exceptions=True) if isinstance(one, str)), None)

    async def _ask_owner(self, exchange: ClientExchange, subject: str) -> WorkerReply:
        deadline = time.monotonic() + self._directory.patience_s
        # A large body is not kept, so it is sent only on fresh word.
        worker = self._directory.recall(subject) if exchange.is_small else None
        found = Located(worker) if worker else None
        while time.monotonic() < deadline:
            found = found or await self._directory.find(subject, may_wake(exchange.method), deadline)
            try:
                reply = await exchange.ask(
                    found.worker, subject=subject, is_final=found.is_final, lost_on=found.lost_on
                )
                if not reply.meta.is_misdirected:
                    return reply
            except Unreached:
                pass
            found = None
        raise NodeLost(f"no node answers for {subject}")

    async def _ask_any(self, exchange: ClientExchange) -> WorkerReply:
        for _ in range(_ATTEMPTS - 1):
            try:
                return await exchange.ask(self._fleet.any())
            except NodeLost:
                if not exchange.can_repeat:
                    raise
        return await exchange.ask(self._fleet.any())

    async def _ask_others(self, exchange: ClientExchange, first: WorkerReply) -> list[WorkerReply]:
        """Ask every other worker, and read the bodies. A node that is lost meanwhile is left out."""

        async def ask(worker: WorkerClient) -> WorkerReply | None:
            try:
                await exchange.read(reply := await exchange.ask(worker))
            except NodeLost:
                return None
            return reply

        asking = (ask(one) for one in self._fleet.workers() if one is not first.worker)
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
        if failure := next((one for one in outcomes if isinstance(one, BaseException)), None):
            raise failure
        return [one for one in outcomes if isinstance(one, WorkerReply)]

    async def _search(self, exchange: ClientExchange, first: WorkerReply) -> WorkerReply:
        """Ask every worker, and return the best answer."""

        def doubt(reply: WorkerReply) -> tuple[bool, float, bool, bool]:
            """Rank first a success, and then an answer that knows something which the first does not."""
            is_as_first = (reply.status, reply.meta.wanted) == (first.status, first.meta.wanted)
            return reply.status >= 400, -(reply.meta.named_at or 0), reply.status == 404, is_as_first

        await exchange.read(first)
        if not (exchange.is_whole and exchange.can_repeat):
            return first
        return min([first, *await self._ask_others(exchange, first)], key=doubt)

    async def _merge(self, exchange: ClientExchange, first: WorkerReply) -> None:
        is_list = first.header(b"content-type").startswith(_JSON) and (await exchange.read(first)).startswith(b"[")
        if not (exchange.is_whole and (is_list or exchange.path in ("/metrics", "/api/kernelspecs"))):
            await exchange.relay(first)
            return
        await exchange.read(first)
        replies = [first, *await self._ask_others(exchange, first)]
        if failed := next((reply for reply in replies if reply.status != http.HTTPStatus.OK), None):
            await exchange.relay(failed)
            return
        bodies = {reply.worker.node: reply.body or b"" for reply in replies}
        headers = first.headers(b"content-length", _NEXT_TOKEN)
        if first.meta.page:
            pages = [
                (one.meta.page, one.body or b"", bool(one.header(_NEXT_TOKEN))) for one in replies if one.meta.page
            ]
            body, token = merging.merge_pages(pages)
            headers += [(b"X-Next-Token", token.encode())] if token else []
        elif is_list:
            body = await asyncio.to_thread(merging.merge_lists, bodies.values())
        elif exchange.path == "/metrics":
            body = await asyncio.to_thread(merging.merge_metrics, bodies)
        else:
            body = merging.merge_kernelspecs(bodies.values())
        exchange.respond(first.status, headers, body)

    async def _place(self, exchange: ClientExchange, asked: WorkerReply, wanted: Requirements) -> WorkerReply:
        """Send a create again, to the node that Ray chooses.

        A worker has checked the request and said what it needs. Until another has answered, nothing was made.
        """
        await exchange.read(asked)
        meta: dict[str, Any] = {"is_placed": True, "checkpoint": wanted.checkpoint}
        # If no node has the image, a worker says best what is wrong.
        if wanted.is_bound or not any(wanted.image in one.standing.images for one in self._fleet.workers()):
            return await exchange.ask(asked.worker, **meta)
        tried: frozenset[str] = frozenset()
        while True:
            async with self._placer.place(wanted, avoid=tried) as chosen:
                tried |= {chosen.node}
            try:
                if not (worker := self._fleet.worker(chosen.node)):
                    continue
                reply = await exchange.ask(worker, **meta)
            except NodeLost:
                continue
            others = [one for one in self._fleet.workers() if one.node not in tried]
            if not (reply.meta.is_full and others and len(tried) < _ATTEMPTS):
                return reply


def _may_be_anothers(exchange: ClientExchange, reply: WorkerReply) -> bool:
    """Return whether another node may know better: of an approval, a node, a named snapshot or a repeated create."""
    if reply.meta.named_at is not None:
        return reply.status != http.HTTPStatus.CREATED
    return "idempotency-key" in exchange.headers if reply.meta.wanted else reply.status == http.HTTPStatus.NOT_FOUND
