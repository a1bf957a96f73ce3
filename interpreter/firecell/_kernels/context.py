"""A context: a kernel as its clients know it, which stays the same while its sandbox moves between instances."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec.structs import replace

from firecell._agent.messages import Message
from firecell._errors import SandboxFailed
from firecell._kernels.instance import MAIN_CONTEXT_AT_BOOT, Instance
from firecell._kernels.kernel import Kernel, KernelListener
from firecell._kernels.late_output import LateOutput
from firecell._models.contexts import HOME, LANGUAGES, MAIN_CONTEXT, ContextInfo
from firecell._models.executions import CellError
from firecell._models.stored import StoredContext, StoredSandbox


class ExecutionLock(asyncio.Lock):
    """Lets one piece of work at a time use a context's kernel, in the order of asking."""

    released_at = 0.0

    def release(self) -> None:
        self.released_at = time.monotonic()
        super().release()


class Subscriber(Protocol):
    """The Jupyter clients of a context."""

    def on_message(self, message: Message) -> None: ...

    def on_message_lost(self) -> None: ...

    def on_death(self, death: CellError) -> None: ...

    def on_interrupt(self) -> None: ...


class Context(KernelListener):
    """It has no kernel while its sandbox is paused, or while it is not listed."""

    def __init__(self, stored: StoredContext, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the result of `stored` may have changed."""
        self.id, self.language, self.cwd = stored.id, stored.language, stored.cwd
        self.lock = ExecutionLock()
        self.subscriber: Subscriber | None = None
        self.is_listed = self.is_being_removed = False
        # A cell reports `state_lost` if there are more deaths than a client has heard of or a rollback has undone.
        self.deaths, self.deaths_reported, self.deaths_undone = stored.deaths, stored.deaths_told, 0
        self.interrupts = 0
        self.restarts_for_clients = 0
        # Jupyter clients have run code, such as a widget's callback, whose effects nobody has collected.
        self.has_unobserved_effects = False
        self.late_output = LateOutput()
        self.current_kernel: Kernel | None = None
        self._last_stored = stored
        self._on_change = on_change

    @property
    def kernel(self) -> Kernel:
        if self.current_kernel is None:
            raise SandboxFailed("the sandbox is paused")
        return self.current_kernel

    @property
    def is_main(self) -> bool:
        return self.id == MAIN_CONTEXT

    @property
    def is_default(self) -> bool:
        """Whether it is its language's default context, which is made on first use."""
        return self.id in LANGUAGES

    def info(self) -> ContextInfo:
        return ContextInfo(id=self.id, language=self.language, cwd=self.cwd, is_default=self.is_default)

    def stored(self) -> StoredContext:
        stored = replace(self._last_stored, deaths=self.deaths, deaths_told=self.deaths_reported)
        if kernel := self.current_kernel:
            stored.is_up, stored.has_state = not kernel.death, kernel.has_state and not kernel.death
        return stored

    def bind(self, kernel: Kernel | None) -> None:
        """Use another kernel, or none. The old one is no longer heard."""
        if self.current_kernel:
            self._last_stored, self.current_kernel.listener = self.stored(), KernelListener()
        self.current_kernel = kernel
        if kernel:
            kernel.listener = self

    def interrupt(self) -> None:
        self.interrupts += 1
        if self.current_kernel:
            self.current_kernel.interrupt()
        if self.subscriber:
            self.subscriber.on_interrupt()

    def mark_reported(self, deaths: int) -> None:
        """Note that a client has heard of this many deaths. Only an answer that it was waiting for counts."""
        self.deaths_reported = max(self.deaths_reported, min(deaths, self.deaths))
        self._on_change()

    def on_message(self, message: Message) -> None:
        if self.subscriber:
            self.subscriber.on_message(message)

    def on_message_lost(self) -> None:
        if self.subscriber:
            self.subscriber.on_message_lost()

    def on_late_output(self, message: Message) -> None:
        self.late_output.take(message)

    def on_death(self, death: CellError) -> None:
        self.deaths += 1
        self._on_change()
        if self.subscriber:
            self.subscriber.on_death(death)

    def on_change(self) -> None:
        self._on_change()


class ContextSet:
    """A sandbox's contexts, in the order in which they were made. Iteration includes those that are not listed."""

    def __init__(self, sandbox: StoredSandbox, instance: Instance | None, on_change: Callable[[], None]) -> None:
        self._session = sandbox.kernel_id
        self._on_change = on_change
        self._by_id: dict[str, Context] = {}
        self.bind(instance)
        main = replace(MAIN_CONTEXT_AT_BOOT, deaths=sandbox.deaths, deaths_told=sandbox.deaths_told)
        for stored in (main, *sandbox.contexts):
            context = self._by_id.get(stored.id) or self.add(Context(stored, on_change), None)
            context.deaths, context.deaths_reported = stored.deaths, stored.deaths_told
        self.main = self._by_id[MAIN_CONTEXT]

    def __iter__(self) -> Iterator[Context]:
        return iter(list(self._by_id.values()))

    @property
    def is_busy(self) -> bool:
        return any(context.lock.locked() for context in self._by_id.values())

    def listed(self) -> list[Context]:
        return [context for context in self._by_id.values() if context.is_listed]

    def stored(self) -> list[StoredContext]:
        """Describe the listed contexts but the main one, whose counts are stored in fields of the sandbox."""
        return [context.stored() for context in self.listed() if not context.is_main]

    def get(self, context_id: str) -> Context | None:
        return self._by_id.get(context_id)

    def new(self, context_id: str, language: str, cwd: str = HOME) -> Context:
        """Make a context that is not listed yet. A default one can be found from now on, so that its cells queue."""
        context = Context(StoredContext(id=context_id, language=language, cwd=cwd), self._on_change)
        if context.is_default:
            self._by_id[context_id] = context
        return context

    def add(self, context: Context, kernel: Kernel | None) -> Context:
        """List a context last, with this kernel."""
        self._by_id.pop(context.id, None)
        self._by_id[context.id], context.is_listed = context, True
        context.bind(kernel)
        if kernel:
            kernel.session = self._session
        return context

    def remove(self, context: Context) -> None:
        """Unlist a context. A default one can still be found, since a cell that waits for it starts it again."""
        context.bind(None)
        context.is_listed = False
        if not context.is_default:
            del self._by_id[context.id]

    def bind(self, instance: Instance | None) -> None:
        """Make the contexts those of another instance. With none, they stay listed and wait for one."""
        for context in self.listed():
            context.bind(None)
            if instance and context.id not in instance.kernels:
                self.remove(context)
        for kernel in instance.kernels.values() if instance else ():
            origin = kernel.origin
            context = self.add(self._by_id.get(origin.id) or Context(origin, self._on_change), kernel)
            # A snapshot's manifest tells of a loss in each context but the main one.
            if not kernel.is_main:
                has_lost_state = origin.deaths > origin.deaths_told or bool(origin.has_state and kernel.death)
                context.deaths = context.deaths_reported + has_lost_state
