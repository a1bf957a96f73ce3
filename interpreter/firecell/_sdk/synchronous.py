"""The blocking interface."""

import builtins
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Self

from firecell._models.audit import AuditEntry
from firecell._models.checkpoints import Checkpoint, CheckpointRequest, ForkRequest, PauseRequest
from firecell._models.contexts import ContextInfo, Language
from firecell._models.executions import Event, Execution, ExecutionInfo, FollowQuery, OutputQuery, StreamName
from firecell._models.files import FileInfo
from firecell._models.network import Network, RequestedNetwork
from firecell._models.packages import Installation
from firecell._models.parsing import build_request
from firecell._models.paths import SandboxPath
from firecell._models.sandboxes import Limits, OnExpiry, SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.tables import DEFAULT_PAGE_ROWS, FileFormat, Table
from firecell._models.variables import Variable, unpack_variables
from firecell._sdk import checkpoints, connection, local, operations, tables, transfers
from firecell._sdk.commands import Commands
from firecell._sdk.connection import Connection
from firecell._sdk.contexts import Contexts
from firecell._sdk.keys import Tokens
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import BackgroundLoop, background_loop
from firecell._sdk.oversight import Approvals, Audit
from firecell._sdk.ports import Ports
from firecell._sdk.transfers import FileData
from firecell._sdk.watches import Watch


