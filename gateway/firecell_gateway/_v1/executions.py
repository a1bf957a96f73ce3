"""Cells, and the records of them."""

import asyncio

from firecell._errors import InvalidRequest
from firecell._models.executions import (
    DEFAULT_TEXT_CHARS,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    FetchQuery,
    FollowQuery,
    OutputQuery,
    TextQuery,
)
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import NDJSON, PLAIN_TEXT, SANDBOX, Call, Route, TextReply, open_to

_ALL = f"{SANDBOX}/executions"
_ONE = f"{_ALL}/{{execution}}"
_NOTEBOOK = "application/x-ipynb+json"


async def run_cell(call: Call) -> Execution | TextReply | ExecutionInfo | None:
    max_chars = _text_budget(call)
    key = call.response.request.headers.get("Idempotency-Key")
    if NDJSON in call.header("Accept"):
        execution_id, events = call.sandbox.executions.stream(call.request, key)
        call.response.set_header("Execution-Id", execution_id)
        await call.response.send_json_lines(events)
        return None
    if "respond-async" in call.header("Prefer").lower():
        return _accepted(call, call.sandbox.executions.submit(call.request, key))
    return await _reply(call, await call.sandbox.executions.run(call.request, key), max_chars)


async def list_executions(call: Call) -> list[ExecutionInfo]:
    return call.sandbox.executions.all()


async def get_execution(call: Call) -> Execution | TextReply | ExecutionInfo:
    max_chars = _text_budget(call)
    if not call.query.wait and (info := call.sandbox.executions.unfinished(call.path["execution"])):
        return _accepted(call, info)
    return await _reply(call, await call.sandbox.executions.outcome(call.path["execution"]), max_chars)


async def follow_execution(call: Call) -> None:
    await call.response.send_json_lines(call.sandbox.executions.follow(call.path["execution"], call.query.skip))


async def get_output(call: Call) -> None:
    await call.response.send_all(PLAIN_TEXT, call.sandbox.executions.output(call.path["execution"], call.query.stream))


async def get_notebook(call: Call) -> None:
    await call.response.send_all(_NOTEBOOK, call.sandbox.executions.notebook())


def _text_budget(call: Call) -> int | None:
    """Return the most characters of text that the client wants, or None if it wants JSON."""
    call.response.add_header("Vary", "Accept")
    max_chars: int | None = call.query.max_chars
    if call.prefers_text() and NDJSON not in call.header("Accept"):
        return DEFAULT_TEXT_CHARS if max_chars is None else max_chars
    if max_chars is not None:
        raise InvalidRequest("in the query: `max_chars` needs the header `Accept: text/plain`")
    return None


async def _reply(call: Call, execution: Execution, max_chars: int | None) -> Execution | TextReply:
    if max_chars is None:
        return execution
    # A large outcome would hold up every other sandbox.
    text = await asyncio.to_thread(execution.to_text, max_chars)
    call.response.set_header("Execution-Id", execution.id)
    call.response.set_header("Execution-Status", execution.status)
    return TextReply(text)


def _accepted(call: Call, info: ExecutionInfo) -> ExecutionInfo:
    call.response.set_status(202)
    call.response.set_header("Location", _ONE.format(id=call.sandbox.id, execution=info.id))
    return info


_RUN_HEADERS = {
    "Idempotency-Key": "A request that repeats an earlier one's key runs nothing, and gets that one's execution.",
    "Prefer": "With `respond-async`, the reply is 202 at once.",
}

ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route(
        "POST",
        _ALL,
        "Run a cell",
        run_cell,
        200,
        ExecutionRequest,
        Execution,
        events=Event,
        accepted=ExecutionInfo,
        query=TextQuery,
        offers_text=True,
        headers=_RUN_HEADERS,
    ),
    Route("GET", _ALL, "List the cells that were sent", list_executions, reply=list[ExecutionInfo]),
    Route(
        "GET",
        _ONE,
        "Fetch an outcome",
        get_execution,
        reply=Execution,
        accepted=ExecutionInfo,
        query=FetchQuery,
        offers_text=True,
    ),
    Route("GET", f"{_ONE}/events", "Follow a cell from its start", follow_execution, events=Event, query=FollowQuery),
    Route(
        "GET", f"{_ONE}/output", "Fetch a cell's text", get_output, reply=bytes, media=(PLAIN_TEXT,), query=OutputQuery
    ),
    Route("GET", f"{SANDBOX}/notebook", "Fetch the history", get_notebook, reply=bytes, media=(_NOTEBOOK,)),
)
