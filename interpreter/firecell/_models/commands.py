"""A command: the request to run it, what it emits while it runs, and its outcome. Also watches on folders."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from firecell._models.executions import FileChange, StreamName
from firecell._models.network import Contact

# Linux takes no longer argument, and each command's words and variables are kept for the list.
MAX_COMMAND_BYTES = 120_000
MAX_INPUT_CHARS = 1_000_000
NO_ROOT = "this sandbox has no root, which it has only if it is created with `root`"

SignalName = Literal[
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGCONT", "SIGSTOP", "SIGTSTP"
]
WatchKind = Literal["create", "write", "remove", "rename", "chmod", "overflow"]

_Text = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=MAX_COMMAND_BYTES)]
_Words = Annotated[list[_Text], Meta(min_length=1, max_length=4096)]
_VariableName = Annotated[str, Meta(pattern=r"^[^=\x00]+$", max_length=256)]
_Path = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=4000, description="Absolute, or from /home/user.")]
_Mask = Annotated[bool, Meta(description="Mask the operator's secrets and patterns in the output.")]
_Offset = Annotated[int, Meta(description="The bytes of output up to its end. Send it as `after` to go on from here.")]
_Status = Annotated[str, Meta(description="running, exited, killed, timeout, withheld, detached or lost.")]


class TerminalSize(Struct, kw_only=True, forbid_unknown_fields=True):
    rows: Annotated[int, Meta(ge=1, le=10_000)] = 24
    columns: Annotated[int, Meta(ge=1, le=10_000)] = 80


class CommandRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    command: Annotated[_Text | _Words, Meta(description="A script for bash, or a program and its arguments.")]
    timeout: Annotated[float, Meta(gt=0, le=86_400, description="Seconds until it is killed.")] | None = None
    cwd: _Path | None = None
    env: Annotated[dict[_VariableName, _Text], Meta(max_length=256)] | None = None
    input: Annotated[str, Meta(max_length=MAX_INPUT_CHARS, description="The start of its stdin.")] | None = None
    stdin: Annotated[bool, Meta(description="Keep its stdin open for more. A terminal's always is.")] = False
    terminal: Annotated[TerminalSize | None, Meta(description="Run it on a pseudo-terminal of this size.")] = None
    background: Annotated[bool, Meta(description="Answer once it has started. It has no default timeout.")] = False
    tag: Annotated[str, Meta(max_length=200, description="Any text, by which to find it in the list.")] | None = None
    user: Annotated[str, Meta(max_length=100, description="`user`, or `root` if the sandbox has it.")] | None = None
    mask: _Mask = False

    def __post_init__(self) -> None:
        if self.user not in (None, "user", "root"):
            raise ValueError(f"a command runs as `user` or `root`, and not as {self.user!r}; root can use `sudo -u`")
        texts = [*self.argv(), *(f"{name}={value}" for name, value in (self.env or {}).items())]
        if sum(len(text.encode()) for text in texts) > MAX_COMMAND_BYTES:
            raise ValueError(f"`command` and `env` are over {MAX_COMMAND_BYTES:,} bytes; upload a script instead")

    def argv(self) -> list[str]:
        return ["/bin/bash", "-c", "--", self.command] if isinstance(self.command, str) else self.command


class CommandInfo(Struct, kw_only=True):
    """A command as its sandbox reports it. `pid` is the one inside the sandbox, and `env` is the request's."""

    id: Annotated[str, Meta(pattern=r"^cm[0-9a-f]{20}$", max_length=22)]
    pid: Annotated[int, Meta(ge=1, le=2**31)]
    command: str | list[str]
    is_running: bool
    started_at: datetime.datetime
    cwd: str | None = None
    env: dict[str, str] = {}
    tag: str | None = None
    timeout: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    terminal: TerminalSize | None = None
    mask: bool = False
    user: Literal["user", "root"] = "user"


class CommandResult(Struct, kw_only=True):
    """The outcome of a command. A terminal's output is all in `stdout`."""

    id: str
    status: _Status
    exit_code: Annotated[int | None, Meta(description="128 plus the number, if a signal ended it.")]
    stdout: str = ""
    stderr: str = ""
    truncated: Annotated[bool, Meta(description="Some output is missing. The text says where and how much.")] = False
    signal: str | None = None
    message: Annotated[str | None, Meta(description="Why it did not simply exit.")] = None
    wall_ms: float = 0
    files: list[FileChange] = []
    network: list[Contact] = []


class StartEvent(Struct, kw_only=True, tag="start"):
    """The start of a command. It is always the first event."""

    command: CommandInfo


class OutputEvent(Struct, kw_only=True, tag="output", omit_defaults=True):
    """A piece of a command's output.

    `raw` has the exact bytes where `text` is not just their UTF-8, as when a character spans two events.
    """

    stream: StreamName
    text: str
    offset: _Offset
    raw: bytes | None = None

    @property
    def data(self) -> bytes:
        return self.text.encode() if self.raw is None else self.raw


class DroppedEvent(Struct, kw_only=True, tag="dropped"):
    """A gap in the output: this reader has missed `size` bytes here, of both streams together."""

    size: int
    offset: _Offset


class ExitEvent(Struct, kw_only=True, tag="exit"):
    """The end of a command. It is always the last event, and its result has the output that this reader was given."""

    result: CommandResult


CommandEvent = StartEvent | OutputEvent | DroppedEvent | ExitEvent


class AfterQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=2**53, description="The `offset` of the last event that the reader has.")] = 0


class StdinQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    close: Annotated[bool, Meta(description="Close stdin after these bytes.")] = False


class SignalRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    signal: SignalName


class Signalled(Struct, kw_only=True):
    was_running: bool


class WatchQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    path: _Path = ""
    recursive: bool = False


class WatchEvent(Struct, kw_only=True):
    """A change in a watched folder, to which `path` is relative.

    A move is `rename` of the old path and then `create` of the new. `overflow` says that some events were lost, and has
    no path.
    """

    type: WatchKind
    path: str = ""
    is_folder: bool = False
