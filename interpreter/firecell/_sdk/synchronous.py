"""The blocking interface."""

from collections.abc import Iterator, Mapping
from typing import Self

from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._models.parsing import build_request
from firecell._models.sandboxes import Limits, SandboxInfo, SandboxRequest, SandboxUpdate
from firecell._sdk import connection, operations
from firecell._sdk.connection import Connection
from firecell._sdk.loop import BackgroundLoop, background_loop
from firecell._sdk.operations import FileData, LocalPath


class Sandbox:
    """A Python kernel in isolation. With `url` or FIRECELL_URL it runs on a gateway; otherwise on this machine."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        backend: str | None = None,
        env: Mapping[str, str] | None = None,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        limits: Limits | Mapping[str, float] | None = None,
    ) -> None:
        request = build_request(SandboxRequest, env=env, ttl=ttl, metadata=metadata, limits=limits)
        self._loop = background_loop()
        self._connection = self._loop.wait(connection.create(url, token, backend, request))
        self._created_here = True

    @classmethod
    def connect(cls, sandbox_id: str, url: str | None = None, token: str | None = None) -> Self:
        """Attach to a sandbox that is running on a gateway. Leaving a `with` block does not destroy it."""
        box = cls.__new__(cls)
        box._loop = background_loop()
        box._connection = box._loop.wait(connection.attach(sandbox_id, url, token))
        box._created_here = False
        return box

    @property
    def id(self) -> str:
        return self._connection.id

    @property
    def files(self) -> "Files":
        return Files(self._loop, self._connection)

    def run(self, code: str, *, timeout: float | None = None) -> Execution:
        """Run a cell. A cell that fails raises nothing here: look at `status` and `error`."""
        return self._loop.wait(self._connection.run(build_request(ExecutionRequest, code=code, timeout=timeout)))

    def stream(self, code: str, *, timeout: float | None = None) -> Iterator[Event]:
        """Run a cell once iteration begins, yielding its output as it comes. The last event is an EndEvent."""
        events = self._connection.stream(build_request(ExecutionRequest, code=code, timeout=timeout))
        # If the caller stops early, the background loop closes the generator when it is collected.
        while event := self._loop.wait(operations.next_event(events)):
            yield event

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running cell, if there is one."""
        self._loop.wait(self._connection.interrupt())

    def restart(self) -> None:
        """Replace the kernel. Variables and processes are lost; files are kept."""
        self._loop.wait(self._connection.restart())

    def info(self) -> SandboxInfo:
        return self._loop.wait(self._connection.info())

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


class Files:
    """A sandbox's files. Paths are relative to /home/user."""

    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    def write(self, path: str, data: FileData) -> None:
        """Store bytes, text (as UTF-8) or the rest of a binary file, making folders as needed."""
        self._loop.wait(operations.write(self._connection, path, data))

    def read(self, path: str) -> bytes:
        return self._loop.wait(operations.read(self._connection, path))

    def upload(self, source: LocalPath, path: str | None = None) -> None:
        """Copy a local file in, by default under its own name."""
        self._loop.wait(operations.upload(self._connection, source, path))

    def download(self, path: str, destination: LocalPath) -> None:
        """Copy a file out. `destination` is replaced only when the copy is complete."""
        self._loop.wait(operations.download(self._connection, path, destination))

    def delete(self, path: str) -> None:
        self._loop.wait(self._connection.delete_file(path))
