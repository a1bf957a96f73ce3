"""A kernel's `input()`: only the client that was asked may answer, once, and only if the hooks admit its answer."""

import asyncio
import contextlib
from dataclasses import dataclass

from firecell._errors import SandboxFailed
from firecell._jupyter.interceptor import RequestInterceptor
from firecell._kernels.kernel import Kernel
from firecell._messaging.envelopes import ClientRequest, Envelope, host_message

_END_OF_INPUT = "\x04"


@dataclass
class _Prompt:
    owner: str
    ticket: str
    envelope: Envelope
    withdrawn: asyncio.Future[None]
    is_answered: bool = False


class Prompts:
    def __init__(self, kernel: Kernel, escort: RequestInterceptor) -> None:
        self._kernel = kernel
        self._escort = escort
        self._open: _Prompt | None = None
        self._answering: set[asyncio.Task[None]] = set()

    def open(self, owner: str, ticket: str, envelope: Envelope) -> None:
        self.withdraw()
        self._open = _Prompt(owner, ticket, envelope, asyncio.get_running_loop().create_future())

    def withdraw(self, ticket: str | None = None) -> None:
        """An answer that is still with the hooks must not reach a later prompt."""
        if self._open and ticket in (None, self._open.ticket):
            self._open.withdrawn.set_result(None)
            self._open = None

    def answer(self, owner: str, reply: ClientRequest) -> None:
        if prompt := self._claim(owner):
            task = asyncio.create_task(self._pass_on(prompt, reply))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    def give_up(self, owner: str) -> None:
        """Nobody is left to answer, and the kernel would wait for ever."""
        if self._claim(owner):
            self._end_input()

    def _claim(self, owner: str) -> _Prompt | None:
        prompt = self._open
        if prompt is None or prompt.owner != owner or prompt.is_answered:
            return None
        prompt.is_answered = True
        return prompt

    async def _pass_on(self, prompt: _Prompt, reply: ClientRequest) -> None:
        is_admitted = await self._escort.admit_input(reply, prompt.envelope, prompt.withdrawn)
        with contextlib.suppress(SandboxFailed):
            await self._kernel.relay.room()
            if prompt.withdrawn.done():
                return
            if is_admitted:
                self._kernel.relay.send_message(reply.envelope.parts)
            else:
                self._end_input()

    def _end_input(self) -> None:
        if self._kernel.relay.has_room:
            reply = host_message(self._kernel.id, "stdin", "input_reply", b"{}", {"value": _END_OF_INPUT})
            self._kernel.relay.send_message(reply.parts)
