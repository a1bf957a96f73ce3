"""Saving the files of a machine that was to be paused at its deadline, and has no gateway. The guest is hostile."""

import contextlib
import json
import os
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

from firecell_guest._wire.chunks import HEADER, HOME_ARCHIVE, REST_ARCHIVE, ChunkKind

# A gateway that is only restarting comes within this time, and can then keep the memory too.
_FROZEN_S = 60.0
_RETRY_S = 60.0
_SILENCE_S = 60.0
_PIECE_BYTES = 2**20
_MAX_REPORT_BYTES = 2**16


class Rescue(threading.Thread):
    """A thread that saves one machine's files.

    The agent holds every process still for as long as the stream is open. Once `is_over`, the machine is to end.
    """

    def __init__(self, order: dict[str, Any], machine_path: Path, handles: list[int]) -> None:
        super().__init__(daemon=True)
        self.is_over = False
        self._order = order
        self._machine_path = machine_path
        self._last_handle = os.dup(handles[-1])
        self._is_cancelled = threading.Event()
        self._stream: socket.socket | None = None

    def run(self) -> None:
        folder = Path(self._order["folder"])
        partial, opening, rest_s = folder.with_suffix(".partial"), self._order["first_opening"], 0.0
        while not self._is_cancelled.wait(min(rest_s, self._left_s)) and self._left_s:
            try:
                self._stream = self._dial()
                self._stream.sendall(bytes.fromhex(opening))
                shutil.rmtree(folder, ignore_errors=True)
                self._store(self._stream, partial)
                partial.rename(folder)
            except (OSError, ValueError):
                self._hang_up()
                shutil.rmtree(partial, ignore_errors=True)
                # From now on the agent ends every process first, and the machine only holds the files.
                rest_s = _RETRY_S if opening == self._order["later_opening"] else 0.0
                opening = self._order["later_opening"]
            else:
                self._is_cancelled.wait(min(_FROZEN_S, self._left_s))
                break
        self.is_over = True

    def close(self) -> None:
        """Stop saving. The machine's processes run on, if it has not been killed."""
        self._is_cancelled.set()
        self._hang_up()
        self.join(_SILENCE_S)
        self._hang_up()
        os.close(self._last_handle)

    @property
    def _left_s(self) -> float:
        return max(0.0, float(self._order["until"]) - time.time())

    def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            with stream, contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def _dial(self) -> socket.socket:
        """Connect to the agent. By way of descriptors, the addresses fit a socket's 107 bytes."""
        route = self._order["door"] or {}
        with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_connected:
            if "vsock" in route:
                handle = self._last_handle
            else:
                always.callback(os.close, handle := os.open(self._machine_path / route.get("datagrams", ""), os.O_PATH))
            if "datagrams" in route:
                stream, theirs = socket.socketpair()
                unless_connected.enter_context(stream)
                with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                    sender.settimeout(_SILENCE_S)
                    sender.connect(f"/proc/self/fd/{handle}")
                    socket.send_fds(sender, [b"."], [theirs.fileno()])
            else:
                stream = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
            stream.settimeout(_SILENCE_S)
            if "datagrams" not in route:
                stream.connect(f"/proc/self/fd/{handle}")
            if "vsock" in route:
                stream.sendall(b"CONNECT %d\n" % route["vsock"])
                if not stream.recv(32).startswith(b"OK "):
                    raise ConnectionResetError("the guest is not listening")
            unless_connected.pop_all()
            return stream

    def _store(self, stream: socket.socket, folder: Path) -> None:
        deadline, room = time.monotonic() + min(self._order["most_s"], self._left_s), self._order["most_bytes"]

        def read(size: int) -> bytearray:
            data = bytearray()
            while len(data) < size:
                if time.monotonic() > deadline or not (piece := stream.recv(size - len(data))):
                    raise ConnectionResetError("the guest broke off, or takes too long")
                data += piece
            return data

        folder.mkdir(mode=0o700, exist_ok=True)
        with open(folder / HOME_ARCHIVE, "wb") as home, open(folder / REST_ARCHIVE, "wb") as rest:
            files = {ChunkKind.HOME: home, ChunkKind.REST: rest}
            while True:
                part, size = HEADER.unpack(read(HEADER.size))
                if part not in files:
                    break
                if (room := room - size) < 0:
                    raise ValueError("the guest sends more than its disk can hold")
                for left in range(size, 0, -_PIECE_BYTES):
                    if shutil.disk_usage(folder).free < self._order["least_free_bytes"]:
                        raise ValueError("the host's disk is nearly full")
                    files[part].write(read(min(left, _PIECE_BYTES)))
            if part != ChunkKind.REPORT or size > _MAX_REPORT_BYTES or read(size) != json.dumps({}).encode():
                raise ValueError("the guest did not send all")
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
