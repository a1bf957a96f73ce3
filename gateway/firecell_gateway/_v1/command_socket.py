"""The WebSocket to a command or a terminal. Binary messages are its input and output, and text is JSON about it."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import msgspec
from tornado.websocket import WebSocketClosedError

from firecell._errors import FirecellError
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.commands import AfterQuery, ExitEvent, OutputEvent, SignalRequest, StartEvent, TerminalSize
from firecell._models.parsing import check_query, parse_query, parse_request
from firecell._models.problems import problem_of
from firecell_gateway._v1.commands import COMMAND
from firecell_gateway._web.access import AccessControl
from firecell_gateway._web.websocket import CLOSE_FAILED, CLOSE_NORMAL, AuthenticatedSocket

SOCKET = f"{COMMAND}/socket"

_MAX_MESSAGE_BYTES = 2**20


class _Resize(TerminalSize, tag="resize"):
    pass


class _Signal(SignalRequest, tag="signal"):
    pass


class _CloseStdin(msgspec.Struct, tag="close_stdin", forbid_unknown_fields=True):
    pass


_Control = _Resize | _Signal | _CloseStdin


class CommandSocket(AuthenticatedSocket):
    protocol_name = "v1"
    route_path = SOCKET

    def initialize(self, manager: Manager, access: AccessControl) -> None:
        super().initialize(manager, access)
        self._work: set[asyncio.Task[None]] = set()
        self._is_over = False

    @property
    def max_message_size(self) -> int:
        return _MAX_MESSAGE_BYTES

    async def on_message(self, message: str | bytes) -> None:
        """Handle a message. The next is not read meanwhile, so a command that does not read slows its client."""
        if not self._is_over:
            self._sandbox.note_activity()
            await asyncio.wait([self._spawn(self._handle(message))])

    def _look_up(self, view: CallerView) -> None:
        self._sandbox = view.sandbox(self.path_kwargs["id"])
        arguments = {name: values for name, values in self.request.query_arguments.items() if name != "token"}
        check_query(arguments, AfterQuery)
        query = parse_query({name: values[-1].decode("latin-1") for name, values in arguments.items()}, AfterQuery)
        self._after = query.after

    async def _before_upgrade(self) -> None:
        self._info, self._events = await self._sandbox.commands.follow(self.path_kwargs["command"], self._after)

    def _start(self) -> None:
        # Tornado tells of a close only between messages, and one may wait for as long as the command does not read.
        assert self.ws_connection
        assert self.ws_connection.stream
        self.ws_connection.stream.set_close_callback(self.on_close)
        if not self._is_over:
            self._spawn(self._send_events())

    def _stop(self) -> None:
        self._is_over = True
        for task in self._work:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._set_origin(self.request_id)
        self._work.add(task := self.tasks.spawn(work))
        task.add_done_callback(self._work.discard)
        return task

    async def _send_events(self) -> None:
        with contextlib.suppress(WebSocketClosedError):
            try:
                async with contextlib.aclosing(self._events) as events:
                    await self._send(StartEvent(command=self._info))
                    async for event in events:
                        if isinstance(event, ExitEvent):
                            event.result = msgspec.structs.replace(event.result, stdout="", stderr="")
                        await self._send(event)
            except FirecellError as error:
                await self._send_problem(error)
                self.close(CLOSE_FAILED)
            else:
                self.close(CLOSE_NORMAL)

    async def _handle(self, message: str | bytes) -> None:
        commands, command_id = self._sandbox.commands, self._info.id
        try:
            if isinstance(message, bytes):
                await commands.write(command_id, message)
                return
            control: _Control = parse_request(message.encode(), _Control)  # type: ignore[arg-type]
            if isinstance(control, _Resize):
                await commands.resize(command_id, TerminalSize(rows=control.rows, columns=control.columns))
            elif isinstance(control, _Signal):
                # Each is an entry in the audit trail.
                assert self.caller
                self._access.count_request(self.caller)
                await commands.send_signal(command_id, control.signal)
            else:
                await commands.write(command_id, b"", close=True)
        except FirecellError as error:
            with contextlib.suppress(WebSocketClosedError):
                await self._send_problem(error)

    async def _send(self, event: object) -> None:
        if not isinstance(event, OutputEvent):
            await self.write_message(msgspec.json.encode(event))
        elif data := event.data:
            await self.write_message(data, binary=True)

    async def _send_problem(self, error: FirecellError) -> None:
        await self._send({"type": "problem", "problem": problem_of(error)})
