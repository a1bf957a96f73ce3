"""Marks to roll back to within this machine. Each has a frozen copy of some kernels, and the files as they were."""

import asyncio
import contextlib
import errno
import os
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from firecell_guest._agent import process_trees
from firecell_guest._agent.commands.service import CommandService
from firecell_guest._agent.files.service import FileService
from firecell_guest._agent.kernels.frozen import FrozenKernel
from firecell_guest._agent.kernels.python import PythonKernel
from firecell_guest._agent.limits import ProcessLimits
from firecell_guest._agent.relay import KernelRelay
from firecell_guest._agent.services import Request, Service, refusing_on_error
from firecell_guest._agent.tasks import start_task
from firecell_guest._system import procfs
from firecell_guest._undo.freezing import bounded
from firecell_guest._undo.pools import is_pool_process
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.layout import HOME

_COMMAND_LINE_BYTES, _SHOWN_CHARS = 4096, 120
_REVIVAL_S = 30.0
_MAX_CHECKPOINT_COPIES = 8
# Copies count as processes, and must leave room for kernels.
_PROCESSES_FOR_EACH_COPY = 4
# The out-of-memory score of a copy that is not expendable. It outlasts its kernel, which it can replace.
_LAST_TO_GO = 1


@dataclass
class _Mark:
    """`running` describes the user's processes at the time. A dispensable one has a whole stored copy."""

    is_checkpoint: bool
    is_dispensable: bool
    is_expendable: bool
    copies: dict[str, FrozenKernel] = field(default_factory=dict)
    running: list[str] = field(default_factory=list)


