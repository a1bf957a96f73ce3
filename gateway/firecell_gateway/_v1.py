"""The /v1 routes: a thin translation to the library."""

import msgspec

from firecell._core.sandbox import LiveSandbox
from firecell._errors import InvalidRequest
from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate
from firecell_gateway._handler import Call, Route

NDJSON = "application/x-ndjson"


def _sandbox(call: Call) -> LiveSandbox:
    return call.manager.get(call.path["id"])


async def create_sandbox(call: Call) -> SandboxInfo:
    sandbox = await call.manager.create(call.request)
    call.response.set_header("Location", f"/v1/sandboxes/{sandbox.id}")
    return sandbox.info()


async def list_sandboxes(call: Call) -> list[SandboxInfo]:
    return [sandbox.info() for sandbox in call.manager.all()]


async def get_sandbox(call: Call) -> SandboxInfo:
    return _sandbox(call).info()


async def update_sandbox(call: Call) -> SandboxInfo:
    _sandbox(call).set_ttl(call.request.ttl)
    return _sandbox(call).info()


async def destroy_sandbox(call: Call) -> None:
    await _sandbox(call).destroy()


async def run_cell(call: Call) -> Execution | None:
    if NDJSON not in call.response.request.headers.get("Accept", ""):
        return await _sandbox(call).run(call.request)
    events = _sandbox(call).stream(call.request)
    await call.response.begin(NDJSON)
    async for event in events:
        await call.response.send(msgspec.json.encode(event) + b"\n")
    return None


async def interrupt_cell(call: Call) -> None:
    _sandbox(call).interrupt()


async def restart_kernel(call: Call) -> None:
    await _sandbox(call).restart()


async def write_file(call: Call) -> None:
    if call.response.request.headers.get("Content-Type", "").startswith("multipart/form-data"):
        raise InvalidRequest("send the file's own bytes as the body, not a multipart form")
    await _sandbox(call).files.write(call.path["path"], call.body, call.size)


async def read_file(call: Call) -> None:
    async with _sandbox(call).files.read(call.path["path"]) as (size, chunks):
        call.response.set_header("Content-Disposition", "attachment")
        await call.response.begin("application/octet-stream", size)
        async for chunk in chunks:
            await call.response.send(chunk)


async def delete_file(call: Call) -> None:
    await _sandbox(call).files.delete(call.path["path"])


_ALL = "/v1/sandboxes"
_ONE = f"{_ALL}/{{id}}"
_FILE = f"{_ONE}/files/{{path}}"

ROUTES = [
    Route("POST", _ALL, "Create a sandbox", create_sandbox, 201, SandboxRequest, SandboxInfo),
    Route("GET", _ALL, "List the running sandboxes", list_sandboxes, reply=list[SandboxInfo]),
    Route("GET", _ONE, "Describe a sandbox", get_sandbox, reply=SandboxInfo),
    Route("PATCH", _ONE, "Set when a sandbox expires", update_sandbox, 200, SandboxUpdate, SandboxInfo),
    Route("DELETE", _ONE, "Destroy a sandbox", destroy_sandbox, 204),
    Route("POST", f"{_ONE}/executions", "Run a cell", run_cell, 200, ExecutionRequest, Execution, events=Event),
    Route("POST", f"{_ONE}/interrupt", "Interrupt the running cell", interrupt_cell, 204),
    Route("POST", f"{_ONE}/restart", "Replace the kernel, keeping the files", restart_kernel, 204),
    Route("PUT", _FILE, "Store a file", write_file, 204, request=bytes),
    Route("GET", _FILE, "Fetch a file", read_file, reply=bytes),
    Route("DELETE", _FILE, "Delete a file", delete_file, 204),
]
