"""Sandboxes and their kernels."""

from msgspec import Struct

from firecell._models.keys import TenantName
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, SANDBOXES, Call, Route, open_to


class _ListQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    tenant: TenantName | None = None


async def create_sandbox(call: Call) -> SandboxInfo:
    sandbox = await call.view.create(call.request)
    call.response.set_header("Location", SANDBOX.format(id=sandbox.id))
    return sandbox.info()


async def list_sandboxes(call: Call) -> list[SandboxInfo]:
    return [sandbox.info() for sandbox in call.view.sandboxes() if call.query.tenant in (None, sandbox.stored().tenant)]


async def get_sandbox(call: Call) -> SandboxInfo:
    return call.sandbox.info()


async def get_usage(call: Call) -> list[UsageSample]:
    return await call.view.sandbox(call.path["id"]).usage.samples()


async def update_sandbox(call: Call) -> SandboxInfo:
    call.sandbox.set_ttl(call.request.ttl)
    return call.sandbox.info()


async def destroy_sandbox(call: Call) -> None:
    await call.sandbox.destroy()


async def interrupt_cell(call: Call) -> None:
    call.sandbox.interrupt()


async def restart_kernel(call: Call) -> None:
    await call.sandbox.restart()


ROUTES = [
    *open_to(
        Audience.SANDBOX_TOKEN,
        Route(
            "GET",
            SANDBOXES,
            "List the sandboxes, running and paused",
            list_sandboxes,
            reply=list[SandboxInfo],
            query=_ListQuery,
        ),
        Route("GET", SANDBOX, "Describe a sandbox", get_sandbox, reply=SandboxInfo),
        Route("GET", f"{SANDBOX}/usage", "Sample its CPU, memory and disk", get_usage, reply=list[UsageSample]),
        Route("POST", f"{SANDBOX}/interrupt", "Interrupt each context's running cell", interrupt_cell, 204),
        Route("POST", f"{SANDBOX}/restart", "Replace the kernel, keeping the files", restart_kernel, 204),
    ),
    *open_to(
        Audience.TENANT,
        Route("POST", SANDBOXES, "Create a sandbox", create_sandbox, 201, SandboxRequest, SandboxInfo),
        Route("PATCH", SANDBOX, "Set when a sandbox expires", update_sandbox, 200, SandboxUpdate, SandboxInfo),
        Route("DELETE", SANDBOX, "Destroy a sandbox", destroy_sandbox, 204),
    ),
]
