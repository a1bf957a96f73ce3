"""`box.contexts`: the kernels of one sandbox."""

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote

from firecell._errors import ContextNotFound
from firecell._models.contexts import ContextInfo, ContextRequest, Language
from firecell._models.parsing import build_request
from firecell._sdk.loop import background_loop

if TYPE_CHECKING:
    from firecell._sandbox.sandbox import LiveSandbox
    from firecell._sdk.remote import Gateway


class ContextLine(Protocol):
    """Its methods are called on the background loop."""

    async def create(self, request: ContextRequest) -> ContextInfo: ...

    async def all(self) -> list[ContextInfo]: ...

    async def interrupt(self, context_id: str) -> None: ...

    async def restart(self, context_id: str) -> None: ...

    async def remove(self, context_id: str) -> None: ...


class EmbeddedContexts:
    def __init__(self, sandbox: Callable[[], "LiveSandbox"]) -> None:
        self._sandbox = sandbox

    async def create(self, request: ContextRequest) -> ContextInfo:
        return await self._sandbox().contexts.create(request)

    async def all(self) -> list[ContextInfo]:
        return self._sandbox().contexts.all()

    async def interrupt(self, context_id: str) -> None:
        self._sandbox().contexts.interrupt(context_id)

    async def restart(self, context_id: str) -> None:
        await self._sandbox().contexts.restart(context_id)

    async def remove(self, context_id: str) -> None:
        await self._sandbox().contexts.remove(context_id)


class RemoteContexts:
    def __init__(self, gateway: "Gateway", path: str) -> None:
        self._gateway = gateway
        self._path = path

    async def create(self, request: ContextRequest) -> ContextInfo:
        return await self._gateway.call("POST", self._path, ContextInfo, request, patient=True)

    async def all(self) -> list[ContextInfo]:
        return await self._gateway.call("GET", self._path, list[ContextInfo])

    async def interrupt(self, context_id: str) -> None:
        await self._gateway.call("POST", f"{self._one(context_id)}/interrupt", type(None))

    async def restart(self, context_id: str) -> None:
        await self._gateway.call("POST", f"{self._one(context_id)}/restart", type(None), patient=True)

    async def remove(self, context_id: str) -> None:
        await self._gateway.call("DELETE", self._one(context_id), type(None), patient=True)

    def _one(self, context_id: str) -> str:
        # As part of a path, `..` would name the sandbox itself.
        if not context_id.isalnum():
            raise ContextNotFound(f"this sandbox has no context {context_id[:100]!r}")
        return f"{self._path}/{quote(context_id)}"


class Contexts:
    """Each context is a kernel with its own variables, queue and working folder. They share the sandbox's files."""

    def __init__(self, line: ContextLine) -> None:
        self._line = line

    def create(self, language: Language | None = None, *, cwd: str | None = None) -> ContextInfo:
        """Start a kernel, by default Python's. Give what this returns to `run` as its `context`."""
        return background_loop().wait(self._line.create(build_request(ContextRequest, language=language, cwd=cwd)))

    def list(self) -> builtins.list[ContextInfo]:
        """Oldest first, with the default one of each language that has been used."""
        return background_loop().wait(self._line.all())

    def interrupt(self, context: ContextInfo | str) -> None:
        """Stop its running cell, and leave the other contexts alone."""
        background_loop().wait(self._line.interrupt(_id_of(context)))

    def restart(self, context: ContextInfo | str) -> None:
        """Replace its kernel. Its variables and processes are lost."""
        background_loop().wait(self._line.restart(_id_of(context)))

    def remove(self, context: ContextInfo | str) -> None:
        """End its kernel and its running cell. Cells that wait for it are not run."""
        background_loop().wait(self._line.remove(_id_of(context)))


class AsyncContexts:
    """Each method does what the one of the same name on `Contexts` does."""

    def __init__(self, line: ContextLine) -> None:
        self._line = line

    async def create(self, language: Language | None = None, *, cwd: str | None = None) -> ContextInfo:
        request = build_request(ContextRequest, language=language, cwd=cwd)
        return await background_loop().wait_async(self._line.create(request))

    async def list(self) -> builtins.list[ContextInfo]:
        return await background_loop().wait_async(self._line.all())

    async def interrupt(self, context: ContextInfo | str) -> None:
        await background_loop().wait_async(self._line.interrupt(_id_of(context)))

    async def restart(self, context: ContextInfo | str) -> None:
        await background_loop().wait_async(self._line.restart(_id_of(context)))

    async def remove(self, context: ContextInfo | str) -> None:
        await background_loop().wait_async(self._line.remove(_id_of(context)))


def reference(context: ContextInfo | str | None) -> str | None:
    return None if context is None else _id_of(context)


def _id_of(context: ContextInfo | str) -> str:
    return context.id if isinstance(context, ContextInfo) else context
