"""Reading a command's pipes into its log, and serving the log to the host's readers."""

import asyncio
import contextlib
import os
from typing import Any

from firecell_guest._agent.commands.log import CommandLog, ReaderCursor
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire import Frame, FrameStream, Kind, encode

_READ_BYTES = 2**16
# The largest pipe holds this many reads.
_LAST_READS = 16
# Waiting is counted in ticks, so the time that a machine stands still for a snapshot costs a reader only one.
_TICK_S = 0.1
# How long a pipe that outlives its command is listened to, for what a filter such as `tee` still has.
_LINGER_S = 0.1


class OutputReader:
    def __init__(self, pipes: dict[int, bytes], first_credit_s: float, is_terminal: bool) -> None:
        """Start reading. `pipes` has each descriptor's mark, and the first reader is expected for `first_credit_s`."""
        self.log = CommandLog()
        # For how long a reader that took nothing has held the command up.
        self.held_s = 0.0
        self.log.cursors.append(ReaderCursor(0, first_credit_s, is_away=True))
        self._pipes = pipes
        self._is_terminal = is_terminal
        self._loop = asyncio.get_running_loop()
        self._is_listening = False
        self._tick: asyncio.TimerHandle | None = None
        self._end: dict[str, Any] | None = None
        self._is_complete = False
        self._changed = asyncio.Event()
        self._update_listening()

    def finish(self, end: dict[str, Any]) -> None:
        """Note the command's end. Its children may hold the pipes for long."""
        self._end = end
        self._drain()
        if self._pipes:
            self._loop.call_later(_LINGER_S, self._complete)
        else:
            self._complete()

    async def serve(self, stream: FrameStream, offset: int) -> None:
        cursor, may_return = self.log.join(offset), True
        sending: asyncio.Task[int] | None = None
        try:
            await stream.write_json(Kind.REPLY, {})
            while (frame := await stream.read(Kind.ACK, Kind.END)).kind is Kind.ACK:
                self.log.advance(cursor, frame.number, await sending if sending else 0)
                self._update_listening()
                sending = start_task(self._send_next(stream, frame.number))
            may_return = False
        finally:
            if sending:
                sending.cancel()
            self.log.leave(cursor, may_return)
            self._update_listening()

    async def _send_next(self, stream: FrameStream, offset: int) -> int:
        """Send the next batch, or the outcome if there is no more. Return how many bytes were sent."""
        while not ((batch := self.log.batch(offset))[1] or self._is_complete):
            await self._changed.wait()
        start, parts = batch
        if parts:
            stream.write_encoded(encode(Frame(Kind.DATA, parts, start)))
        else:
            with contextlib.suppress(ConnectionError):
                await stream.write_json(Kind.REPLY, {"value": {**(self._end or {}), "size": self.log.size}})
        return sum(map(len, parts))

    def _complete(self) -> None:
        if not self._is_complete:
            self._drain()
            self._is_complete = True
            # A terminal hangs up. A closed pipe would kill a server that was left running, so that is read on.
            for descriptor in list(self._pipes) if self._is_terminal else ():
                self._close(descriptor)
            self._notify()

    def _drain(self) -> None:
        for descriptor in list(self._pipes):
            for _ in range(_LAST_READS):
                if not self._read(descriptor):
                    break
        self._notify()

    def _on_readable(self, descriptor: int) -> None:
        self._read(descriptor)
        if self._end and not self._pipes:
            self._complete()
        self._notify()

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            # A terminal's way of saying that its other end is closed.
            data = b""
        if not data:
            self._close(descriptor)
        elif not self._is_complete:
            self.log.add(self._pipes[descriptor], data)
        return bool(data)

    def _close(self, descriptor: int) -> None:
        del self._pipes[descriptor]
        self._loop.remove_reader(descriptor)
        os.close(descriptor)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
        self._update_listening()

    def _update_listening(self) -> None:
        if (should_listen := self._is_complete or not self.log.is_full) != self._is_listening:
            self._is_listening = should_listen
            for descriptor in self._pipes:
                if should_listen:
                    self._loop.add_reader(descriptor, self._on_readable, descriptor)
                else:
                    self._loop.remove_reader(descriptor)
        if self.log.is_waiting and not self._tick:
            self._tick = self._loop.call_later(_TICK_S, self._charge, self.log.size)

    def _charge(self, earlier_size: int) -> None:
        self._tick = None
        if self.log.is_full and self.log.size == earlier_size:
            self.held_s += _TICK_S
        self.log.charge(_TICK_S)
        self._update_listening()
