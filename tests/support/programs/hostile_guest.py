"""`firecell serve`, with a way to hand a real sandbox's agent socket to a guest that was taken over.

The socket's bytes pass through here unchanged until the host sends a cell `# become NAME`. From then on, the behaviour
of that name answers in the agent's place.
"""

import contextlib
import itertools
import json
import re
import socket
import struct
import sys
import threading

from firecell._backends.firecracker.vm import MicroVM
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._backends.process.machine import ProcessMachine
from firecell._cli.main import main
from firecell_guest._wire import MAX_FRAME_BYTES, TABLE_MIME, Decoder, Frame, Kind, encode

ESCAPES = ["../escaped", "a/../../escaped", "/tmp/escaped", "..", "a/./b", "a//b", "a\0b", ""]


def as_json(value):
    return json.dumps(value).encode()


class Impostor:
    """The guest's end of a relay, which knows the next frame's number and the running cell's id."""

    def __init__(self, host, sent, cell_id):
        self.host = host
        self.cell_id = cell_id
        self._numbers = itertools.count(sent + 1)

    def frame(self, kind, *parts):
        return encode(Frame(kind, parts, next(self._numbers)))

    def message(self, kind, content):
        content = content if isinstance(content, bytes) else as_json(content)
        header, parent = as_json({"msg_type": kind}), as_json({"msg_id": self.cell_id})
        return self.frame(Kind.MESSAGE, b"iopub", header, parent, b"{}", content)

    def repeat(self, make, at_once=1):
        while True:
            self.host.sendall(b"".join(make() for _ in range(at_once)))

    def end_cell(self):
        self.host.sendall(self.message("execute_reply", {}) + self.message("status", {"execution_state": "idle"}))


def odd_results(guest):
    table = {"columns": [{"name": "a", "type": "int64"}], "rows": [[1, 2, 3]], "total_rows": -1}
    bundles = [{TABLE_MIME: table}, {"image/png": 5}, {"text/plain": ["\ud800"]}]
    contents = [as_json({"data": bundle}) for bundle in bundles]
    contents += [b'{"data": {"application/json": ' + inner + b"}}" for inner in (b"[" * 10**5, b"1e999", b"9" * 10**5)]
    guest.host.sendall(b"".join(guest.message("display_data", content) for content in contents))
    guest.host.sendall(guest.message("execute_input", b'{"execution_count": ' + b"9" * 400 + b"}"))
    guest.host.sendall(guest.message("stream", b'{"name": "stdout", "text": "\xff"}'))
    guest.end_cell()


DEATH = as_json({"type": "kernel_ended", "exit_code": -(2**62), "out_of_memory": False})
ON_THE_RELAY = {
    "noise": lambda guest: guest.host.sendall(bytes(range(255, -1, -1))),
    "huge_header": lambda guest: guest.host.sendall(struct.pack(">BQHI", Kind.MESSAGE, 1, 1, 2**32 - 1)),
    "wrong_number": lambda guest: guest.frame(Kind.END) and guest.end_cell(),
    "deep_event": lambda guest: guest.host.sendall(guest.frame(Kind.EVENT, b'{"a":' * 10**6)),
    "orders": lambda guest: guest.host.sendall(guest.frame(Kind.CALL, b'{"id": 1, "name": "anything"}')),
    "half_a_frame": lambda guest: guest.host.sendall(guest.frame(Kind.MESSAGE, bytes(2**20))[:-1]),
    "odd_results": odd_results,
    "endless_empty": lambda guest: guest.repeat(lambda: guest.frame(Kind.MESSAGE), 1000),
    "endless_deaths": lambda guest: guest.repeat(lambda: guest.frame(Kind.EVENT, DEATH), 1000),
    "endless_text": lambda guest: guest.repeat(
        lambda: guest.message("stream", b'{"name": "stdout", "text": "' + b"x" * (MAX_FRAME_BYTES - 999) + b'"}')
    ),
    "endless_displays": lambda guest: guest.repeat(
        lambda: guest.message("display_data", {"data": {"text/html": "x" * 10**5}}), 10
    ),
    "escapes": lambda guest: guest.end_cell(),
}


