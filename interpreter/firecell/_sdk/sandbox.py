"""`Sandbox` and `AsyncSandbox`, and the choice between an embedded sandbox and one on a gateway."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

from firecell._errors import VariablesNotCarried
from firecell._models.audit import AuditEntry
from firecell._models.checkpoints import Checkpoint, CheckpointRequest, ForkRequest, PauseRequest, RollbackRequest
from firecell._models.contexts import ContextInfo, Language
from firecell._models.executions import Event, Execution, ExecutionInfo, ExecutionRequest
from firecell._models.network import Network, RequestedNetwork
from firecell._models.packages import Installation, InstallRequest
from firecell._models.parsing import build_request
from firecell._models.problems import LOSS_REMEDY
from firecell._models.sandboxes import Limits, OnExpiry, SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.variables import Variable, unpack_variables
from firecell._sdk import local
from firecell._sdk.audit import Approvals, AsyncApprovals, audit_pages
from firecell._sdk.checkpoints import AsyncCheckpoints, Checkpoints
from firecell._sdk.commands import AsyncCommands, Commands
from firecell._sdk.contexts import AsyncContexts, Contexts, context_id
from firecell._sdk.drivers import SandboxDriver, destroy, read_all
from firecell._sdk.executions import AsyncExecutions, Executions
from firecell._sdk.files import AsyncFiles, Files
from firecell._sdk.keys import AsyncTokens, Tokens
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop
from firecell._sdk.ports import AsyncPorts, Ports
from firecell._sdk.tables import AsyncTables, Tables
from firecell._sdk.twins import blocking, on_loop, returning_own_class

_Create = Callable[[], Coroutine[Any, Any, SandboxDriver]]


class _SandboxBase:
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
        root: bool | None = None,
        network: Network | Mapping[str, object] | None = None,
        pause_after: float | None = None,
        on_expiry: OnExpiry = "destroy",
        auto_resume: bool = True,
        checkpoint: Checkpoint | str | None = None,
        accept_loss: bool = False,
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
            root=root,
            network=network,
            pause_after=pause_after,
            on_expiry=on_expiry,
            auto_resume=auto_resume,
            checkpoint=_reference(checkpoint),
            accept_loss=accept_loss,
        )
        self._loop = background_loop()
        self._started: SandboxDriver | None = None
        self._created_here = True
        self._schedule_start(functools.partial(_create, url, token, backend, request, ca_file))

    @property
    def id(self) -> str:
        return self._driver.id

    @property
    def _driver(self) -> SandboxDriver:
        if self._started is None:
            raise RuntimeError(
                "this sandbox has not started: use `async with AsyncSandbox()` or `await AsyncSandbox()`"
            )
        return self._started

    def _schedule_start(self, create: _Create) -> None:
        raise NotImplementedError

    @classmethod
    def _unstarted(cls) -> Self:
        return cls()

    @classmethod
    def _wrap(cls, driver: SandboxDriver, created_here: bool) -> Self:
        box = cls._unstarted()
        box._loop, box._started, box._created_here = background_loop(), driver, created_here
        return box


class AsyncSandbox(_SandboxBase):
    """A `Sandbox` for asyncio. It starts with `async with AsyncSandbox() as box`, or `box = await AsyncSandbox()`."""

    @classmethod
    async def connect(
        cls, sandbox_id: str, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None
    ) -> Self:
        """Attach to a sandbox that is running on a gateway. Leaving a `with` block does not destroy it."""
        return cls._wrap(await background_loop().wait_async(_attach(sandbox_id, url, token, ca_file)), False)

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._loop, self._driver)

    @property
    def commands(self) -> AsyncCommands:
        return AsyncCommands(self._loop, self._driver)

    @property
    def contexts(self) -> AsyncContexts:
        return AsyncContexts(self._loop, self._driver)

    @property
    def executions(self) -> AsyncExecutions:
        return AsyncExecutions(self._loop, self._driver)

    @property
    def checkpoints(self) -> AsyncCheckpoints:
        return AsyncCheckpoints(self._loop, self._driver)

    @property
    def tables(self) -> AsyncTables:
        return AsyncTables(self._loop, self._driver)

    @property
    def ports(self) -> AsyncPorts:
        return AsyncPorts(self._loop, self._driver)

    @property
    def tokens(self) -> AsyncTokens:
        return AsyncTokens(self._loop, self._driver)

    @property
    def approvals(self) -> AsyncApprovals:
        return AsyncApprovals._of(self._driver)

    @on_loop
    async def run(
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
        request = _cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return await self._driver.run(request, idempotency_key)

    @on_loop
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
    ) -> AsyncIterator[Event]:
        """Run a cell once iteration begins, yielding its output as it comes. The last event is an EndEvent."""
        request = _cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return self._driver.stream(request, idempotency_key)

    @on_loop
    async def submit(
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
        request = _cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return await self._driver.submit(request, idempotency_key)

    @on_loop
    async def install(
        self,
        *requirements: str | Sequence[str],
        upgrade: bool = False,
        index_url: str | None = None,
        timeout: float | None = None,
    ) -> Installation:
        """Install packages with pip, for this sandbox alone. It queues as a cell does, and raises InstallFailed."""
        names = [name for one in requirements for name in (one if isinstance(one, list | tuple) else [one])]
        request = build_request(
            InstallRequest, requirements=names, upgrade=upgrade, index_url=index_url, timeout=timeout
        )
        return await self._driver.install(request)

    @on_loop
    async def notebook(self) -> str:
        """Return the cells that have run, with their output, as the text of an .ipynb file."""
        return (await read_all(self._driver.notebook())).decode()

    @on_loop
    async def audit(self) -> list[AuditEntry]:
        """Return this sandbox's entries in the audit trail, oldest first. It works after the sandbox has ended."""
        return [entry async for page in audit_pages(self._driver.audit, self.id, 0) for entry in page]

    @on_loop
    async def usage(self) -> list[UsageSample]:
        """Sample the sandbox's use of CPU, memory and disk, and return the samples so far, oldest first."""
        return await self._driver.usage()

    @on_loop
    async def variables(self) -> list[Variable]:
        """List what the cells have defined, by name, once those sent before have ended. It runs no lazy work."""
        return unpack_variables(await self._driver.variables())

    @on_loop
    async def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running cell of each context that has one."""
        await self._driver.interrupt()

    @on_loop
    async def restart(self) -> None:
        """Replace the kernel. Variables and its processes are lost; files and running commands are kept."""
        await self._driver.restart()

    @on_loop
    async def checkpoint(self, name: str | None = None, *, accept_loss: bool = False) -> Checkpoint:
        """Save variables and files as they are once the cells sent before have ended.

        `losses` names what its stored copy lacks. `accept_loss` lets new sandboxes start from it all the same.
        """
        return await self._driver.checkpoint(build_request(CheckpointRequest, name=name, accept_loss=accept_loss))

    @on_loop
    async def rollback(self, checkpoint: Checkpoint | str) -> None:
        """Return to one of this sandbox's checkpoints, given as itself, by id or by name."""
        await self._driver.roll_back(build_request(RollbackRequest, checkpoint=_reference(checkpoint)))

    @on_loop
    async def fork(
        self,
        count: int = 1,
        *,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        accept_loss: bool = False,
    ) -> list[Self]:
        """Start new sandboxes with this one's variables and files. The caller must close each.

        It raises VariablesNotCarried if they would lack something, unless `accept_loss` is set.
        """
        request = build_request(ForkRequest, count=count, ttl=ttl, metadata=metadata, accept_loss=accept_loss)
        with _advising_on_losses():
            return [self._wrap(child, created_here=True) for child in await self._driver.fork(request)]

    @on_loop
    async def pause(self, *, accept_loss: bool = False, keep_memory: bool = True) -> SandboxInfo:
        """Stop the sandbox, and store a copy, whose `losses` are named. The next call that needs it resumes it."""
        return await self._driver.pause(build_request(PauseRequest, accept_loss=accept_loss, keep_memory=keep_memory))

    @on_loop
    async def resume(self) -> SandboxInfo:
        """Start a paused sandbox again."""
        return await self._driver.resume()

    @on_loop
    async def export(self, destination: LocalPath) -> None:
        """Save the home of a paused sandbox as a tar archive, even if it cannot be resumed."""
        await local.save(self._driver.export(), destination)

    @on_loop
    async def info(self) -> SandboxInfo:
        """Describe the sandbox: its state, limits and settings."""
        return await self._driver.info()

    @on_loop
    async def set_network(
        self, allow: Sequence[str] = (), *, forwards: Mapping[str, str] | None = None, upstreams: Sequence[str] = ()
    ) -> None:
        """Replace the whole network policy, at once. Open connections that it does not allow are cut."""
        request = build_request(RequestedNetwork, allow=allow, forwards=forwards or {}, upstreams=upstreams)
        await self._driver.set_network(request)

    @on_loop
    async def set_ttl(self, ttl: float) -> None:
        """Have the sandbox expire `ttl` seconds from now."""
        await self._driver.update(build_request(SandboxUpdate, ttl=ttl))

    @on_loop
    async def close(self) -> None:
        """Destroy the sandbox. It is no error if it has already ended."""
        if self._started:
            await destroy(self._started)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._started = self._started or await self._loop.wait_async(self._create())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._created_here:
            await self._loop.wait_async(destroy(self._driver, after=error))

    def _schedule_start(self, create: _Create) -> None:
        self._create = create


