"""What the clients asked for and were told, and what was done to the gateway meanwhile. Times are monotonic."""

import math
import time

from msgspec import Struct, field

KERNEL, AGENT, RELAY, CLIENT = OWN_FAULTS = ("kernel killed", "agent killed", "relay cut", "client dropped")
GATEWAY, TEMPLATE, DISK = SHARED_FAULTS = ("gateway killed", "template killed", "disk filled")

_CODE = """\
import time
with open("ran", "a") as file:
    file.write("{number} ")
seen = [*globals().get("seen", []), {number}]
for line in range({lines}):
    print("{life}.{number}", line, "x" * {width}, flush=True)
    time.sleep({rest_s})
state = [list(map(int, open("ran").read().split())), seen]
{last}"""


class Fault(Struct):
    """`life` is the number of the one that was aimed at, if any."""

    kind: str
    life: int | None = None
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf


class Refusal(Struct):
    """A problem document, or the code `no-answer` for a connection that broke."""

    request: str
    code: str
    detail: str
    began: float
    ended: float


class Answer(Struct):
    """`value` is the cell's `state`: the cells that have left their mark in its file, and in its variable."""

    id: str
    status: str
    error: str | None
    message: str
    stdout: str
    stderr: str
    value: list[list[int]] | None
    truncated: bool
    state_lost: bool
    rolled_back: bool


class Cell(Struct, kw_only=True):
    """`answers` has the first, and those to asking again. `streamed` is stdout as it came, over all connections."""

    life: int
    number: int
    lines: int
    width: int
    rest_s: float
    raises: bool
    is_atomic: bool
    began: float = 0
    ended: float = 0
    accepted_as: str | None = None
    answers: list[Answer] = []
    streamed: str | None = None
    recorded: str | None = None
    is_record_cut: bool = False

    def code(self):
        fields = {name: getattr(self, name) for name in ("life", "number", "lines", "width", "rest_s")}
        return _CODE.format(last="raise ValueError(state)" if self.raises else "state", **fields)

    def true_text(self):
        return "".join(f"{self.life}.{self.number} {line} {'x' * self.width}\n" for line in range(self.lines))


class Life(Struct):
    """One sandbox. `ran` is its file of marks at the end, and `audited` has the ids of its cells in the trail."""

    number: int
    id: str | None = None
    cells: list[Cell] = []
    refusals: list[Refusal] = []
    ran: list[int] | None = None
    audited: list[str] = []