class UndoService:
    def __init__(
        self,
        relays: Callable[[], Mapping[str, KernelRelay]],
        files: FileService,
        commands: CommandService,
        limits: ProcessLimits,
    ) -> None:
        """`relays` gives the relay of each context, by its id."""
        self._relays = relays
        self._commands = commands
        self._limits = limits
        self._files = files
        # Least recently used first.
        self._marks: dict[str, _Mark] = {}
        # Forgotten copies that may hold much memory still.
        self._exiting: set[asyncio.Task[None]] = set()
        # An atomic cell's rollback uses its copy up, and the next gateway may ask for it again.
        self._last_rollback: tuple[str, object] = "", None
        self._working: asyncio.Task[Any] | None = None
        self.services: dict[str, Service] = {
            "mark": refusing_on_error(self._serve_mark),
            "roll_back": refusing_on_error(self._serve_roll_back),
        }

    def copy_pids(self) -> list[int]:
        return [copy.pid for mark in self._marks.values() for copy in mark.copies.values()]

    def describe_running(self, spared: Collection[int] = ()) -> list[str]:
        """Describe the user's commands and processes, but for kernels and what the `spared` ones have started."""
        living = [kernel for relay in self._relays().values() if (kernel := relay.living_kernel)]
        kernels, commands = [kernel.pid for kernel in living], self._commands.descriptions()
        # Another language's kernel may have its interpreter as a child, and is named as a whole.
        spared = [*spared, *(kernel.pid for kernel in living if not isinstance(kernel, PythonKernel))]
        phrases = [f"the command `{line[:_SHOWN_CHARS]}`" for line in commands.values()]
        for pid in sorted(process_trees.all_but([*spared, *self._commands.sessions()]).difference(kernels)):
            if (words := procfs.command_line(pid, _COMMAND_LINE_BYTES)) and not is_pool_process(words):
                is_fork = words == procfs.command_line(os.getpid(), _COMMAND_LINE_BYTES)
                name = f"{pid}, a fork of the kernel" if is_fork else f"`{shlex.join(words)[:_SHOWN_CHARS]}`"
                phrases.append(f"the process {name}")
        return bounded(phrases)

    def forget(self, name: str) -> None:
        if mark := self._marks.pop(name, None):
            self._files.history.forget(name)
            for copy in mark.copies.values():
                if mark.is_expendable:
                    self._exiting.add(exiting := start_task(copy.end()))
                    exiting.add_done_callback(self._on_exited)
                else:
                    copy.close()

    async def forget_dispensable(self) -> bool:
        """Free the memory of the marks that have a whole stored copy. Return whether there were any."""
        for name in [name for name, mark in self._marks.items() if mark.is_dispensable]:
            self.forget(name)
        return await self._let_copies_exit()

    async def _let_copies_exit(self) -> bool:
        return bool(self._exiting and await asyncio.wait(self._exiting))

    def _on_exited(self, exiting: asyncio.Task[None]) -> None:
        self._exiting.discard(exiting)
        self._rank_for_memory()

    async def _serve_mark(self, stream: FrameStream, request: Request) -> None:
        await self._replace_earlier_work()
        name, kernels = request["name"], {one: self._python_kernel(one) for one in request["contexts"]}
        is_checkpoint, is_expendable, room_bytes = (
            request[key] for key in ("is_checkpoint", "is_expendable", "room_bytes")
        )
        self._make_room(len(kernels) if is_checkpoint else 0)
        await self._let_copies_exit()
        if room_bytes is not None and _memory_with_copies(list(kernels.values())) > room_bytes:
            await stream.write_json(Kind.REPLY, {"value": {"is_made": False}})
            return
        mark = self._marks[name] = _Mark(is_checkpoint, request["is_dispensable"], is_expendable)
        try:
            self._rank_for_memory()
            for context, kernel in kernels.items():
                mark.copies[context] = await kernel.freeze(procfs.FIRST_TO_GO if is_expendable else _LAST_TO_GO)
            others = set(procfs.other_pids()) - set(self.copy_pids())
            others -= {kernels[context].pid for context, copy in mark.copies.items() if not copy.has_threads}
            if others:
                mark.running = self.describe_running(self._spared(mark))
            with process_trees.stopped() if others else contextlib.nullcontext():
                await self._files.history.mark(name, stream)
        except BaseException:
            self.forget(name)
            self._rank_for_memory()
            raise
        finally:
            for kernel in kernels.values():
                kernel.release()
        for copy in mark.copies.values():
            copy.on_end = lambda: self.forget(name)
        await stream.write_json(Kind.REPLY, {"value": {"is_made": True}})

    async def _serve_roll_back(self, stream: FrameStream, request: Request) -> None:
        """Roll back. A refusal with ESRCH has changed nothing; after any other, the kernels have ended."""
        await self._replace_earlier_work()
        if self._last_rollback[0] != (name := request["name"]):
            mark = self._marks.get(name)
            if not (mark and name in self._files.history and all(copy.is_alive for copy in mark.copies.values())):
                raise OSError(errno.ESRCH, "its copy of the kernel has ended, perhaps for lack of memory")
            self._marks[name] = self._marks.pop(name)
            outcome = await self._roll_back(name, mark, stream)
            self._last_rollback = "" if mark.is_checkpoint else name, outcome
        await stream.write_json(Kind.REPLY, {"value": self._last_rollback[1]})

    async def _roll_back(self, name: str, mark: _Mark, stream: FrameStream) -> object:
        relays = {one: relay for one, relay in self._relays().items() if mark.is_checkpoint or one in mark.copies}
        ended = self.describe_running(spared := self._spared(mark))
        for relay in relays.values():
            if isinstance(kernel := relay.living_kernel, PythonKernel):
                ended += await kernel.user_threads()
        abandoned = {context: relay.abandon_kernel() for context, relay in relays.items()}
        losses = list(mark.running)
        try:
            self._commands.forget_all()
            await process_trees.end_all_but(spared)
            with process_trees.stopped() if spared else contextlib.nullcontext():
                await self._files.history.restore(name, stream)
            for context, copy in mark.copies.items():
                async with asyncio.timeout(_REVIVAL_S):
                    process, lost = await copy.revive(stays=mark.is_checkpoint)
                losses += lost
                abandoned[context] = False
                await relays[context].adopt_kernel(process)
        except BaseException as error:
            process_trees.kill_all_but(spared, spares_hidden=True)
            for context in filter(abandoned.get, abandoned):
                relays[context].announce_end("The kernel was ended for a rollback, which then failed.")
            if isinstance(error, TimeoutError | ProcessLookupError):
                self.forget(name)
                raise OSError(errno.EIO, "its copy of the kernel did not start again") from None
            raise
        if not mark.is_checkpoint:
            self.forget(name)
        self._rank_for_memory(has_new_kernels=True)
        ended = [one for one in ended if one not in losses]
        return {"losses": bounded(losses), "ended": bounded(ended), "revived": list(mark.copies)}

    async def _replace_earlier_work(self) -> None:
        """Cancel what a host that has given up had asked for."""
        earlier, self._working = self._working, asyncio.current_task()
        if earlier is not None and earlier is not self._working and earlier.cancel():
            await asyncio.wait([earlier])

    def _python_kernel(self, context: str) -> PythonKernel:
        relay = self._relays().get(context)
        if not (relay and isinstance(kernel := relay.living_kernel, PythonKernel)):
            raise OSError(errno.ESRCH, "the kernel has ended")
        return kernel

    def _spared(self, mark: _Mark) -> list[int]:
        """Return the kernels that a rollback leaves alone: an atomic cell has run in none of the others."""
        others = (
            [] if mark.is_checkpoint else [relay for one, relay in self._relays().items() if one not in mark.copies]
        )
        return [kernel.pid for relay in others if (kernel := relay.living_kernel)]

    def _make_room(self, copies: int) -> None:
        """Forget the last atomic cell's mark, and the checkpoints that would leave no room for this many copies."""
        self._last_rollback = "", None
        most = min(_MAX_CHECKPOINT_COPIES, self._limits.processes // _PROCESSES_FOR_EACH_COPY)
        if copies > most:
            raise OSError(errno.EAGAIN, "the limit of processes leaves no room for a copy")
        for name, mark in sorted(
            self._marks.items(), key=lambda one: (one[1].is_checkpoint, not one[1].is_dispensable)
        ):
            if not mark.is_checkpoint or len(self.copy_pids()) + copies > most:
                self.forget(name)

    def _rank_for_memory(self, has_new_kernels: bool = False) -> None:
        """Have Linux end expendable copies before any kernel, and any kernel before the agent."""
        has_copies = self._exiting or any(mark.is_expendable for mark in self._marks.values())
        score = procfs.BEHIND_FORKS if has_copies else procfs.FIRST_TO_GO
        if has_new_kernels or score != self._limits.oom_score:
            self._limits.oom_score = score
            for relay in self._relays().values():
                if kernel := relay.living_kernel:
                    procfs.set_oom_score(score, kernel.pid)


def _memory_with_copies(kernels: list[PythonKernel]) -> int:
    """Return what these kernels and the files would take if a cell rewrote all of the kernels' memory."""
    # A kernel and the agent share about this much with the template.
    warm_bytes, disk = procfs.anonymous_bytes(os.getpid()), os.statvfs(HOME)
    own_bytes = sum(procfs.anonymous_bytes(kernel.pid) - warm_bytes for kernel in kernels)
    return 2 * own_bytes + (disk.f_blocks - disk.f_bfree) * disk.f_frsize
