"""Take each request to the worker that can answer it, or to them all."""

import asyncio
import http
import time
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from firecell._cluster.models import Wanted
from firecell._cluster.placement import Placer
from firecell._config import Config
from firecell._errors import NodeLost
from firecell._util.tasks import TaskScope
from firecell_gateway._application import Health
from firecell_gateway._cluster import merging
from firecell_gateway._cluster.directory import Directory, Found
from firecell_gateway._cluster.exchange import Exchange, Reply
from firecell_gateway._cluster.fleet import Fleet
from firecell_gateway._cluster.subjects import may_wake, subject_in, subject_of
from firecell_gateway._cluster.worker_client import Member, Unreached

_JSON = b"application/json"
_NEXT_TOKEN = b"x-next-token"
_ATTEMPTS = 3


class Router:
    def __init__(self, fleet: Fleet, config: Config, tasks: TaskScope) -> None:
        self._fleet = fleet
        self._directory = Directory(fleet, config.cluster.lease)
        self._placer = Placer(config, fleet.roster, tasks)

    async def answer(self, exchange: Exchange) -> None:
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
        if reply.note.wanted:
            reply = await self._place(exchange, reply, reply.note.wanted)
        for made in reply.note.made:
            self._directory.note(made, reply.member)
        if exchange.path.startswith("/v1/nodes/") and reply.status < 300:
            await self._fleet.refresh()
        await exchange.relay(reply)

    def _say_health(self, exchange: Exchange) -> None:
        self._fleet.any()
        troubles = [member.trouble for member in self._fleet.members()]
        pool = sum(member.pool for member in self._fleet.members())
        health = Health(next(filter(None, troubles), "ok"), self._fleet.roster().backend, pool)
        # One node's trouble must not have a load balancer drop every gateway.
        exchange.respond(
            503 if all(troubles) else 200,
            [(b"Server", b"firecell"), (b"Content-Type", _JSON)],
            msgspec.json.encode(health),
        )

    async def _signer(self, exchange: Exchange) -> str | None:
        """One of E2B's signed URLs names no sandbox, and only the node that has the token can tell."""
        if exchange.path != "/files" or "signature" not in (query := dict(parse_qsl(exchange.query, True))):
            return None
        operation = "read" if exchange.method == "GET" else "write"
        calls = (member.call("signer", operation, query) for member in self._fleet.members())
        return next((one for one in await asyncio.gather(*calls, return_exceptions=True) if isinstance(one, str)), None)

    async def _ask_owner(self, exchange: Exchange, subject: str) -> Reply:
        deadline = time.monotonic() + self._directory.patience_s
        # A large body is not kept, so it is sent only on fresh word.
        member = self._directory.recall(subject) if exchange.is_small else None
        found = Found(member) if member else None
        while time.monotonic() < deadline:
            found = found or await self._directory.find(subject, may_wake(exchange.method), deadline)
            try:
                reply = await exchange.ask(
                    found.member, subject=subject, is_final=found.is_final, lost_on=found.lost_on
                )
                if not reply.note.is_misdirected:
                    return reply
            except Unreached:
                pass
            found = None
        raise NodeLost(f"no node answers for {subject}")

    async def _ask_any(self, exchange: Exchange) -> Reply:
        for _ in range(_ATTEMPTS - 1):
            try:
                return await exchange.ask(self._fleet.any())
            except NodeLost:
                if not exchange.can_repeat:
                    raise
        return await exchange.ask(self._fleet.any())

    async def _ask_others(self, exchange: Exchange, first: Reply) -> list[Reply]:
        """With their bodies read. A node that is lost meanwhile has nothing to say."""

        async def ask(member: Member) -> Reply | None:
            try:
                await exchange.read(reply := await exchange.ask(member))
            except NodeLost:
                return None
            return reply

        asking = (ask(one) for one in self._fleet.members() if one is not first.member)
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
        if failure := next((one for one in outcomes if isinstance(one, BaseException)), None):
            raise failure
        return [one for one in outcomes if isinstance(one, Reply)]

    async def _search(self, exchange: Exchange, first: Reply) -> Reply:
        def doubt(reply: Reply) -> tuple[bool, float, bool, bool]:
            """A success, or else the answer of a node that knows something which the first does not."""
            is_as_first = (reply.status, reply.note.wanted) == (first.status, first.note.wanted)
            return reply.status >= 400, -(reply.note.named_at or 0), reply.status == 404, is_as_first

        await exchange.read(first)
        if not (exchange.is_whole and exchange.can_repeat):
            return first
        return min([first, *await self._ask_others(exchange, first)], key=doubt)

    async def _merge(self, exchange: Exchange, first: Reply) -> None:
        is_list = first.header(b"content-type").startswith(_JSON) and (await exchange.read(first)).startswith(b"[")
        if not (exchange.is_whole and (is_list or exchange.path in ("/metrics", "/api/kernelspecs"))):
            await exchange.relay(first)
            return
        await exchange.read(first)
        replies = [first, *await self._ask_others(exchange, first)]
        if failed := next((reply for reply in replies if reply.status != http.HTTPStatus.OK), None):
            await exchange.relay(failed)
            return
        bodies = {reply.member.node: reply.body or b"" for reply in replies}
        headers = first.headers(b"content-length", _NEXT_TOKEN)
        if first.note.page:
            pages = [
                (one.note.page, one.body or b"", bool(one.header(_NEXT_TOKEN))) for one in replies if one.note.page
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

    async def _place(self, exchange: Exchange, asked: Reply, wanted: Wanted) -> Reply:
        """A worker has checked the request and said what it needs. Until another has answered, nothing was made."""
        await exchange.read(asked)
        errand: dict[str, Any] = {"is_placed": True, "checkpoint": wanted.checkpoint}
        # If no node has the image, a worker says best what is wrong.
        if wanted.is_bound or not any(wanted.image in one.standing.images for one in self._fleet.members()):
            return await exchange.ask(asked.member, **errand)
        tried: frozenset[str] = frozenset()
        while True:
            async with self._placer.place(wanted, avoid=tried) as worker:
                tried |= {worker.node}
            try:
                if not (member := self._fleet.member(worker.node)):
                    continue
                reply = await exchange.ask(member, **errand)
            except NodeLost:
                continue
            others = [one for one in self._fleet.members() if one.node not in tried]
            if not (reply.note.is_full and others and len(tried) < _ATTEMPTS):
                return reply


def _may_be_anothers(exchange: Exchange, reply: Reply) -> bool:
    """An approval, a node, a snapshot by its name, or a creation that repeats an earlier one."""
    if reply.note.named_at is not None:
        return reply.status != http.HTTPStatus.CREATED
    return "idempotency-key" in exchange.headers if reply.note.wanted else reply.status == http.HTTPStatus.NOT_FOUND
