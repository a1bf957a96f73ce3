"""The operations on a sandbox's contexts: list, create, interrupt, restart and remove."""

import contextlib
import secrets
from collections.abc import AsyncIterator

from firecell._agent.client import AgentRefused, unreachable
from firecell._agent.protocol import CheckContext
from firecell._audit.auditor import Auditor
from firecell._errors import CapacityExceeded, ContextNotFound, InvalidRequest, LanguageUnavailable
from firecell._kernels.context import Context
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import Kernel
from firecell._models.contexts import (
    HOME,
    LANGUAGES,
    MAX_CONTEXTS,
    ContextInfo,
    ContextRequest,
    absolute_folder,
    canonical_language,
)
from firecell._models.stored import StoredContext
from firecell._sandbox.lifecycle import Lifecycle
from firecell_guest._wire import WireError


class ContextService:
    def __init__(self, lifecycle: Lifecycle, auditor: Auditor) -> None:
        self._lifecycle = lifecycle
        self._set = lifecycle.contexts
        self._auditor = auditor

    def all(self) -> list[ContextInfo]:
        """List them in the order in which they were made."""
        return [context.info() for context in self._set.listed()]

    async def unused_defaults(self) -> list[ContextInfo]:
        """Describe the default context of each of the image's languages that has none yet."""
        found = []
        async with self._lifecycle.awake() as instance:
            for language in sorted(set(LANGUAGES) - {context.id for context in self._set.listed()}):
                with contextlib.suppress(LanguageUnavailable, InvalidRequest):
                    await _check_can_start(instance, language, HOME)
                    found.append(ContextInfo(id=language, language=language, cwd=HOME, is_default=True))
        return found

    def get(self, context_id: str) -> ContextInfo:
        return self._listed(context_id).info()

    async def create(self, request: ContextRequest) -> ContextInfo:
        """Make a context, and wait until its kernel is ready."""
        language, cwd = canonical_language(request.language), absolute_folder(request.cwd)
        context = self._set.new(f"cx{secrets.token_hex(10)}", language, cwd)
        await self._lifecycle.jobs.run(self._create(context))
        return context.info()

    async def restart(self, context_id: str, for_client: bool = False) -> None:
        """End a context's running cell, and give those that wait a new kernel.

        A restart `for_client`, a Jupyter client, is news to the API's next cell and to no Jupyter client.
        """
        await self._lifecycle.jobs.run(self._restart(self._listed(context_id), for_client))

    def interrupt(self, context_id: str) -> None:
        context = self._set.get(context_id) or self._listed(context_id)
        self._auditor.interrupt(context_id)
        context.interrupt()

    async def remove(self, context_id: str) -> None:
        """Remove a context, and end its running cell. A language's default context comes back when it is next used."""
        if (context := self._listed(context_id)).is_main:
            raise InvalidRequest("a sandbox's first context cannot be removed; restart it instead")
        await self._lifecycle.jobs.run(self._remove(context))

    async def kill(self, context: Context) -> None:
        async with self._lifecycle.awake():
            if context.is_listed:
                await context.kernel.kill()

    def check_known(self, context_id: str) -> None:
        if context_id not in LANGUAGES:
            self._listed(context_id)

    def for_cell(self, context_id: str) -> Context:
        """Return the context in which a cell queues. If it is not listed, `kernel_of` later adds it or refuses."""
        return self._set.get(context_id) or self._set.new(context_id, context_id)

    def for_table(self, handle: str) -> Context:
        """Return the context that keeps a table. A handle ends in its context's id, unless that is the main one."""
        others = (one for one in self._set.listed() if one.language == "python" and not one.is_main)
        return next((one for one in others if handle.endswith(one.id)), self._set.main)

    async def kernel_of(self, context: Context) -> Kernel:
        """Wake the sandbox and return a locked context's kernel. The context may have been removed, or be new."""
        instance = await self._lifecycle.wake()
        if context.is_being_removed or not (context.is_listed or context.is_default):
            raise ContextNotFound(f"the context {context.id} was removed")
        if not context.is_listed:
            await self._add(context, instance)
        return context.kernel

    def _listed(self, context_id: str) -> Context:
        if (context := self._set.get(context_id)) and context.is_listed:
            return context
        raise ContextNotFound(f"this sandbox has no context {context_id[:100]!r}")

    @contextlib.asynccontextmanager
    async def _locked(self, context: Context) -> AsyncIterator[Instance]:
        async with self._lifecycle.locks.context(context):
            yield await self._lifecycle.wake()

    async def _add(self, context: Context, instance: Instance) -> None:
        await _check_can_start(instance, context.language, context.cwd)
        instance.check_not_ended()
        if len(self._set.listed()) >= MAX_CONTEXTS:
            raise CapacityExceeded(f"a sandbox has at most {MAX_CONTEXTS} contexts; remove one first")
        stored = StoredContext(id=context.id, language=context.language, cwd=context.cwd)
        self._set.add(context, instance.add_kernel(stored))
        self._lifecycle.stored.refresh()
        self._auditor.record("context_created", context=context.id, language=context.language, cwd=context.cwd)

    async def _create(self, context: Context) -> None:
        async with self._locked(context) as instance:
            await self._add(context, instance)
            try:
                await _start(context)
            except BaseException:
                if not instance.failure:
                    await self._drop(context, instance)
                raise

    async def _restart(self, context: Context, for_client: bool) -> None:
        self._auditor.record("restart", **({} if context.is_main else {"context": context.id}))
        context.restarts_for_clients += for_client
        try:
            await self.kill(context)
        finally:
            context.restarts_for_clients -= for_client
        if not for_client:
            context.mark_reported(context.deaths)
        # Otherwise a waiting cell starts the new kernel, and the restart need not wait for it.
        if not context.lock.locked():
            async with self._locked(context):
                if context.is_listed:
                    await _start(context)

    async def _remove(self, context: Context) -> None:
        self._auditor.interrupt(context.id)
        context.is_being_removed = True
        try:
            await self.kill(context)
            async with self._locked(context) as instance:
                if context.is_listed:
                    await self._drop(context, instance)
        finally:
            context.is_being_removed = False

    async def _drop(self, context: Context, instance: Instance) -> None:
        await context.kernel.kill(removes_context=True)
        self._set.remove(context)
        instance.drop_kernel(context.id)
        context.mark_reported(context.deaths)
        self._auditor.record("context_removed", context=context.id)


async def _start(context: Context) -> None:
    await context.kernel.ensure_started()
    # Only the start of another kernel is waited for. The next cell tells how the main one fared.
    if not context.is_main:
        context.kernel.check_started("the context has no kernel")


async def _check_can_start(instance: Instance, language: str, cwd: str) -> None:
    try:
        await instance.agent.call(CheckContext(language, cwd))
    except (OSError, WireError) as error:
        raise unreachable(error) from None
    except AgentRefused as refusal:
        if refusal.code != "language":
            raise InvalidRequest(f"{cwd[:200]!r} cannot be a context's `cwd`: {refusal.message}") from None
        raise LanguageUnavailable(
            f"this sandbox's image has no kernel for {language}. The `polyglot` image has one: build it with "
            '`firecell image build polyglot`, and create the sandbox with image="polyglot".'
        ) from None