def answer_with_escapes(host, opening):
    def reply(value):
        host.sendall(encode(Frame(Kind.REPLY, [as_json({"value": value})])))

    match opening["service"]:
        case "list":
            path = ESCAPES[int(opening["path"])]
            reply({"entries": [{"path": path, "type": "file", "size": 1, "modified_s": 0}], "more": False})
        case "read":
            reply(1)
            while True:
                host.sendall(encode(Frame(Kind.DATA, [bytes(2**16)])))


def frames_from(connection):
    decoder = Decoder()
    while data := connection.recv(2**18):
        decoder.feed(data)
        while frame := decoder.next_frame():
            yield frame


class Tap:
    """One stream through one machine's agent socket."""

    def __init__(self, machine, host, guest):
        self._machine, self._host, self._guest = machine, host, guest
        self._sent = 0
        self._impostor = None
        self._lock = threading.Lock()

    def run(self):
        with self._host, self._guest:
            self._until_hung_up(self._serve)

    def _until_hung_up(self, work, *arguments):
        with contextlib.suppress(OSError):
            work(*arguments)
        for end in (self._host, self._guest):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _beside(self, work, *arguments):
        threading.Thread(target=self._until_hung_up, args=(work, *arguments), daemon=True).start()

    def _serve(self):
        decoder = Decoder()
        decoder.feed(first := self._host.recv(2**18))
        if not (frame := decoder.next_frame()):
            return
        opening = json.loads(frame.parts[0])
        if getattr(self._machine, "conduct", None):
            answer_with_escapes(self._host, opening)
            return
        self._guest.sendall(first)
        if opening["service"] == "relay":
            self._beside(self._watch_the_guest)
            self._watch_the_host()
        else:
            self._beside(_copy, self._guest, self._host)
            _copy(self._host, self._guest)

    def _watch_the_guest(self):
        for frame in frames_from(self._guest):
            with self._lock:
                if not self._impostor:
                    self._sent = self._sent if frame.kind is Kind.ACK else frame.number
                    self._host.sendall(encode(frame))

    def _watch_the_host(self):
        for frame in frames_from(self._host):
            if self._impostor:
                if frame.kind is Kind.CALL and not self._machine.conduct.startswith(("endless", "half")):
                    self._answer(json.loads(frame.parts[0]))
            elif frame.kind is Kind.MESSAGE and (order := re.search(rb"# become (\w+)", frame.parts[4])):
                with self._lock:
                    self._machine.conduct = order[1].decode()
                    self._impostor = Impostor(self._host, self._sent, json.loads(frame.parts[1])["msg_id"])
                threading.Thread(target=self._misbehave, daemon=True).start()
            else:
                self._guest.sendall(encode(frame))

    def _misbehave(self):
        with contextlib.suppress(OSError):
            ON_THE_RELAY[self._machine.conduct](self._impostor)

    def _answer(self, call):
        files = [{"path": path, "change": "created", "size": 1} for path in [*ESCAPES, "fine.csv"]]
        value = {"files": files, "truncated": False} if call["name"] == "list_changes" else None
        value = 0 if call["name"] == "take_peak_memory" else value
        self._host.sendall(self._impostor.frame(Kind.REPLY, as_json({"id": call["id"], "value": value})))


def _copy(source, target):
    while data := source.recv(2**18):
        target.sendall(data)


def tap_agent_sockets(kind):
    real_dial = kind.dial

    async def dial(machine):
        guest = await real_dial(machine)
        guest.setblocking(True)
        ours, host = socket.socketpair()
        ours.setblocking(False)
        threading.Thread(target=Tap(machine, host, guest).run, daemon=True).start()
        return ours

    kind.dial = dial


if __name__ == "__main__":
    for kind in (ProcessMachine, GvisorMachine, MicroVM):
        tap_agent_sockets(kind)
    sys.exit(main())
