"""A sandbox's contexts."""

from firecell._models.contexts import ContextInfo, ContextRequest
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_ALL = f"{SANDBOX}/contexts"
_ONE = f"{_ALL}/{{context}}"


async def create_context(call: Call) -> ContextInfo:
    context = await (sandbox := call.sandbox).contexts.create(call.request)
    call.response.set_header("Location", _ONE.format(id=sandbox.id, context=context.id))
    return context


async def list_contexts(call: Call) -> list[ContextInfo]:
    return call.sandbox.contexts.all()


async def get_context(call: Call) -> ContextInfo:
    return call.sandbox.contexts.get(call.path["context"])


async def interrupt_context(call: Call) -> None:
    call.sandbox.contexts.interrupt(call.path["context"])


async def restart_context(call: Call) -> None:
    await call.sandbox.contexts.restart(call.path["context"])


async def remove_context(call: Call) -> None:
    await call.sandbox.contexts.remove(call.path["context"])


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("POST", _ALL, "Start another kernel", create_context, 201, ContextRequest, ContextInfo),
    Route("GET", _ALL, "List the contexts, oldest first", list_contexts, reply=list[ContextInfo]),
    Route("GET", _ONE, "Describe a context", get_context, reply=ContextInfo),
    Route("POST", f"{_ONE}/interrupt", "Interrupt a context's running cell", interrupt_context, 204),
    Route("POST", f"{_ONE}/restart", "Replace a context's kernel", restart_context, 204),
    Route("DELETE", _ONE, "End a context's kernel, and forget it", remove_context, 204),
)
