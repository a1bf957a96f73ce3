"""The code interpreter's routes: cells and contexts."""

import asyncio
import json
import time
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from firecell._config import Config
from firecell._errors import SandboxNotFound
from firecell._models.contexts import LANGUAGES, ContextInfo, ContextRequest, canonical_language
from firecell._models.executions import EndEvent, Event, ExecutionRequest, Result, ResultEvent, TextEvent
from firecell._models.parsing import build_request
from firecell._models.text.fitting import notice
from firecell._models.text.notices import loss_notice
from firecell._sandbox.contexts import ContextService
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b.charts import Json
from firecell_gateway._e2b.handlers import kept_alive, sandbox_for_traffic
from firecell_gateway._e2b.options import refuse_if
from firecell_gateway._e2b.results import TableFetcher, lacks_data, result_of
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import NDJSON, Call, Route, open_to

_KEEPALIVE_S = 5
_MAX_LATE_BYTES, _BYTES_PER_RESULT = 16 * 2**20, 2**14
_LONGEST_TIMEOUT_S = 86_400


class _Execute(Struct, kw_only=True, forbid_unknown_fields=True):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(Struct, kw_only=True, forbid_unknown_fields=True):
    language: str | None = None
    cwd: str | None = None


def execute_route(config: Config) -> Route:
    async def e2b_execute(call: Call) -> None:
        sandbox, asked = sandbox_for_traffic(call), call.request
        request = build_request(
            ExecutionRequest,
            code=asked.code,
            context=asked.context_id,
            language=_language(asked.language),
            env=asked.env_vars or None,
            # The SDKs keep their timeout to themselves, and hang up when it has passed.
            timeout=config.limits.max.timeout or _LONGEST_TIMEOUT_S,
        )
        execution_id, events = sandbox.executions.stream(request)
        try:
            await call.response.begin(NDJSON)
            async with kept_alive(call.response, _line({"type": "keepalive"}), _KEEPALIVE_S) as send:
                async for message in _messages(sandbox, events):
                    await send(_line(message))
                    # A quick client never makes `send` wait, and a result can be much work.
                    await asyncio.sleep(0)
        finally:
            sandbox.executions.withdraw(execution_id)

    return Route("POST", "/execute", "", e2b_execute, request=_Execute, audience=Audience.SANDBOX_TOKEN)


async def _messages(sandbox: LiveSandbox, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
    # From the first table whose rest must be fetched, results wait for the cell's end, and so keep their order.
    late: list[Result] = []
    audit = sandbox.auditor.services
    # The rest of a table passes neither hooks nor masking.
    room = 0 if audit.hooks.after or audit.masks_outputs else _MAX_LATE_BYTES
    async for event in events:
        if isinstance(event, TextEvent) and event.text:
            yield {"type": event.stream, "text": event.text, "timestamp": time.time_ns()}
        elif isinstance(event, ResultEvent) and (late or lacks_data(event.result)):
            late.append(event.result)
            if (room := room - len(msgspec.json.encode(event.result)) - _BYTES_PER_RESULT) < 0:
                for result in late:
                    yield result_of(result)
                late.clear()
        elif isinstance(event, ResultEvent):
            yield result_of(event.result)
        elif isinstance(event, EndEvent):
            execution = event.execution
    if sandbox.end_reason:
        raise SandboxNotFound(sandbox.end_reason)
    if execution.losses:
        # The SDKs have no other place for it.
        yield {"type": "stderr", "text": f"{notice(loss_notice(execution.losses))}\n", "timestamp": time.time_ns()}
    tables = TableFetcher(sandbox.queries)
    for result in late:
        data = await tables.data_of(result.table) if result.table and lacks_data(result) else None
        yield result_of(result) | ({} if data is None else {"data": data})
    if execution.execution_count is not None:
        yield {"type": "number_of_executions", "execution_count": execution.execution_count}
    if error := execution.error:
        yield {"type": "error", "name": error.name, "value": error.message, "traceback": error.traceback}
    yield {"type": "end_of_execution"}


def _line(message: Json) -> bytes:
    """Encode a message in ASCII, since the SDKs split lines and decode chunks in ways that spoil other characters."""
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def _language(name: str | None) -> str | None:
    if not name:
        return None
    language = canonical_language(name.lower().strip())
    refuse_if(language not in LANGUAGES, f"the language {name[:100]!r}", f"it has {', '.join(LANGUAGES)}")
    return language


def _context_of(info: ContextInfo) -> Json:
    return {"id": info.id, "language": info.language, "cwd": info.cwd}


async def e2b_create_context(call: Call) -> Json:
    sandbox = sandbox_for_traffic(call)
    request = build_request(ContextRequest, language=_language(call.request.language), cwd=call.request.cwd or None)
    return _context_of(await sandbox.contexts.create(request))


async def e2b_list_contexts(call: Call) -> list[Json]:
    contexts = sandbox_for_traffic(call).contexts
    unused, (first, *others) = await contexts.unused_defaults(), contexts.all()
    return list(map(_context_of, [first, *unused, *others]))


async def e2b_restart_context(call: Call) -> None:
    if await _is_made(contexts := sandbox_for_traffic(call).contexts, call.path["context"]):
        await contexts.restart(call.path["context"])


async def e2b_remove_context(call: Call) -> None:
    if await _is_made(contexts := sandbox_for_traffic(call).contexts, call.path["context"]):
        await contexts.remove(call.path["context"])


async def _is_made(contexts: ContextService, context_id: str) -> bool:
    """Say whether a context has a kernel. A language's default one is listed before its first use."""
    return context_id not in LANGUAGES or all(info.id != context_id for info in await contexts.unused_defaults())


CONTEXT_ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("POST", "/contexts", "", e2b_create_context, request=_NewContext),
    Route("GET", "/contexts", "", e2b_list_contexts),
    Route("POST", "/contexts/{context}/restart", "", e2b_restart_context, 204),
    Route("DELETE", "/contexts/{context}", "", e2b_remove_context, 204),
)
