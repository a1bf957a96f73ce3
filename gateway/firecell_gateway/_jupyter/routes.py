"""Jupyter's HTTP routes. Their shapes are Jupyter's, so the OpenAPI document leaves them out."""

import http
from typing import Any

import msgspec
from msgspec import Struct

from firecell._errors import FileNotFound, SandboxNotFound
from firecell._models.callers import Caller
from firecell._models.parsing import build_request
from firecell._models.sandboxes import SandboxRequest
from firecell_gateway._jupyter import specs
from firecell_gateway._jupyter.kernels import JupyterKernel, KernelRegistry
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Handler, Route, open_to

KERNELS = "/api/kernels"
KERNEL = f"{KERNELS}/{{kernel}}"

# They describe the user's machine and its Jupyter server, and mean nothing in a sandbox.
_LEFT_OUT = ("KERNEL_WORKING_DIR", "KERNEL_LAUNCH_TIMEOUT")


class _StartRequest(Struct):
    name: str | None = None
    env: dict[str, str] | None = None


class _KernelModel(Struct):
    id: str
    name: str
    last_activity: str
    execution_state: str
    connections: int
    sandbox_id: str


class JupyterHandler(Handler):
    _protocol = "jupyter"

    def _authenticate(self) -> Caller:
        return self._access.same_origin_caller(self.request)

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        return error_document(status, detail)


def error_document(status: int, message: str) -> tuple[str, bytes]:
    return "application/json", msgspec.json.encode({"reason": http.HTTPStatus(status).phrase, "message": message})


class KernelRoutes:
    def __init__(self, kernels: KernelRegistry) -> None:
        self._kernels = kernels

    def routes(self) -> list[Route]:
        return open_to(
            Audience.SANDBOX_TOKEN,
            Route("GET", "/api/kernelspecs", "List the kernelspecs", self.list_specs),
            Route("GET", "/api/kernelspecs/{name}", "Describe a kernelspec", self.get_spec),
            Route("GET", "/kernelspecs/{name}/{file}", "Fetch a kernelspec's logo", self.get_logo),
            Route("GET", KERNELS, "List the kernels", self.list_kernels),
            Route("POST", KERNELS, "Start a kernel, or attach to one", self.start_kernel, 201, _StartRequest),
            Route("GET", KERNEL, "Describe a kernel", self.get_kernel),
            Route("DELETE", KERNEL, "Shut a kernel down", self.shut_down, 204),
            Route("POST", f"{KERNEL}/interrupt", "Interrupt a kernel", self.interrupt, 204),
            Route("POST", f"{KERNEL}/restart", "Restart a kernel", self.restart),
        )

    async def list_specs(self, call: Call) -> dict[str, Any]:
        others = [kernel.sandbox for kernel in self._kernels.all(call.view) if not kernel.is_jupyters]
        listed = [specs.default_spec(), *map(specs.image_spec, call.view.image_names())]
        listed += map(specs.attaching_spec, others[-specs.MAX_LISTED_SANDBOXES :])
        return {"default": specs.DEFAULT, "kernelspecs": {spec["name"]: spec for spec in listed}}

    async def get_spec(self, call: Call) -> dict[str, Any]:
        if image := _image_of(call, call.path["name"]):
            return specs.image_spec(image)
        kernel = self._named_by(call, call.path["name"])
        return specs.attaching_spec(kernel.sandbox) if kernel else specs.default_spec()

    async def get_logo(self, call: Call) -> None:
        if (call.path["name"], call.path["file"]) != (specs.DEFAULT, specs.LOGO_FILE):
            raise FileNotFound("there is no such kernelspec resource")
        call.response.set_header("Content-Type", "image/svg+xml")
        call.response.write(specs.LOGO)

    async def list_kernels(self, call: Call) -> list[_KernelModel]:
        return [_model(kernel) for kernel in self._kernels.all(call.view)]

    async def start_kernel(self, call: Call) -> _KernelModel:
        image = _image_of(call, spec_name := call.request.name or specs.DEFAULT)
        kernel = None if image else self._named_by(call, spec_name)
        if kernel is None:
            env = {name: value for name, value in (call.request.env or {}).items() if name not in _LEFT_OUT}
            kernel = await self._kernels.start(
                call.view, build_request(SandboxRequest, image=image, env=env, metadata={"origin": "jupyter"})
            )
        call.response.set_header("Location", KERNEL.format(kernel=kernel.sandbox.kernel_id))
        return _model(kernel)

    async def get_kernel(self, call: Call) -> _KernelModel:
        return _model(self._kernels.get(call.view, call.path["kernel"]))

    async def shut_down(self, call: Call) -> None:
        """Destroy the sandbox if Jupyter started it. A server that stops asks this for attached kernels too."""
        kernel = self._kernels.get(call.view, call.path["kernel"])
        if kernel.is_jupyters and not call.caller.sandbox_id:
            await kernel.sandbox.destroy("its kernel was shut down")

    async def interrupt(self, call: Call) -> None:
        self._kernels.get(call.view, call.path["kernel"]).sandbox.interrupt()

    async def restart(self, call: Call) -> _KernelModel:
        kernel = self._kernels.get(call.view, call.path["kernel"])
        await kernel.sandbox.restart_for_client()
        return _model(kernel)

    def _named_by(self, call: Call, spec_name: str) -> JupyterKernel | None:
        """Return the kernel that a kernelspec attaches to, or None for the kernelspec that starts a sandbox."""
        if spec_name == specs.DEFAULT:
            return None
        for kernel in self._kernels.all(call.view):
            if kernel.sandbox.id == spec_name and not kernel.is_jupyters:
                return kernel
        raise SandboxNotFound(
            f"there is no kernelspec {spec_name[:100]!r}; ask for {specs.DEFAULT!r}, or a running /v1 sandbox's id"
        )


def _image_of(call: Call, spec_name: str) -> str | None:
    image = spec_name.removeprefix(f"{specs.DEFAULT}-")
    return image if image != spec_name and image in call.view.image_names() else None


def _model(kernel: JupyterKernel) -> _KernelModel:
    sandbox = kernel.sandbox
    return _KernelModel(
        id=sandbox.kernel_id,
        # Also for a sandbox that was attached to: a notebook saves this name, and outlives the sandbox.
        name=specs.name_for(sandbox.stored().shape.image_name),
        last_activity=sandbox.last_activity.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        execution_state="busy" if sandbox.is_busy else "idle",
        connections=kernel.sessions.connections,
        sandbox_id=sandbox.id,
    )
