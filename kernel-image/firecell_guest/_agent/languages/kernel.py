"""A kernel for another language, made to behave as the host expects of the Python one.

It is sent one request at a time, since R drops those that wait behind a failed cell. Some are the agent's own, in the
kernel's language, and the host hears nothing of them.
"""

import asyncio
import codecs
import contextlib
import datetime
import functools
import json
import os
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from firecell_guest._agent.kernels.base import ManagedKernel
from firecell_guest._agent.kernels.channels import Channels
from firecell_guest._agent.languages.launch import LaunchedKernel
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.messages import MESSAGE_PARTS
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire.relay import RelayLink

_START_S = 120.0
# Well within the time in which the host wants an answer. It then asks again.
_WAIT_S = 10.0
# A signal that comes sooner can find the kernel in its own code, where it is fatal to R.
_MIN_INTERRUPT_DELAY_S = 0.25
_STARTUP_OUTPUT_CHARS = 1000
_PROBE_S = 0.05
# All that a pipe holds.
_READ_BYTES = 2**16


@dataclass
class _Request:
    header: bytes
    code: str
    is_from_host: bool
    id: str = field(init=False)
    began_at: float | None = None
    was_interrupted: bool = False
    probes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id = json.loads(self.header)["msg_id"]


class _OutputPipe:
    """What a kernel writes to its own descriptors, such as the output of a program that R or Deno starts."""

    def __init__(self, descriptor: int, link: RelayLink, on_text: Callable[[str], None]) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_ended = False
        self._reading = start_task(self._keep_reading(link))

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._has_ended = not (data := os.read(self._descriptor, _READ_BYTES))
            if text := self._decoder.decode(data):
                self._on_text(text)

    def close(self) -> None:
        self.drain()
        self._reading.cancel()
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    async def _keep_reading(self, link: RelayLink) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while not self._has_ended:
            await link.wait_for_room()
            readable.clear()
            loop.add_reader(self._descriptor, readable.set)
            await readable.wait()
            loop.remove_reader(self._descriptor)
            self.drain()


