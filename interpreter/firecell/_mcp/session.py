"""One client's sandbox: started by its first call, used by one call at a time, and ended when it is left unused."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from mcp import types

from firecell._errors import BackendUnavailable, CapacityExceeded, FirecellError, SandboxNotFound
from firecell._mcp.replies import ToolReply
from firecell._mcp.tools import Tool, ToolCall
from firecell._models.executions import DEFAULT_TIMEOUT_S
from firecell._models.sandboxes import MAX_TTL_S, longest_ttl
from firecell._models.text.advice import advised
from firecell._models.text.fitting import fit_text
from firecell._sdk.sandbox import AsyncSandbox
from firecell._util.tasks import TaskScope

_MAX_WAITING_CALLS = 64
_PROGRESS_S = 10.0
_LEASE_MARGIN_S = 3600.0

_log = logging.getLogger(__name__)


@dataclass
class SessionRegistry:
    """The settings that all sessions share, and in `holders` the sessions that have a sandbox, or are starting one."""

    new_sandbox: Callable[[], AsyncSandbox]
    max_sandboxes: int
    idle_s: float
    max_chars: int
    holders: set["McpSession"] = field(default_factory=set)

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in list(self.holders)))


class McpSession:
    def __init__(self, registry: SessionRegistry) -> None:
        self._registry = registry
        self._box: AsyncSandbox | None = None
        self._lock = asyncio.Lock()
        self._jobs = TaskScope("an MCP call")
        self._idle_timer: asyncio.TimerHandle | None = None
        self._lease_ends = 0.0
        self._is_closed = False
        self._unreported_end: str | None = None
        self._notices: list[str] = []

    async def call(self, tool: Tool, report_progress: Callable[[float], Awaitable[None]]) -> types.CallToolResult:
        """Run a tool in a task of its own, so that a cancelled call holds the lock until its cell has stopped."""
        if len(self._jobs) >= _MAX_WAITING_CALLS:
            return self._refusal(f"{_MAX_WAITING_CALLS} calls are already waiting").to_result([])
        cancelled = asyncio.get_running_loop().create_future()
        job = self._jobs.spawn(self._call_with_lock(tool, cancelled))
        started = time.monotonic()
        try:
            # Clients that ask for progress wait longer for as long as they get it.
            while not (await asyncio.wait([job], timeout=_PROGRESS_S))[0]:
                await report_progress(round(time.monotonic() - started))
        finally:
            cancelled.set_result(None)
        reply = job.result()
        assert reply
        notices, self._notices = self._notices, []
        return reply.to_result(notices)

    async def close(self) -> None:
        """End the sandbox, with what runs in it. One that is still starting is ended by its own call."""
        self._is_closed = True
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._box:
            await self._release()
        await self._jobs.join()

    async def _call_with_lock(self, tool: Tool, cancelled: asyncio.Future[None]) -> ToolReply | None:
        async with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            try:
                return await self._call(tool, cancelled)
            except FirecellError as error:
                return self._refusal(_told(error))
            finally:
                if self._is_closed:
                    await self._release()
                elif self._box:
                    self._idle_timer = asyncio.get_running_loop().call_later(self._registry.idle_s, self._on_idle)

    async def _call(self, tool: Tool, cancelled: asyncio.Future[None]) -> ToolReply | None:
        if cancelled.done():
            return None
        if not (self._box or self._unreported_end or self._is_closed):
            await self._start()
        await self._check_sandbox(getattr(tool, "timeout", None))
        if cancelled.done():
            return None
        if not self._box or self._is_closed:
            return self._refusal(f"This call was not run. {self._report_end()}")
        try:
            reply = await tool.run(ToolCall(self._box, self._registry.max_chars, cancelled))
        except FirecellError as error:
            reply = self._refusal(_told(error))
        if reply.is_error:
            with contextlib.suppress(FirecellError):
                await self._check_sandbox(None)
        if cancelled.done():
            if reply.loss:
                self._notices = [*self._notices[-3:], f"in a call that was cancelled, {reply.loss}"]
        elif self._unreported_end:
            self._notices.append(self._report_end())
        return reply

    async def _start(self) -> None:
        if len(self._registry.holders) >= self._registry.max_sandboxes:
            raise CapacityExceeded(
                f"all {self._registry.max_sandboxes} of this server's sandboxes are in use; try later"
            )
        self._registry.holders.add(self)
        try:
            self._box, self._lease_ends = await self._registry.new_sandbox(), 0.0
        except BaseException as error:
            self._registry.holders.discard(self)
            if isinstance(error, FirecellError) and error.status in (400, 403, 404):
                # The server's options are at fault, and not the call's arguments.
                raise BackendUnavailable(f"no sandbox could be started: {error}") from None
            raise

    async def _check_sandbox(self, timeout_s: float | None) -> None:
        """Notice a sandbox's end, and renew its ttl if needed.

        The ttl ends a gateway's sandbox if this process is killed. Each renewal is audited, so they are kept rare.
        """
        if not (box := self._box):
            return
        try:
            info = await box.info()
            needed_s = self._registry.idle_s + (timeout_s or info.ceilings.get("timeout", DEFAULT_TIMEOUT_S))
            if (now := time.time()) + needed_s > self._lease_ends:
                await box.set_ttl(ttl := longest_ttl(info, min(needed_s + _LEASE_MARGIN_S, MAX_TTL_S)))
                self._lease_ends = now + ttl
        except SandboxNotFound as error:
            self._unreported_end = str(error)
            await self._release()

    def _on_idle(self) -> None:
        self._unreported_end = f"it was not used for {self._registry.idle_s:,g} s"
        self._jobs.spawn(self._release_with_lock())

    async def _release_with_lock(self) -> None:
        async with self._lock:
            await self._release()

    async def _release(self) -> None:
        box, self._box = self._box, None
        if box is None:
            return
        try:
            await box.close()
            # They outlive a sandbox, and no one else knows of them.
            for checkpoint in await box.checkpoints.list():
                await box.checkpoints.delete(checkpoint)
        except FirecellError as error:
            _log.warning("could not clean up after sandbox %s: %s", box.id, error)
        finally:
            self._registry.holders.discard(self)

    def _report_end(self) -> str:
        cause, self._unreported_end = self._unreported_end or "the session was closed", None
        return (
            f"The sandbox is gone, with its variables, files and checkpoints ({fit_text(cause, 200)}). "
            "The next call starts an empty one."
        )

    def _refusal(self, text: str) -> ToolReply:
        return ToolReply(fit_text(text, self._registry.max_chars), is_error=True)


def _told(error: FirecellError) -> str:
    """Word an error for the model. If that changes it, the operator gets the original in the log."""
    if (text := advised(type(error).__name__, str(error))) != str(error):
        _log.warning("a call failed: %s", error)
    return text