class Sandbox:
    """A Python kernel in isolation. With `url` or FIRECELL_URL it runs on a gateway; otherwise on this machine."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        backend: str | None = None,
        image: str | None = None,
        env: Mapping[str, str] | None = None,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        limits: Limits | Mapping[str, float] | None = None,
        data: Sequence[str] | None = None,
        network: Network | Mapping[str, object] | None = None,
        pause_after: float | None = None,
        on_expiry: OnExpiry = "destroy",
        auto_resume: bool = True,
        checkpoint: Checkpoint | str | None = None,
        ca_file: LocalPath | None = None,
    ) -> None:
        request = build_request(
            SandboxRequest,
            image=image,
            env=env,
            ttl=ttl,
            metadata=metadata,
            limits=limits,
            data=data,
            network=network,
            pause_after=pause_after,
            on_expiry=on_expiry,
            auto_resume=auto_resume,
            checkpoint=checkpoints.reference(checkpoint),
        )
        self._loop = background_loop()
        self._connection = self._loop.wait(connection.create(url, token, backend, request, ca_file))
        self._created_here = True

    @classmethod
    def connect(
        cls, sandbox_id: str, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None
    ) -> Self:
        """Attach to a sandbox that is running on a gateway. Leaving a `with` block does not destroy it."""
        return cls._around(
            background_loop().wait(connection.attach(sandbox_id, url, token, ca_file)), created_here=False
        )

    @classmethod
    def _around(cls, started: Connection, created_here: bool) -> Self:
        box = cls.__new__(cls)
        box._loop, box._connection, box._created_here = background_loop(), started, created_here
        return box

    @property
    def id(self) -> str:
        return self._connection.id

    @property
    def files(self) -> "Files":
        return Files(self._loop, self._connection)

    @property
    def contexts(self) -> Contexts:
        return Contexts(self._connection.contexts())

    @property
    def executions(self) -> "Executions":
        return Executions(self._loop, self._connection)

    @property
    def checkpoints(self) -> "Checkpoints":
        return Checkpoints(self._loop, self._connection)

    @property
    def approvals(self) -> Approvals:
        return Approvals._of(self._connection.desk(), self.id)

    @property
    def tables(self) -> "Tables":
        return Tables(self._loop, self._connection)

    @property
    def ports(self) -> Ports:
        return Ports(self._connection.links())

    @property
    def commands(self) -> Commands:
        return Commands(self._loop, self._connection.commands())

    @property
    def tokens(self) -> Tokens:
        return Tokens(self._connection)

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Execution:
        """Run a cell. A cell that fails raises nothing here: look at `status` and `error`.

        A call that repeats an earlier one's `idempotency_key` runs nothing, and gets that one's outcome.
        An `atomic` cell that fails leaves variables and files as they were.
        With `mask`, the operator's secrets and patterns are masked in the output.
        It runs in `context`, or in the default context of `language`. `env` has variables for this cell alone.
        """
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return self._loop.wait(self._connection.run(request, idempotency_key))

    def stream(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Iterator[Event]:
        """Run a cell once iteration begins, yielding its output as it comes. The last event is an EndEvent."""
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        yield from _iterate(self._loop, self._connection.stream(request, idempotency_key))

    def submit(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> ExecutionInfo:
        """Queue a cell and return at once. Its `id` serves to follow or fetch it through `executions`."""
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return self._loop.wait(self._connection.submit(request, idempotency_key))

    def install(
        self,
        *requirements: str | Sequence[str],
        upgrade: bool = False,
        index_url: str | None = None,
        timeout: float | None = None,
    ) -> Installation:
        """Install packages with pip, for this sandbox alone. It takes a cell's turn, and raises InstallFailed."""
        request = operations.install_request(requirements, upgrade=upgrade, index_url=index_url, timeout=timeout)
        return self._loop.wait(self._connection.install(request))

    def notebook(self) -> str:
        """The cells that have run, with their output, as the text of an .ipynb file."""
        return self._loop.wait(operations.joined(self._connection.notebook())).decode()

    def audit(self) -> list[AuditEntry]:
        """What the audit trail has of this sandbox, oldest first. It works after the sandbox has ended."""
        return list(Audit._of(self._connection.desk(), self.id).entries(self.id))

    def usage(self) -> list[UsageSample]:
        """Its use of CPU, memory and disk at each time that this was asked, oldest first."""
        return self._loop.wait(self._connection.usage())

    def variables(self) -> list[Variable]:
        """What the cells have defined, by name, once those sent before have ended. It runs no lazy work."""
        return unpack_variables(self._loop.wait(self._connection.variables()))

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running cell of each context that has one."""
        self._loop.wait(self._connection.interrupt())

    def restart(self) -> None:
        """Replace the kernel. Variables and its processes are lost; files and running commands are kept."""
        self._loop.wait(self._connection.restart())

    def checkpoint(self, name: str | None = None, *, accept_loss: bool = False) -> Checkpoint:
        """Save variables and files as they are once the cells sent before have ended."""
        request = build_request(CheckpointRequest, name=name, accept_loss=accept_loss)
        return self._loop.wait(self._connection.checkpoint(request))

    def rollback(self, checkpoint: Checkpoint | str) -> None:
        """Return to one of this sandbox's checkpoints, given as itself, by id or by name."""
        self._loop.wait(checkpoints.roll_back(self._connection, checkpoint))

    def fork(
        self,
        count: int = 1,
        *,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        accept_loss: bool = False,
    ) -> list[Self]:
        """New sandboxes with this one's variables and files. Each is the caller's to close."""
        request = build_request(ForkRequest, count=count, ttl=ttl, metadata=metadata, accept_loss=accept_loss)
        children = self._loop.wait(self._connection.fork(request))
        return [self._around(child, created_here=True) for child in children]

    def pause(self, *, accept_loss: bool = False, keep_memory: bool = True) -> SandboxInfo:
        """Move the sandbox to disk. The next call that needs it wakes it."""
        request = build_request(PauseRequest, accept_loss=accept_loss, keep_memory=keep_memory)
        return self._loop.wait(self._connection.pause(request))

    def resume(self) -> SandboxInfo:
        return self._loop.wait(self._connection.resume())

    def export(self, destination: LocalPath) -> None:
        """Save the home of a paused sandbox as a tar archive, even if it cannot be woken."""
        self._loop.wait(local.save(self._connection.export(), destination))

    def info(self) -> SandboxInfo:
        return self._loop.wait(self._connection.info())

    def set_network(
        self, allow: Sequence[str] = (), *, forwards: Mapping[str, str] | None = None, upstreams: Sequence[str] = ()
    ) -> None:
        """Replace the whole policy, at once. Open connections that it does not allow are cut."""
        request = build_request(RequestedNetwork, allow=allow, forwards=forwards or {}, upstreams=upstreams)
        self._loop.wait(self._connection.set_network(request))

    def set_ttl(self, ttl: float) -> None:
        """Have the sandbox destroyed `ttl` seconds from now."""
        self._loop.wait(self._connection.update(build_request(SandboxUpdate, ttl=ttl)))

    def close(self) -> None:
        """Destroy the sandbox. It is no error if it has already ended."""
        self._loop.wait(operations.destroy(self._connection))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._created_here:
            self._loop.wait(operations.leave(self._connection, error))


class Executions:
    """The cells that a sandbox was sent, by any client."""

    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    def list(self) -> builtins.list[ExecutionInfo]:
        """Oldest first, including those that are running or waiting."""
        return self._loop.wait(self._connection.executions())

    def get(self, execution_id: str) -> Execution:
        """A cell's outcome, once it has ended."""
        return self._loop.wait(self._connection.outcome(execution_id))

    def follow(self, execution_id: str, *, skip: int = 0) -> Iterator[Event]:
        """Yield a cell's events after the first `skip`, waiting for those that are still to come."""
        yield from _iterate(self._loop, self._connection.follow(execution_id, build_request(FollowQuery, skip=skip)))

    def output(self, execution_id: str, stream: StreamName = "stdout") -> str:
        """The text that a cell has written so far, without the cut that its Execution may have."""
        chunks = self._connection.output(execution_id, build_request(OutputQuery, stream=stream))
        return self._loop.wait(operations.joined(chunks)).decode()


