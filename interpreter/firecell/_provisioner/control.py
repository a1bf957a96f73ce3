"""The control protocol between a client and the daemon: a JSON object on each line, tagged with its class's name."""

import msgspec
from msgspec import Struct

# The provisioner may be of another installation than the kernelspec's.
PROTOCOL = 1


class Start(Struct, tag=True):
    """A request to serve a kernel, in the same sandbox if it is a restart. `Ready` or `Failed` answers."""

    protocol: int
    spec_folder: bytes
    connection_file: bytes
    notebook_folder: bytes


class Interrupt(Struct, tag=True):
    pass


class Ready(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    problem: str
    reason: str


class Ended(Struct, tag=True):
    """The kernel's exit, as a local process's would be. `problem` is an error's code, unless a client asked."""

    problem: str | None = None
    reason: str = ""


class Note(Struct, tag=True):
    text: str


ControlRequest = Start | Interrupt
ControlEvent = Ready | Failed | Ended | Note


def encode(message: ControlRequest | ControlEvent) -> bytes:
    return msgspec.json.encode(message) + b"\n"
