"""Cells, and the records of them."""

from firecell._models.executions import (
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    FetchQuery,
    FollowQuery,
    OutputQuery,
)
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import NDJSON, SANDBOX, Call, Route, open_to

_ALL = f"{SANDBOX}/executions"
_ONE = f"{_ALL}/{{execution}}"
_TEXT = "text/plain; charset=utf-8"
_NOTEBOOK = "application/x-ipynb+json"


async def run_cell(call: Call) -> Execution | ExecutionInfo | None:
    key = call.response.request.headers.get("Idempotency-Key")
    if NDJSON in call.header("Accept"):
        execution_id, events = call.sandbox.executions.stream(call.request, key)
        call.response.set_header("Execution-Id", execution_id)
        await call.response.send_json_lines(events)
        return None
    if "respond-async" in call.header("Prefer").lower():
        return _accepted(call, call.sandbox.executions.submit(call.request, key))
    return await call.sandbox.executions.run(call.request, key)


async def list_executions(call: Call) -> list[ExecutionInfo]:
    return call.sandbox.executions.all()


async def get_execution(call: Call) -> Execution | ExecutionInfo:
    if not call.query.wait and (info := call.sandbox.executions.unfinished(call.path["execution"])):
        return _accepted(call, info)
    return await call.sandbox.executions.outcome(call.path["execution"])


async def follow_execution(call: Call) -> None:
    await call.response.send_json_lines(call.sandbox.executions.follow(call.path["execution"], call.query.skip))


async def get_output(call: Call) -> None:
    await call.response.send_all(_TEXT, call.sandbox.executions.output(call.path["execution"], call.query.stream))


async def get_notebook(call: Call) -> None:
    await call.response.send_all(_NOTEBOOK, call.sandbox.executions.notebook())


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
        headers=_RUN_HEADERS,
    ),
    Route("GET", _ALL, "List the cells that were sent", list_executions, reply=list[ExecutionInfo]),
    Route("GET", _ONE, "Fetch an outcome", get_execution, reply=Execution, accepted=ExecutionInfo, query=FetchQuery),
    Route("GET", f"{_ONE}/events", "Follow a cell from its start", follow_execution, events=Event, query=FollowQuery),
    Route("GET", f"{_ONE}/output", "Fetch a cell's text", get_output, reply=bytes, media=(_TEXT,), query=OutputQuery),
    Route("GET", f"{SANDBOX}/notebook", "Fetch the history", get_notebook, reply=bytes, media=(_NOTEBOOK,)),
)
