"""Sending a snapshot's chunks to the host, over a socket that blocks."""

import json
import os
import select
import socket
import time

from firecell_guest._wire.chunks import HEADER, ChunkKind

# The host gives up sooner. This only frees a guest whose host hangs.
HOST_TIMEOUT_S = 120.0
_BATCH_BYTES = 2**17
_PIECE_BYTES = 2**24


class ChunkSender:
    def __init__(self, host: socket.socket, part: ChunkKind) -> None:
        self._host = host
        self._part = part
        self._batch = bytearray()
        self._sent_at = time.monotonic()

    def write(self, data: bytes | memoryview) -> None:
        if len(data) < _BATCH_BYTES:
            self._batch += data
            if len(self._batch) >= _BATCH_BYTES:
                self.flush()
            return
        self._begin(len(data))
        for start in range(0, len(data), _PIECE_BYTES):
            self._host.sendall(memoryview(data)[start : start + _PIECE_BYTES])

    def write_from(self, file: int, start: int, size: int) -> None:
        """Send exactly `size` bytes of a file, even if it has shrunk."""
        if size < _BATCH_BYTES:
            self.write(os.pread(file, size, start).ljust(size, b"\0"))
            return
        self._begin(size)
        with open(file, "rb", buffering=0, closefd=False) as opened:
            sent = self._host.sendfile(opened, start, size)
        for missing in range(size - sent, 0, -_BATCH_BYTES):
            self._host.sendall(bytes(min(missing, _BATCH_BYTES)))

    def write_from_socket(self, source: int, pipe: tuple[int, int]) -> None:
        """Send what has arrived on a socket, without a copy, by way of an empty pipe."""
        outlet, inlet = pipe
        self._begin(size := os.splice(source, inlet, _PIECE_BYTES))
        while size:
            try:
                size -= os.splice(outlet, self._host.fileno(), size)
            except BlockingIOError:
                (poller := select.poll()).register(self._host, select.POLLOUT)
                if not poller.poll(1000 * HOST_TIMEOUT_S):
                    raise TimeoutError("the host does not read") from None

    def keep_alive(self, interval_s: float) -> None:
        if time.monotonic() - self._sent_at > interval_s:
            self.flush()

    def start_again(self) -> None:
        """Have the host drop what was sent so far."""
        self._batch.clear()
        send_report(self._host, starts_again=True)

    def flush(self) -> None:
        self._begin(0)

    def _begin(self, more_bytes: int) -> None:
        self._host.sendall(HEADER.pack(self._part, len(self._batch) + more_bytes) + self._batch)
        self._batch.clear()
        self._sent_at = time.monotonic()


def send_report(host: socket.socket, **fields: object) -> None:
    text = json.dumps(fields).encode()
    host.sendall(HEADER.pack(ChunkKind.REPORT, len(text)) + text)


def describe_error(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}")


def printable(text: str) -> str:
    return text[:300].encode(errors="replace").decode()
