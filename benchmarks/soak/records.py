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
    print("{session}.{number}", line, "x" * {width}, flush=True)
    time.sleep({rest_s})
state = [list(map(int, open("ran").read().split())), seen]
{last}"""


class Fault(Struct):
    """An injected fault. `session` is the number of the one that was aimed at, if any."""

    kind: str
    session: int | None = None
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
    """A cell's result. `value` lists the cells that have left their mark in the file, and in the variable."""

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
    """A cell, with the answers to its request and to repeats. `streamed` is stdout, over all connections."""

    session: int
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
        fields = {name: getattr(self, name) for name in ("session", "number", "lines", "width", "rest_s")}
        return _CODE.format(last="raise ValueError(state)" if self.raises else "state", **fields)

    def true_text(self):
        return "".join(f"{self.session}.{self.number} {line} {'x' * self.width}\n" for line in range(self.lines))


class Session(Struct):
    """One client's sandbox. `ran` is its file of marks at the end, and `audited` its cells' ids in the trail."""

    number: int
    id: str | None = None
    cells: list[Cell] = []
    refusals: list[Refusal] = []
    ran: list[int] | None = None
    audited: list[str] = []
