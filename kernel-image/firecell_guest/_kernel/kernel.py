"""ipykernel's kernel, made in the template and given its sockets and threads after the fork."""

import contextlib
import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Self

from ipykernel.ipkernel import IPythonKernel

from firecell_guest._carry import state
from firecell_guest._carry.sending import describe_error
from firecell_guest._interpreter.exiting import prepare_exit
from firecell_guest._interpreter.randomness import renew_randomness
from firecell_guest._interpreter.startup import START
from firecell_guest._kernel import named_as_its_base, revival, spare_descriptors
from firecell_guest._kernel.clients import is_from_client
from firecell_guest._kernel.packages import note_variables
from firecell_guest._kernel.queries import QueryHandler
from firecell_guest._kernel.session import BoundedSession
from firecell_guest._kernel.shell import Shell
from firecell_guest._kernel.streams import restore_broken_streams
from firecell_guest._kernel.widgets import SHOWN_WIDGETS
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._system import linux
from firecell_guest._undo.freezing import bounded
from firecell_guest._undo.pools import Unforkable, user_threads
from firecell_guest._wire import QUERY_REQUEST
from firecell_guest._wire.chunks import LOAD_REQUEST, SAVE_REQUEST

_OWN_REQUESTS = (
    *("firecell_environment", "firecell_exit", "firecell_history", "firecell_identity", "firecell_threads"),
    *(QUERY_REQUEST, SAVE_REQUEST, LOAD_REQUEST),
)
# The place of a request's header, after its identity, delimiter and signature.
_HEADER = 3


