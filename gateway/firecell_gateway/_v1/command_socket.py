"""The WebSocket to a command or a terminal. Binary messages are its input and output, and text is JSON about it."""

import asyncio
import contextlib
import http
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from tornado.web import stream_request_body
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from firecell._errors import CapacityExceeded, FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.callers import RequestOrigin, current_origin
from firecell._models.commands import AfterQuery, ExitEvent, OutputEvent, SignalRequest, StartEvent, TerminalSize
from firecell._models.parsing import check_query, parse_query, parse_request
from firecell._models.problems import problem_of
from firecell_gateway._jupyter.access import caller_of
from firecell_gateway._v1.commands import COMMAND
from firecell_gateway._web.access import KEY_ENDED, AccessControl
from firecell_gateway._web.reporting import ReportingHandler

SOCKET = f"{COMMAND}/socket"

_MAX_MESSAGE_BYTES = 2**20
_KEEP_ALIVE_S = 30.0
_NORMAL, _POLICY, _FAILED = 1000, 1008, 1011


class _Resize(TerminalSize, tag="resize"):
    pass


class _Signal(SignalRequest, tag="signal"):
    pass


class _CloseStdin(msgspec.Struct, tag="close_stdin", forbid_unknown_fields=True):
    pass


_Order = _Resize | _Signal | _CloseStdin


# So that a request is judged before any of its body is kept.
@stream_request_body
class CommandSocket(ReportingHandler, WebSocketHandler):
    route_path = SOCKET

    def initialize(self, manager: Manager, access: AccessControl) -> None:
        self._manager = manager
        self._access = access
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_over = False
        self._stop_watching: Callable[[], None] = lambda: None

    @property
    def max_message_size(self) -> int:
        return _MAX_MESSAGE_BYTES

    @property
    def ping_interval(self) -> float:
        return _KEEP_ALIVE_S

    @property
    def ping_timeout(self) -> float:
        """None is set: a slow client is not a dead one, and TCP finds the dead."""
        return 0

    async def prepare(self) -> None:
        query = {name: values[-1].decode("latin-1") for name, values in self.request.query_arguments.items()}
        try:
            # A browser's WebSocket cannot send a header.
            self.caller = caller_of(self.request, self._access, query.pop("token", "").encode("latin-1"))
            self._access.count_request(self.caller)
            self._note_origin()
            self._sandbox = CallerView(self._manager, self.caller).sandbox(self.path_kwargs["id"])
            check_query({name: self.request.query_arguments[name] for name in query}, AfterQuery)
            after = parse_query(query, AfterQuery).after
            if self.request.method != "GET" or self.request.headers.get("Upgrade", "").lower() != "websocket":
                raise InvalidRequest("this route is a WebSocket")
            self._stop_watching = self._access.keyring.watch(self.caller, self._shut_out)
            self._info, self._events = await self._sandbox.commands.follow(self.path_kwargs["command"], after)
        except FirecellError as error:
            self.problem_code = error.code
            self.set_status(error.status)
            if isinstance(error, CapacityExceeded):
                self.set_header("Retry-After", error.retry_after)
            self.set_header("Connection", "close")
            self.set_header("Content-Type", "application/problem+json")
            self.finish(msgspec.json.encode(problem_of(error)))

    def data_received(self, chunk: bytes) -> None:
        """A handshake's body means nothing."""

    def check_origin(self, origin: str) -> bool:
        """`prepare` has done it."""
        return True

    def on_finish(self) -> None:
        super().on_finish()
        if self.get_status() != http.HTTPStatus.SWITCHING_PROTOCOLS:
            self._stop_watching()

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        # Tornado tells of a close only between messages, and one may wait for as long as the command does not read.
        assert self.ws_connection
        assert self.ws_connection.stream
        self.ws_connection.stream.set_close_callback(self.on_close)
        if self._is_over:
            self.close(_POLICY, KEY_ENDED)
        else:
            self._start(self._send_events())

    async def on_message(self, message: str | bytes) -> None:
        """The next is not read meanwhile, so a command that does not read slows its client."""
        if not self._is_over:
            self._sandbox.note_activity()
            await asyncio.wait([self._start(self._obey(message))])

    def on_close(self) -> None:
        self._is_over = True
        self._stop_watching()
        for task in self._tasks:
            task.cancel()

    def _shut_out(self) -> None:
        """A client that ignores the close can still send for a few seconds."""
        self.on_close()
        self.close(_POLICY, KEY_ENDED)

    def _note_origin(self) -> None:
        assert self.caller
        current_origin.set(RequestOrigin(caller=self.caller, protocol="v1", request_id=self.request_id))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._note_origin()
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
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
                self.close(_FAILED)
            else:
                self.close(_NORMAL)

    async def _obey(self, message: str | bytes) -> None:
        commands, command_id = self._sandbox.commands, self._info.id
        try:
            if isinstance(message, bytes):
                await commands.write(command_id, message)
                return
            order: _Order = parse_request(message.encode(), _Order)  # type: ignore[arg-type]
            if isinstance(order, _Resize):
                await commands.resize(command_id, TerminalSize(rows=order.rows, columns=order.columns))
            elif isinstance(order, _Signal):
                # Each is an entry in the audit trail.
                assert self.caller
                self._access.count_request(self.caller)
                await commands.send_signal(command_id, order.signal)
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
