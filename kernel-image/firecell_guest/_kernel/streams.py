"""stdout and stderr, including what subprocesses and C code write to descriptors 1 and 2."""

import codecs
import contextlib
import os
import select
import sys
import threading
from time import monotonic
from typing import Any, ClassVar

from ipykernel.iostream import OutStream
from jupyter_client.session import Session

from firecell_guest._kernel import named_as_its_base
from firecell_guest._kernel.iopub import OutputThread
from firecell_guest._results.quiet import MUTED

_PIPE_BYTES = 2**16
# Past this a writer waits for its text to be sent. ipykernel would buffer a flood until memory ran out.
_MAX_UNSENT_CHARS = 2**17
# A change of stream costs a message, so a loop that does little else keeps its exact order only for so long.
_TURNS_AT_ONCE, _TURNS_PER_S = 2000, 100


class _Turns:
    """A token bucket for the changes between stdout and stderr that are sent in order."""

    def __init__(self) -> None:
        self._left: float = _TURNS_AT_ONCE
        self._counted_at = 0.0

    def take(self) -> bool:
        now = monotonic()
        self._left = min(_TURNS_AT_ONCE, self._left + abs(now - self._counted_at) * _TURNS_PER_S)
        self._counted_at = now
        if has_one := self._left >= 1:
            self._left -= 1
        return has_one


@named_as_its_base
class DescriptorStream(OutStream):
    """A stream that empties its descriptor's pipe on each flush. ipykernel's reader can trail the cell's end."""

    flush_interval = 0.05
    by_name: ClassVar[dict[str, "DescriptorStream"]] = {}
    _turns = _Turns()

    def __init__(self, session: Session, pub_thread: OutputThread, name: str, **options: Any) -> None:
        super().__init__(session, pub_thread, name, watchfd=False, **options)
        self.by_name[name] = self
        self._descriptor = {"stdout": 1, "stderr": 2}[name]
        self._other_name = "stderr" if name == "stdout" else "stdout"
        self.buffer = open(self._descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unsent_chars = 0
        # False while a copy is being revived, when a write would wait for the last kernel.
        self.has_thread = True
        self._is_flushing = False
        # The writing end is never closed: the reader must not meet the end of the pipe if a cell closes its copy.
        self._pipe, writer = os.pipe()
        os.dup2(writer, self._descriptor)
        os.set_blocking(self._pipe, False)
        self.pipe_inode = os.fstat(self._pipe).st_ino
        self._watch_pipe()

    def move_to(self, pub_thread: OutputThread) -> None:
        """Go on in a revived copy of the kernel, without the text that the last kernel had or left in the pipe."""
        self.pub_thread, self._io_loop, self._master_pid = pub_thread, pub_thread.io_loop, os.getpid()
        self._buffer_lock = threading.RLock()
        self._buffers.clear()
        self._flush_pending, self._is_flushing, self.has_thread = False, False, True
        with contextlib.suppress(OSError):
            while os.read(self._pipe, _PIPE_BYTES):
                pass
        self._watch_pipe()

    def fileno(self) -> int:
        return self._descriptor

    def reconfigure(self, **_: object) -> None:
        """Do nothing. Scripts call this to ask for UTF-8 or line buffering, and have as good as both."""

    def close(self) -> None:
        """Do nothing, since later cells need the stream."""

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        if MUTED.get() or not self.has_thread:
            return len(string)
        if len(string) > _MAX_UNSENT_CHARS:
            for start in range(0, len(string), _MAX_UNSENT_CHARS):
                self.write(string[start : start + _MAX_UNSENT_CHARS])
        elif string:
            if other := self._stream_ahead():
                other.flush()
            OutStream.write(self, string)
            self._unsent_chars += len(string)
            if self._unsent_chars >= _MAX_UNSENT_CHARS:
                self.flush()
        return len(string)

    def flush(self) -> None:
        """Flush only if there is text. ipykernel flushes six times a cell, and waits for its thread each time."""
        # In the order in which text moves, so that none can slip past the check.
        has_text = self._has_piped_text() or self._buffers or self._is_flushing or not self.pub_thread.is_drained
        if has_text and self.has_thread:
            super().flush()

    def _stream_ahead(self) -> "DescriptorStream | None":
        """Return the other stream if it has text that must be sent before more of this one's."""
        other = self.by_name.get(self._other_name)
        # A fork has a copy of its parent's unsent text.
        if not (other and other._buffers and self._is_master_process()):
            return None
        # A signal's handler or a finalizer may write in the middle of a write, and would wait for itself.
        return other if not other._buffer_lock._is_owned() and self._turns.take() else None  # type: ignore[attr-defined]

    def _watch_pipe(self) -> None:
        loop = self._io_loop
        self.pub_thread.schedule(lambda: loop.add_handler(self._pipe, lambda *_: self._flush(), loop.READ))

    def _has_piped_text(self) -> bool:
        watch = select.poll()
        watch.register(self._pipe, select.POLLIN)
        return bool(watch.poll(0))

    def _flush(self) -> None:
        self._unsent_chars, self._is_flushing = 0, True
        try:
            if self._is_master_process():
                with contextlib.suppress(BlockingIOError):
                    piped = self._decoder.decode(os.read(self._pipe, _PIPE_BYTES))
                    if other := self._stream_ahead():
                        OutStream._flush(other)
                    super().write(piped)
            super()._flush()
        finally:
            self._is_flushing = False


def restore_broken_streams() -> None:
    """Put back a stream that a cell replaced with one that cannot be flushed. ipykernel would never end that cell."""
    for name, own in DescriptorStream.by_name.items():
        if getattr(sys, name) is not own:
            try:
                getattr(sys, name).flush()
            except Exception:
                setattr(sys, name, own)
