"""The requests that open a stream to an agent, each with the type of its answer.

Agents live on inside stored snapshots, so a service or a field can be added here but never changed. Paths are relative
to the home, with one Latin-1 character for each byte.
"""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Raw, Struct

from firecell._models.commands import CommandInfo, SignalName, TerminalSize
from firecell._models.contexts import MAX_CONTEXTS
from firecell._models.files import MAX_ENTRIES_IN_A_PAGE, FileDetails
from firecell._models.network import EndpointName
from firecell_guest._wire.commands import MAX_LISTED

Answer = TypeVar("Answer")
ByteCount = Annotated[int, Meta(ge=0, le=2**53)]
Losses = Annotated[list[Annotated[str, Meta(max_length=400)]], Meta(max_length=100)]


class AgentRequest(Struct, Generic[Answer], tag_field="service"):
    """The first frame of a stream. Its tag names the service."""


class UsageReport(Struct):
    cpus: Annotated[int, Meta(ge=1, le=2**16)]
    cpus_busy: Annotated[float, Meta(ge=0)]
    memory_bytes: ByteCount
    disk_bytes: ByteCount


class FolderEntry(Struct):
    path: str
    type: Literal["file", "folder", "link", "other"]
    size: Annotated[int, Meta(ge=0)]
    modified_s: float
    details: FileDetails | None = None


class FolderPage(Struct):
    entries: Annotated[list[FolderEntry], Meta(max_length=MAX_ENTRIES_IN_A_PAGE)]
    more: bool


class WaitingConnection(Struct):
    """A connection to a forward, or to the egress proxy if `forward` is None."""

    forward: EndpointName | None = None


class Marked(Struct):
    is_made: bool


class RolledBack(Struct):
    """`losses` were there at the mark and have not come back. What has `ended` was started after it."""

    losses: Losses
    ended: Losses
    revived: Annotated[list[str], Meta(max_length=MAX_CONTEXTS)]


class OpenRelay(AgentRequest[int], tag="relay"):
    """Carry the relay of the main kernel. Each side says how many frames of this epoch it has received."""

    epoch: str = ""
    received: int = 0


class OpenContextRelay(OpenRelay, tag="context", kw_only=True):
    """Carry the relay of another kernel. The host names its context each time, so the agent needs no list."""

    id: str
    language: str
    cwd: str


class CheckContext(AgentRequest[None], tag="check_context"):
    """Make a context's folder, and refuse if its kernel could not start."""

    language: str
    cwd: str


class ReportUsage(AgentRequest[UsageReport], tag="usage"):
    pass


class ShiftClock(AgentRequest[Annotated[int, Meta(ge=0, le=2**63 - 1)]], tag="clock"):
    """Move a guest's own clock. The answer is its time, in nanoseconds since 1970."""

    shift_ns: int


class RequestAsAccount(AgentRequest[Answer], kw_only=True):
    """With `as_root` it goes to a service of another name, which only an agent that grants root has."""

    as_root: bool = False


class FileRequest(RequestAsAccount[Answer], kw_only=True):
    """With `spares_cache`, a change that would reach the cache of packages through a link is refused."""

    path: str = ""
    spares_cache: bool = False


class DownloadFile(FileRequest[int], tag="read"):
    """Answered with the file's size. Its bytes follow."""


class UploadFile(FileRequest[None], tag="write"):
    """The host then sends the bytes and END, and reads a second reply."""

    metadata: dict[str, str] | None
    mode: int | None


class UnpackArchive(FileRequest[None], tag="unpack"):
    """Like WriteFile, for a tar archive."""


class ListFolder(FileRequest[FolderPage], tag="list"):
    after: str
    recursive: bool
    depth: int | None
    details: bool | None


class StatPath(FileRequest[FolderEntry], tag="stat"):
    pass


class MakeFolder(FileRequest[None], tag="make_folder"):
    mode: int | None


class MovePath(FileRequest[bool], tag="move"):
    """Answered with False if the destination is in the way."""

    destination: str
    overwrite: bool


class DeletePath(FileRequest[None], tag="delete"):
    recursive: bool


class WatchFolder(AgentRequest[None], tag="watch"):
    """Each ACK then pulls a batch of events."""

    path: str
    recursive: bool


class SaveState(AgentRequest[None], tag="save"):
    """Send variables and files as chunks, with no reply frame. The kernel takes the stream at `address`.

    With no address only the home is sent, or with `is_whole` all writable folders.
    """

    address: str | None = None
    has_files: bool = True
    is_whole: bool = False
    is_lenient: bool = False
    ends_processes: bool = False


class LoadState(AgentRequest[None], tag="load"):
    """The reverse of SaveState."""

    address: str
    has_files: bool = True


class MakeMark(AgentRequest[Marked], tag="mark"):
    """Freeze a copy of these contexts' kernels, and note the files, whose contents the host stores.

    An expendable mark's copies are killed before a kernel is, and a dispensable one is the first to be forgotten. No
    mark is made if the sandbox could then need more memory than `room_bytes`.
    """

    name: str
    contexts: list[str]
    is_checkpoint: bool
    is_expendable: bool = False
    is_dispensable: bool = False
    room_bytes: int | None = None


class RollBack(AgentRequest[RolledBack], tag="roll_back"):
    """Return to a mark. A refusal with ESRCH has changed nothing."""

    name: str


class StartCommand(RequestAsAccount[CommandInfo], tag="start_command"):
    """`input` is in base64. `first_credit_s` is how long a full log waits for its first reader."""

    described: CommandInfo
    argv: list[str]
    cwd: str
    env: dict[str, str]
    input: str
    keeps_stdin: bool
    first_credit_s: float


class ListCommands(AgentRequest[Annotated[int, Meta(ge=0, le=MAX_LISTED)]], tag="list_commands"):
    """Answered with a count. A reply for each command follows."""


class GetCommand(AgentRequest[Raw], tag="get_command"):
    id: str


class FollowCommand(AgentRequest[None], tag="follow_command"):
    """Each ACK then pulls output from an offset, or the command's exit."""

    id: str
    offset: int


class FeedCommand(AgentRequest[bool], tag="feed_command"):
    """`data` is in base64. Answered with False if there is no room for it yet."""

    id: str
    data: str
    close: bool


class SignalCommand(AgentRequest[bool], tag="signal_command"):
    """Answered with whether it was running."""

    id: str
    signal: SignalName


class ResizeCommand(AgentRequest[None], tag="resize_command"):
    id: str
    size: TerminalSize


class AcceptConnection(AgentRequest[WaitingConnection], tag="connection"):
    """Carry an outgoing connection that waits in the sandbox."""


class ConnectPort(AgentRequest[None], tag="port"):
    """Carry a connection to a port of the sandbox's loopback."""

    port: int


# What an agent serves if its handshake lists no capabilities. This set never grows.
BASELINE_SERVICES = frozenset(
    {"relay", "context", "check_context", "usage", "save", "load", "connection", "port"}
    | {"read", "write", "unpack", "list", "stat", "make_folder", "move", "delete", "watch"}
    | {f"{verb}_command" for verb in ("start", "get", "follow", "feed", "signal", "resize")}
    | {"list_commands"}
)