class Checkpoints:
    """They outlive the sandbox, and so does this object. Each is given as itself, by id or by name."""

    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    def list(self, *, of_all: bool = False) -> builtins.list[Checkpoint]:
        """Oldest first: this sandbox's, or with `of_all` those of every sandbox, ended ones too."""
        return self._loop.wait(self._connection.checkpoints(of_all))

    def delete(self, checkpoint: Checkpoint | str) -> None:
        self._loop.wait(checkpoints.delete(self._connection, checkpoint))

    def export(self, checkpoint: Checkpoint | str, destination: LocalPath) -> None:
        """Save its home as a tar archive, even if the rest of it is damaged."""
        self._loop.wait(checkpoints.export(self._connection, checkpoint, destination))


class Tables:
    """All of a table that a cell displayed. `table` is the result's Table, or its handle."""

    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    def page(
        self, table: Table | str, *, offset: int = 0, limit: int = DEFAULT_PAGE_ROWS, column_offset: int = 0
    ) -> Table:
        """Up to `limit` rows from `offset` on: fewer if they are large, and none past the end."""
        return self._loop.wait(tables.page(self._connection, table, offset, limit, column_offset))

    def read(self, table: Table | str, format: FileFormat = "parquet") -> bytes:
        """The whole table as the bytes of a file."""
        return self._loop.wait(tables.read(self._connection, table, format))

    def download(self, table: Table | str, destination: LocalPath, format: FileFormat | None = None) -> None:
        """Save the whole table, by default in the format that the name ends in."""
        self._loop.wait(tables.download(self._connection, table, destination, format))


class Files:
    """A sandbox's files. Paths are absolute, or relative to /home/user."""

    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    def write(self, path: SandboxPath, data: FileData, *, metadata: Mapping[str, str] | None = None) -> None:
        """Store bytes, text (as UTF-8) or the rest of a binary file, making folders as needed."""
        self._loop.wait(transfers.write(self._connection, path, data, metadata))

    def read(self, path: SandboxPath) -> bytes:
        return self._loop.wait(transfers.read(self._connection, path))

    def upload(self, source: LocalPath, path: SandboxPath | None = None) -> None:
        """Copy a local file or folder in, by default under its own name."""
        self._loop.wait(transfers.upload(self._connection, source, path))

    def download(self, path: SandboxPath, destination: LocalPath) -> builtins.list[FileInfo]:
        """Copy a file or a folder out, each file taking its name only when complete.

        Returns what was left out of a folder: pipes, sockets, and links that lead to no data of the sandbox's or to a
        folder that is copied anyway.
        """
        return self._loop.wait(transfers.download(self._connection, path, destination))

    def stat(self, path: SandboxPath) -> FileInfo:
        """Describe a file, a folder or a link, with its `details`."""
        return self._loop.wait(transfers.stat(self._connection, path))

    def make_folder(self, path: SandboxPath) -> None:
        self._loop.wait(transfers.make_folder(self._connection, path))

    def list(
        self, path: SandboxPath = "", *, recursive: bool = False, depth: int | None = None, details: bool = False
    ) -> builtins.list[FileInfo]:
        """What a folder holds, in order of name."""
        return self._loop.wait(transfers.list_folder(self._connection, path, recursive, depth, details))

    def watch(self, path: SandboxPath = "", *, recursive: bool = False) -> Watch:
        """For a `with` block, in which it gives the changes in a folder. The path may also be absolute."""
        return Watch(self._loop, self._connection.commands(), path, recursive)

    def move(self, source: SandboxPath, destination: SandboxPath, *, overwrite: bool = False) -> None:
        """Give a file or a folder a new path, making folders as needed."""
        self._loop.wait(transfers.move(self._connection, source, destination, overwrite))

    def delete(self, path: SandboxPath, *, recursive: bool = False) -> None:
        """Remove a file, or with `recursive` also a folder and all that it holds."""
        self._loop.wait(transfers.delete(self._connection, path, recursive))


def _iterate(loop: BackgroundLoop, events: AsyncGenerator[Event]) -> Iterator[Event]:
    # If the caller stops early, the background loop closes the generator when it is collected.
    while event := loop.wait(operations.next_event(events)):
        yield event
