"""stdout and stderr, including what subprocesses and C code write to descriptors 1 and 2."""

import codecs
import contextlib
import os
from typing import Any

from ipykernel.iostream import IOPubThread, OutStream
from jupyter_client.session import Session

_PIPE_BYTES = 2**16


class DescriptorStream(OutStream):
    """Empties its pipe on each flush. ipykernel's own reader is a thread whose text can trail the end of the cell."""

    flush_interval = 0.05

    def __init__(self, session: Session, pub_thread: IOPubThread, name: str, **options: Any) -> None:
        super().__init__(session, pub_thread, name, watchfd=False, **options)
        self._descriptor = {"stdout": 1, "stderr": 2}[name]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The writing end is never closed: the reader must not meet the end of the pipe if a cell closes its copy.
        self._pipe, writer = os.pipe()
        os.dup2(writer, self._descriptor)
        os.set_blocking(self._pipe, False)
        loop = pub_thread.io_loop
        pub_thread.schedule(lambda: loop.add_handler(self._pipe, lambda *_: self._flush(), loop.READ))

    def fileno(self) -> int:
        return self._descriptor

    def _flush(self) -> None:
        if self._is_master_process():
            with contextlib.suppress(BlockingIOError):
                self.write(self._decoder.decode(os.read(self._pipe, _PIPE_BYTES)))
        super()._flush()