class Sandbox(_SandboxBase):
    """A Python kernel in isolation. With `url` or FIRECELL_URL it runs on a gateway; otherwise on this machine."""

    @classmethod
    def connect(
        cls, sandbox_id: str, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None
    ) -> Self:
        """Attach to a sandbox that is running on a gateway. Leaving a `with` block does not destroy it."""
        return cls._wrap(background_loop().wait(_attach(sandbox_id, url, token, ca_file)), False)

    @property
    def files(self) -> Files:
        return Files(self._loop, self._driver)

    @property
    def commands(self) -> Commands:
        return Commands(self._loop, self._driver)

    @property
    def contexts(self) -> Contexts:
        return Contexts(self._loop, self._driver)

    @property
    def executions(self) -> Executions:
        return Executions(self._loop, self._driver)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._loop, self._driver)

    @property
    def tables(self) -> Tables:
        return Tables(self._loop, self._driver)

    @property
    def ports(self) -> Ports:
        return Ports(self._loop, self._driver)

    @property
    def tokens(self) -> Tokens:
        return Tokens(self._loop, self._driver)

    @property
    def approvals(self) -> Approvals:
        return Approvals._of(self._driver)

    run = blocking(AsyncSandbox.run)
    stream = blocking(AsyncSandbox.stream)
    submit = blocking(AsyncSandbox.submit)
    install = blocking(AsyncSandbox.install)
    notebook = blocking(AsyncSandbox.notebook)
    audit = blocking(AsyncSandbox.audit)
    usage = blocking(AsyncSandbox.usage)
    variables = blocking(AsyncSandbox.variables)
    interrupt = blocking(AsyncSandbox.interrupt)
    restart = blocking(AsyncSandbox.restart)
    checkpoint = blocking(AsyncSandbox.checkpoint)
    rollback = blocking(AsyncSandbox.rollback)
    fork = returning_own_class(blocking(AsyncSandbox.fork))
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    export = blocking(AsyncSandbox.export)
    info = blocking(AsyncSandbox.info)
    set_network = blocking(AsyncSandbox.set_network)
    set_ttl = blocking(AsyncSandbox.set_ttl)
    close = blocking(AsyncSandbox.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._created_here:
            self._loop.wait(destroy(self._driver, after=error))

    def _schedule_start(self, create: _Create) -> None:
        self._started = self._loop.wait(create())

    @classmethod
    def _unstarted(cls) -> Self:
        return cls.__new__(cls)


async def _create(
    url: str | None, token: str | None, backend: str | None, request: SandboxRequest, ca_file: LocalPath | None
) -> SandboxDriver:
    """Create a sandbox. Each driver is imported only when it is used, since a remote client must load no backend."""
    wanted = backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    # Passing a backend and no gateway asks for an embedded sandbox, whatever the environment says.
    if not (url or token or (os.environ.get("FIRECELL_URL") and not backend)):
        from firecell._sdk import embedded

        with _advising_on_losses():
            return await embedded.create(wanted, request)
    from firecell._sdk.remote import GatewayClient, RemoteSandbox

    with _advising_on_losses():
        return await RemoteSandbox.create(await GatewayClient.open(url, token, ca_file), request, wanted)


@contextlib.contextmanager
def _advising_on_losses() -> Iterator[None]:
    try:
        yield
    except VariablesNotCarried as error:
        advice = f"To go on without that, pass `accept_loss=True`. Or first {LOSS_REMEDY}."
        raise VariablesNotCarried(f"{error} {advice}") from None


async def _attach(sandbox_id: str, url: str | None, token: str | None, ca_file: LocalPath | None) -> SandboxDriver:
    from firecell._sdk.remote import GatewayClient, RemoteSandbox

    driver = RemoteSandbox(await GatewayClient.open(url, token, ca_file), sandbox_id)
    await driver.info()
    return driver


def _reference(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


def _cell(
    code: str,
    timeout: float | None,
    atomic: bool,
    accept_loss: bool,
    mask: bool,
    language: Language | None,
    context: ContextInfo | str | None,
    env: Mapping[str, str] | None,
) -> ExecutionRequest:
    where = {"language": language, "context": None if context is None else context_id(context), "env": env}
    return build_request(
        ExecutionRequest, code=code, timeout=timeout, atomic=atomic, accept_loss=accept_loss, mask=mask, **where
    )