@named_as_its_base
class ForkableKernel(IPythonKernel):
    """ipykernel's kernel. Each `firecell_` method handles the shell message of that name."""

    msg_types = [*IPythonKernel.msg_types, *_OWN_REQUESTS]  # noqa: RUF012
    _queries = QueryHandler()

    @classmethod
    def instance(cls, **parts: Any) -> Self:
        """Return the template's instance, and attach the sockets that the application now brings."""
        was_made = cls.initialized()
        kernel = super().instance(**parts)
        if was_made and parts:
            kernel._attach(parts)
        return kernel

    def _attach(self, parts: dict[str, Any]) -> None:
        for name, part in parts.items():
            if name.endswith(("_stream", "_socket", "_thread")):
                setattr(self, name, part)
        self.ident = str(uuid.uuid4())
        self._stdout, self._stderr = sys.stdout, sys.stderr
        assert self.shell is not None
        self.shell.displayhook.pub_socket = self.shell.display_pub.pub_socket = self.iopub_socket
        self.debugger.debugpy_client.debugpy_stream = self.debugpy_stream
        self.debugger.shell_socket = self.debug_shell_socket

    def start_again(self) -> None:
        """Serve on new sockets, and tell no client of a start."""
        vars(self)["_publish_status"] = lambda *_: None
        self.start()
        del vars(self)["_publish_status"]

    async def dispatch_shell(self, msg: Any, /, subshell_id: str | None = None, *, concurrent: bool = False) -> None:
        """Handle a message, and send the `idle` that the host waits for even after the likes of CancelledError."""
        if len(msg) > _HEADER and b"firecell_freeze" in msg[_HEADER].bytes and self._freeze_if_asked(msg):
            return
        try:
            await super().dispatch_shell(msg, subshell_id, concurrent=concurrent)
        except BaseException as error:
            if not (concurrent or isinstance(error, SystemExit)):
                self._publish_status("idle", "shell")
            raise

    def _freeze_if_asked(self, frames: Any) -> bool:
        """Handle a request for a frozen copy. It has no `busy` and `idle`, which would slow every atomic cell."""
        assert self.session
        if json.loads(frames[_HEADER].bytes)["msg_type"] != "firecell_freeze":
            return False
        spare_descriptors.release()
        try:
            revival.freeze(self.parent, json.loads(frames[-1].bytes))
        except Exception as error:
            stream = self.shell_channel_thread.manager.get_subshell_to_shell_channel_socket(None)
            reason = str(error) if isinstance(error, Unforkable) else describe_error(error)
            self.session.send(stream, "firecell_freeze_reply", {"reason": reason}, ident=frames[0].bytes)
        return True

    async def firecell_threads(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        assert self.session
        self.session.send(stream, "firecell_threads_reply", {"threads": bounded(user_threads())}, parent, ident)

    async def firecell_environment(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        """Set the sandbox's variables. They come as data, because the kernel starts before they are known."""
        note_variables(parent["content"])
        _set_variables(parent["content"])

    async def firecell_exit(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Run the exit handlers. The agent then kills the kernel, while it can still tell which processes are its."""
        assert self.session
        prepare_exit()
        self.session.send(stream, "firecell_exit_reply", {}, parent, ident)

    async def firecell_history(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        """Count the cells that ran in the kernel which this one replaces."""
        assert self.shell
        for code in parent["content"]["cells"]:
            self.shell.history_manager.store_inputs(self.shell.execution_count, self.shell.transform_cell(code), code)
            self.shell.execution_count += 1
        if (exit_code := parent["content"]["exit_code"]) is not None:
            self.shell.user_ns["_exit_code"] = exit_code

    async def firecell_identity(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Take a new key, session and seeds. The agent asks after a restore, once the machine's entropy is new."""
        assert isinstance(self.session, BoundedSession)
        renew_randomness()
        # A new sandbox's storage may have just been mounted over the folder that the kernel is in.
        with contextlib.suppress(OSError):
            os.chdir(os.getcwd())
        self.ident = str(uuid.uuid4())
        self.session.renew(parent["content"]["key"].encode())
        self.session.send(stream, "firecell_identity_reply", {}, parent, ident)

    async def firecell_inquiry(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        assert self.session
        content, buffers = self._queries.answer(parent["content"], self.shell)
        self.session.send(stream, f"{QUERY_REQUEST}_reply", content, parent, ident, buffers=list(buffers))

    async def firecell_save(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        spare_descriptors.release()
        state.save(self.shell, parent["content"])

    async def firecell_load(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        state.load(self.shell, parent["content"])

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        # It rides with the cell, because a message of its own would slow a sandbox's start.
        HANDLES.budget_bytes = parent["content"].get("firecell_table_bytes", HANDLES.budget_bytes)
        HANDLES.suffix = parent["content"].get("firecell_context", "")
        START.is_replaceable = parent["metadata"].get("firecell_replaceable", False)
        spare_descriptors.hold()
        with _temporary_variables(parent["content"].get("firecell_env")):
            await super().execute_request(stream, ident, parent)

    async def do_execute(self, code: str, *arguments: Any, **options: Any) -> Any:
        assert isinstance(self.shell, Shell)
        self.shell.cell_code, self.shell.error_line = code, None
        try:
            reply = await super().do_execute(code, *arguments, **options)
            if START.is_replaceable:
                reply["firecell_exit_code"] = self.shell.user_ns.get("_exit_code")
            if not is_from_client(self.shell.get_parent()) and (widgets := SHOWN_WIDGETS.take_texts()):
                reply["firecell_widgets"] = widgets
            return reply | {"firecell_line": self.shell.error_line}
        finally:
            restore_broken_streams()
            # What sits in these buffers was written by this cell.
            linux.flush_c_streams()
            for original in filter(None, (sys.__stdout__, sys.__stderr__)):
                with contextlib.suppress(OSError, ValueError):
                    original.flush()


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()
    if "TMPDIR" in variables:
        tempfile.tempdir = variables["TMPDIR"] or "/tmp"


@contextlib.contextmanager
def _temporary_variables(variables: Mapping[str, str] | None) -> Iterator[None]:
    if not variables:
        yield
        return
    before = {name: os.environ.get(name) for name in variables}
    try:
        _set_variables(variables)
        yield
    finally:
        _set_variables(before)
