"""`box.contexts`."""

import builtins

from firecell._models.contexts import ContextInfo, ContextRequest, Language
from firecell._models.parsing import build_request
from firecell._sdk.twins import SandboxPart, blocking, on_loop


class AsyncContexts(SandboxPart):
    """`Contexts` for asyncio."""

    @on_loop
    async def create(self, language: Language | None = None, *, cwd: str | None = None) -> ContextInfo:
        """Start a kernel, by default Python's. Give what this returns to `run` as its `context`."""
        return await self._driver.contexts.create(build_request(ContextRequest, language=language, cwd=cwd))

    @on_loop
    async def list(self) -> builtins.list[ContextInfo]:
        """List the contexts, oldest first, with the default one of each language that has been used."""
        return await self._driver.contexts.list()

    @on_loop
    async def interrupt(self, context: ContextInfo | str) -> None:
        """Stop a context's running cell, and leave the other contexts alone."""
        await self._driver.contexts.interrupt(context_id(context))

    @on_loop
    async def restart(self, context: ContextInfo | str) -> None:
        """Replace a context's kernel. Its variables and processes are lost."""
        await self._driver.contexts.restart(context_id(context))

    @on_loop
    async def remove(self, context: ContextInfo | str) -> None:
        """End a context's kernel and its running cell. Cells that wait for it are not run."""
        await self._driver.contexts.remove(context_id(context))


class Contexts(SandboxPart):
    """A sandbox's kernels. Each has its own variables, queue and working folder, and all share the files."""

    create = blocking(AsyncContexts.create)
    list = blocking(AsyncContexts.list)
    interrupt = blocking(AsyncContexts.interrupt)
    restart = blocking(AsyncContexts.restart)
    remove = blocking(AsyncContexts.remove)


def context_id(context: ContextInfo | str) -> str:
    return context.id if isinstance(context, ContextInfo) else context