class ForeignKernel(ManagedKernel):
    def __init__(
        self,
        launched: LaunchedKernel,
        context: zmq.Context[zmq.Socket[bytes]],
        link: RelayLink,
        machine: VirtualMachine | None,
        end_processes: Callable[[int], None],
    ) -> None:
        super().__init__(launched.process, context, link, machine, end_processes)
        self._launched = launched
        self._adapter = launched.adapter
        self._loop = asyncio.get_running_loop()
        self._waiting = deque([_own_request(self._adapter.setup())])
        self._sent: _Request | None = None
        # The host's last, whose reply may come after its `idle`.
        self._cell: _Request | None = None
        self._is_subscribed = self._is_info_pending = False
        self._startup_output = ""
        self._cause = ""
        self._pipes = [
            _OutputPipe(one, link, functools.partial(self._on_text, name)) for name, one in launched.pipes.items()
        ]
        self._deadline = self._loop.call_later(_START_S, self._kill_because, f"It did not start within {_START_S:g} s.")

    def send(self, channel: bytes, parts: Sequence[bytes]) -> None:
        kind, content = json.loads(parts[0])["msg_type"], json.loads(parts[3])
        if kind == "firecell_environment":
            self._waiting.append(_own_request(self._adapter.set_variables(content)))
        elif kind == "execute_request":
            code = self._adapter.wrap(content["code"].removeprefix("\ufeff").replace("\r\n", "\n"))
            requests = [_Request(parts[0], code, is_from_host=True)]
            if variables := content.get("firecell_env"):
                before, after = self._adapter.set_temporarily(variables)
                requests = [_own_request(before), *requests, _own_request(after)]
            self._waiting += requests
        self._send_next()

    async def ready(self) -> None:
        """Wait a while for the kernel. It may return before that has started."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(super().ready(), _WAIT_S)

    async def renew(self) -> bool:
        """Do nothing. Only Python's generators are known to the agent, and the key proves nothing to the host."""
        return not self.ended

    def interrupt(self) -> None:
        if (cell := self._sent) and cell.is_from_host and cell.began_at is not None:
            cell.was_interrupted = True
            self._loop.call_at(cell.began_at + _MIN_INTERRUPT_DELAY_S, self._interrupt_now, cell)

    def _interrupt_now(self, cell: _Request) -> None:
        if cell is not self._sent:
            return
        if self._launched.is_interrupted_by_message:
            super().send(b"control", [_header("interrupt_request"), b"{}", b"{}", b"{}"])
        else:
            super().interrupt()
        if grace := self._adapter.interrupt_grace:
            self._loop.call_later(
                grace.seconds, lambda: self._kill_because(grace.cause) if cell is self._sent else None
            )

    def _kill_because(self, cause: str) -> None:
        if not (self._cause or self._exit_code.done()):
            self._cause = cause
            self._end_processes(self.pid)

    def _check_subscription(self, channels: Channels) -> None:
        """Ask for the kernel's info until it is heard on iopub, one request at a time as each delays the start."""
        if not (self._is_subscribed or self._is_info_pending):
            self._is_info_pending = True
            super().send(b"shell", [_header("kernel_info_request"), b"{}", b"{}", b"{}"])

    def _send_next(self) -> None:
        if self._is_subscribed and self._waiting and not self._sent:
            self._send(self._waiting.popleft())

    def _send(self, request: _Request) -> None:
        self._sent, self._cell = request, request if request.is_from_host else self._cell
        content = {"code": request.code, "silent": not request.is_from_host, "store_history": request.is_from_host}
        content |= {"user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        super().send(b"shell", [request.header, b"{}", b"{}", json.dumps(content).encode()])

    def _on_message(self, message: list[bytes]) -> None:
        self._forwarded += 1
        self._is_subscribed |= message[0] == b"iopub"
        self._is_info_pending = False
        try:
            header, parent, _, content = (
                json.loads(part.decode(errors="replace")) for part in message[1:MESSAGE_PARTS]
            )
            self._handle(message[0], header["msg_type"], (parent or {}).get("msg_id"), content)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
            self._send_event({"type": "message_dropped"})
        self._send_next()

    def _handle(self, channel: bytes, kind: str, parent_id: str | None, content: dict[str, Any]) -> None:
        if channel == b"stdin":
            # R asks although it was told not to, and would wait for ever. A script gets an empty line too.
            super().send(b"stdin", [_header("input_reply"), b"{}", b"{}", b'{"value": ""}'])
            return
        if (sent := self._sent) and parent_id in (sent.id, *sent.probes):
            if kind == "status" and content["execution_state"] == "idle":
                self._on_idle(sent)
            elif kind == "execute_input":
                sent.began_at = self._loop.time()
            elif kind == "execute_reply":
                self._loop.call_later(_PROBE_S, self._probe, sent)
        if (cell := self._cell) and parent_id == cell.id and kind != "status":
            if kind == "stream" and (ending := self._adapter.find_exit(content["text"])):
                content["text"] = ending.text
                self._kill_because(ending.cause)
            if not (self._cause and kind in ("execute_reply", "error")):
                self._send_for_cell(channel, kind, cell, self._adapter.translate(kind, content, cell.was_interrupted))

    def _probe(self, request: _Request) -> None:
        """Send a request behind a cell's. Without one, Deno sends neither the end of a large display nor `idle`."""
        if request is self._sent and self._link.has_room:
            request.probes.append(json.loads(header := _header("kernel_info_request"))["msg_id"])
            super().send(b"shell", [header, b"{}", b"{}", b"{}"])
        if request is self._sent and not self.ended:
            self._loop.call_later(_PROBE_S * (1 + len(request.probes)), self._probe, request)

    def _on_idle(self, request: _Request) -> None:
        for pipe in self._pipes:
            pipe.drain()
        # Otherwise the news of the kernel's end is the cell's outcome.
        if not self._cause:
            self._sent = None
            if not self._settled.is_set():
                self._end_startup()
                self._settled.set()
            if request.is_from_host:
                self._send_for_cell(b"iopub", "status", request, {"execution_state": "idle"})

    def _on_text(self, stream: str, text: str) -> None:
        if not self._settled.is_set():
            self._startup_output = (self._startup_output + text)[-_STARTUP_OUTPUT_CHARS:]
        # Deno answers an interrupt with a report of its own.
        elif (cell := self._sent) and cell.is_from_host and not (cell.was_interrupted and stream == "stderr"):
            self._send_for_cell(b"iopub", "stream", cell, {"name": stream, "text": text})

    def _send_for_cell(self, channel: bytes, kind: str, cell: _Request, content: dict[str, Any]) -> None:
        encoded = json.dumps(content, ensure_ascii=False).encode(errors="replace")
        self._send_to_host([channel, _header(kind), cell.header, b"{}", encoded])

    def _clean_up_after_exit(self) -> str:
        for pipe in self._pipes:
            pipe.close()
        self._end_startup()
        if self._settled.is_set():
            return self._cause
        return f"{self._cause or 'It did not start.'} Its last words were: {self._startup_output.strip() or 'none'}."

    def _end_startup(self) -> None:
        self._deadline.cancel()
        with contextlib.suppress(OSError):
            self._launched.connection_file.unlink()


def _own_request(code: str) -> _Request:
    return _Request(_header("execute_request"), code, is_from_host=False)


def _header(kind: str) -> bytes:
    now = datetime.datetime.now(datetime.UTC).isoformat()
    fields = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "agent", "username": "user", "date": now}
    return json.dumps(fields | {"version": "5.3"}).encode()
