"""The kernel of a further context. It lives in the first kernel's machine, and has a relay of its own."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from firecell._agent.relay import Relay
from firecell._agent.streams import open_stream
from firecell._backends.base import Machine
from firecell._errors import InvalidRequest, LanguageUnavailable, SandboxFailed
from firecell._execution.record import Record
from firecell._kernels.cell import Cell
from firecell._kernels.kernel import STATE_LOST, Kernel, Outcome
from firecell._kernels.recovery import AdoptedKernel
from firecell._models.contexts import LANGUAGES, ContextInfo
from firecell._models.executions import CellError
from firecell._models.stored import StoredContext
from firecell_guest._wire import WireError

# Another language's kernel can take longer to start than one call may. Its agent gives up before these are used.
_MAX_WAITS_FOR_A_START = 15
_NOT_STARTED = CellError(name="KernelDied", message="The kernel has not started.")
_REMOVED = CellError(name="ContextRemoved", message="The context was removed.")


class ContextKernel(AdoptedKernel):
    def __init__(self, first: Kernel, facts: StoredContext) -> None:
        """It is no part of the sandbox until `enlist`."""
        super().__init__(None, first.shape)
        self.first = first
        self.context_id, self.language, self.cwd = facts.id, facts.language, facts.cwd
        self.deaths, self.deaths_told = facts.deaths, facts.deaths_told
        self.environment = first.environment
        self.is_listed = self.is_leaving = False
        self.has_state = facts.has_state
        self._death = None if facts.is_up else _NOT_STARTED
        self.on_death_or_revival = lambda: first.on_death_or_revival()
        self.on_failure = lambda: first.fail(self.failure or "")

    @property
    def is_default(self) -> bool:
        return self.context_id in LANGUAGES

    @property
    def machine(self) -> Machine:
        return self.first.machine

    def info(self) -> ContextInfo:
        return ContextInfo(id=self.context_id, language=self.language, cwd=self.cwd, is_default=self.is_default)

    def facts(self) -> StoredContext:
        return StoredContext(
            id=self.context_id,
            language=self.language,
            cwd=self.cwd,
            is_up=not self.is_dead,
            has_state=self.has_state and not self.is_dead,
            deaths=self.deaths,
            deaths_told=self.deaths_told,
        )

    def enlist(self, is_connected: bool = True) -> None:
        """Last in the sandbox's list. A paused sandbox has nothing to connect to."""
        self.first.contexts.pop(self.context_id, None)
        self.first.contexts[self.context_id], self.is_listed = self, True
        if is_connected:
            self._machine = self.first.machine
            self.relay = Relay(self._machine, self, "context", id=self.context_id, language=self.language, cwd=self.cwd)

    def unlist(self) -> None:
        """A default one stays known, since a cell that waits for it starts it again."""
        self._take_place_of(None)
        self.is_listed, self.has_state, self._death = False, False, _NOT_STARTED
        if not self.is_default:
            self.first.contexts.pop(self.context_id, None)

    def follow(self, other: "ContextKernel | None") -> None:
        """As the sandbox moves to another machine, or to none."""
        if other:
            self.enlist(is_connected=False)
            self._death, self.has_state, self._shape = other._death, other.has_state, other._shape
            self.deaths = self.deaths_told + (other.deaths > other.deaths_told)
        self._take_place_of(other)

    async def take_up(self, unfinished: Sequence[Record], ended: Collection[str]) -> None:
        """The last gateway may have ended between noting a kernel's start and asking for it, or the reverse."""
        was_dead, self._death = self.is_dead, None
        await self.catch_up(unfinished, ended, was_dead)
        if was_dead:
            self._death = self._death or _NOT_STARTED
        elif self._machine and not self._death:
            await self.relay.call("start_kernel", type(None))

    async def revive(self) -> None:
        if self.is_leaving:
            raise SandboxFailed(_REMOVED.message)
        if self._death:
            self.environment, self.has_state = self.first.environment, False
            self.relay.order("environment", variables=self.environment)
            await super().revive()
            for _ in range(_MAX_WAITS_FOR_A_START):
                if await self.relay.call("is_settled", bool):
                    break
        elif news := dict(self.first.environment.items() - self.environment.items()):
            self.set_environment(news)

    async def start(self) -> None:
        await self.revive()
        if self._death:
            raise SandboxFailed(f"the context has no kernel: {self._death.message.removesuffix(STATE_LOST).strip()}")

    async def execute(
        self, cell: Cell, code: str, timeout_s: float, noted: Callable[[], Awaitable[None]], **more: Any
    ) -> Outcome:
        return await super().execute(cell, code, timeout_s, noted, firecell_context=self.context_id, **more)

    def request(self, kind: str, content: object, message_id: str | None = None) -> None:
        super().request(kind, content, message_id)
        if kind == "execute_request" and not self.has_state:
            self.has_state = True
            self.on_death_or_revival()

    def _outcome(self, cell: Cell) -> Outcome:
        if self.is_leaving and not (cell.replied and cell.idle):
            return Outcome("interrupted", _REMOVED)
        outcome = super()._outcome(cell)
        # Where a language cannot stop a cell, its agent ends the kernel.
        return outcome._replace(status="interrupted") if self._interrupted and outcome.status == "died" else outcome

    def _take_place_of(self, other: "ContextKernel | None") -> None:
        self.relay.drop()
        self.relay, self._machine = (other.relay, other.machine) if other else (Relay(None, self), None)
        self.relay.listener = self


def unlisted_context(first: Kernel, context_id: str, language: str, cwd: str) -> ContextKernel:
    kernel = ContextKernel(first, StoredContext(id=context_id, language=language, cwd=cwd))
    if kernel.is_default:
        first.contexts[context_id] = kernel
    return kernel


def move_contexts(first: Kernel, new: Kernel | None) -> None:
    """The sandbox's contexts become those of the new machine. With none, they wait for one."""
    theirs: Mapping[str, ContextKernel] = new.contexts if new else {}
    for mine in first.listed_contexts():
        if new is None:
            mine.follow(None)
        elif mine.context_id not in theirs:
            mine.unlist()
    for name, other in theirs.items():
        (first.contexts.get(name) or ContextKernel(first, other.facts())).follow(other)


async def check_can_start(machine: Machine, language: str, cwd: str) -> None:
    try:
        stream, reply = await open_stream(machine, "check_context", language=language, cwd=cwd)
    except ConnectionResetError:
        raise InvalidRequest(
            "this sandbox was started by an earlier firecell, which has no contexts, other languages or `env` for one "
            "cell; start a new sandbox"
        ) from None
    except (OSError, WireError) as error:
        raise SandboxFailed(f"the sandbox cannot be reached: {error!r}") from None
    stream.close()
    if reply.error and reply.error.code == "language":
        raise LanguageUnavailable(
            f"this sandbox's image has no kernel for {language}. The `polyglot` image has one: build it with "
            '`firecell image build polyglot`, and create the sandbox with image="polyglot".'
        )
    if reply.error:
        raise InvalidRequest(f"{cwd[:200]!r} cannot be a context's `cwd`: {reply.error.message}")
