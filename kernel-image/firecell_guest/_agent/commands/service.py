"""The agent's services for commands. It keeps them and their output, so they outlast a stream and a gateway."""

import base64
import errno
import resource
import shlex
import signal
from collections.abc import Callable

from firecell_guest._agent.commands.command import CommandProcess
from firecell_guest._agent.root import Confine
from firecell_guest._agent.services import Request, Service, refusing_on_error
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.commands import MAX_LISTED

_MAX_RUNNING = 64
_MAX_ENDED = 64
_MAX_ENDED_OUTPUT_BYTES = 16 * 2**20


class CommandService:
    def __init__(self, confine: Confine, max_processes: Callable[[], int]) -> None:
        self._confine = confine
        self._max_processes = max_processes
        # Oldest first.
        self._commands: dict[str, CommandProcess] = {}
        self._running: list[CommandProcess] = []
        self._ended: list[CommandProcess] = []
        operations: dict[str, Service] = {
            "start_command": self._start,
            "list_commands": self._list,
            "get_command": self._get,
            "follow_command": self._follow,
            "feed_command": self._feed,
            "signal_command": self._signal,
            "resize_command": self._resize,
        }
        self.services = {name: refusing_on_error(operation) for name, operation in operations.items()}

    def sessions(self) -> set[int]:
        """Return the sessions of running commands. Each has one, and its program may have begun another."""
        return {pid for command in self._running for pid in (command.leader, command.pid)}

    def descriptions(self) -> dict[int, str]:
        """Return the command line of each running command, by its leader's pid."""
        asked = {command.leader: command.described["command"] for command in self._running}
        return {leader: one if isinstance(one, str) else shlex.join(one) for leader, one in asked.items()}

    def forget_all(self) -> None:
        """Make every command lost, since a rollback is about to end them and undo what they wrote."""
        self._commands.clear()

    def on_exit(self, pid: int, exit_code: int, usage: resource.struct_rusage) -> None:
        for one in self._running:
            one.read_start_report()
        if command := next((one for one in self._running if one.pid == pid), None):
            self._running.remove(command)
            command.on_exit(exit_code, usage)
            self._ended.append(command)
            self._make_room()

    def _make_room(self) -> None:
        """Forget ended commands and their output. The oldest go first, unless a reader is expected."""
        unread = [one for one in self._ended[:-_MAX_ENDED] if not one.output.log.cursors]
        for command in unread:
            self._ended.remove(command)
            self._commands.pop(command.described["id"], None)
        room = _MAX_ENDED_OUTPUT_BYTES
        for command in reversed(self._ended):
            if (room := room - command.output.log.cost - command.output.log.head_cost) < 0:
                command.output.log.forget()

    async def _start(self, stream: FrameStream, request: Request) -> None:
        # The agent's forks need not count against the limit on processes.
        if len(self._running) >= (most := min(_MAX_RUNNING, self._max_processes())):
            raise OSError(errno.EAGAIN, f"{most} commands are already running in this sandbox")
        try:
            command = CommandProcess(request, self._confine)
        except OSError as error:
            raise OSError(errno.EAGAIN, f"the sandbox has no room for another command: {error.strerror}") from None
        self._running.append(command)
        command.stdin.write(base64.b64decode(request["input"]), then_close=not request["keeps_stdin"])
        await command.started()
        self._commands[command.described["id"]] = command
        await stream.write_json(Kind.REPLY, {"value": command.describe()})

    async def _list(self, stream: FrameStream, request: Request) -> None:
        """Send a frame for each command, since together they may not fit in one."""
        left_out = self._ended[: -(MAX_LISTED - _MAX_RUNNING)]
        listed = [one.describe() for one in self._commands.values() if one not in left_out]
        await stream.write_json(Kind.REPLY, {"value": len(listed)})
        for described in listed:
            await stream.write_json(Kind.REPLY, {"value": described})

    async def _get(self, stream: FrameStream, request: Request) -> None:
        await stream.write_json(Kind.REPLY, {"value": self._named(request).describe()})

    async def _follow(self, stream: FrameStream, request: Request) -> None:
        await self._named(request).output.serve(stream, request["offset"])

    async def _feed(self, stream: FrameStream, request: Request) -> None:
        data = base64.b64decode(request["data"])
        command = self._named(request, must_run=bool(data))
        await stream.write_json(Kind.REPLY, {"value": await command.stdin.offer(data, request["close"])})

    async def _signal(self, stream: FrameStream, request: Request) -> None:
        if is_running := (command := self._named(request)).is_running:
            command.send_signal(signal.Signals[request["signal"]])
        await stream.write_json(Kind.REPLY, {"value": is_running})

    async def _resize(self, stream: FrameStream, request: Request) -> None:
        self._named(request, must_run=True).resize(request["size"])
        await stream.write_json(Kind.REPLY, {})

    def _named(self, request: Request, must_run: bool = False) -> CommandProcess:
        if (command := self._commands.get(request["id"])) is None:
            raise OSError(errno.ESRCH, "no such command")
        if must_run and not command.is_running:
            raise OSError(errno.EPIPE, "it has ended")
        return command
