"""Route a kernel's `input()`. Only the client that was asked may answer, once, and only if the hooks admit that."""

import asyncio
import contextlib
from dataclasses import dataclass

from firecell._errors import SandboxFailed
from firecell._jupyter.interceptor import RequestInterceptor
from firecell._kernels.context import Context
from firecell._messaging.envelopes import ClientRequest, Envelope
from firecell._util.tasks import TaskScope


@dataclass
class _Prompt:
    owner: str
    routing_id: str
    envelope: Envelope
    withdrawn: asyncio.Future[None]
    is_answered: bool = False


class Prompts:
    """The one prompt that a kernel may have open."""

    def __init__(self, context: Context, interceptor: RequestInterceptor, tasks: TaskScope) -> None:
        self._context = context
        self._interceptor = interceptor
        self._open: _Prompt | None = None
        self._tasks = tasks

    def open(self, owner: str, routing_id: str, envelope: Envelope) -> None:
        self.withdraw()
        self._open = _Prompt(owner, routing_id, envelope, asyncio.get_running_loop().create_future())

    def withdraw(self, routing_id: str | None = None) -> None:
        """Close the prompt, so that an answer that is still with the hooks cannot reach a later one."""
        if self._open and routing_id in (None, self._open.routing_id):
            self._open.withdrawn.set_result(None)
            self._open = None

    def answer(self, owner: str, reply: ClientRequest) -> None:
        if prompt := self._claim(owner):
            self._tasks.spawn(self._send_reply(prompt, reply))

    def give_up(self, owner: str) -> None:
        """Send end-of-input if the prompt is this departed client's, or the kernel would wait for ever."""
        if self._claim(owner):
            self._end_input()

    def _claim(self, owner: str) -> _Prompt | None:
        prompt = self._open
        if prompt is None or prompt.owner != owner or prompt.is_answered:
            return None
        prompt.is_answered = True
        return prompt

    async def _send_reply(self, prompt: _Prompt, reply: ClientRequest) -> None:
        is_admitted = await self._interceptor.admit_input(reply, prompt.envelope, prompt.withdrawn)
        with contextlib.suppress(SandboxFailed):
            await (relay := self._context.kernel.relay).wait_for_room()
            if prompt.withdrawn.done():
                return
            if is_admitted:
                relay.send_message(reply.envelope.parts)
            else:
                self._end_input()

    def _end_input(self) -> None:
        if (kernel := self._context.current_kernel) and kernel.relay.has_room:
            kernel.end_input()
