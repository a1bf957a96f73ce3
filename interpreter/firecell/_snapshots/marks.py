"""Marks: points to roll back to within one machine, each with frozen forks of its kernels and its files' contents."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from firecell._agent.client import AgentRefused
from firecell._agent.protocol import AgentRequest, MakeMark, Marked, RollBack, RolledBack
from firecell._agent.streams import Model, decode
from firecell._errors import DiskFull, RequestTooLarge, SandboxFailed
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import NOT_STARTED, Kernel
from firecell._models.stored import EVERY_VARIABLE, StoredContext
from firecell._snapshots.file_store import serve_files
from firecell._snapshots.snapshot import Snapshot
from firecell_guest._wire import WireError

# An atomic cell's mark stands alone if it leaves the cell this much of the memory, whatever the cell rewrites.
_FREE_SHARE = 0.2


class MarkGone(SandboxFailed):
    """The machine has no such mark, and is as it was."""


def has_marks(instance: Instance) -> bool:
    return instance.agent.serves("mark")


async def mark_cell(kernel: Kernel, name: str) -> Marked | None:
    """Mark the state before an atomic cell, if there is room. Return None if its kernel cannot be forked."""
    room_bytes = int(kernel.instance.spec.memory_mb * 2**20 * (1 - _FREE_SHARE))
    return await _make([kernel], MakeMark(name, [kernel.origin.id], is_checkpoint=False, room_bytes=room_bytes))


async def mark_cell_beside(snapshot: Snapshot, kernel: Kernel, name: str) -> bool:
    """Mark the state where there is no room. The mark makes way for the cell if the snapshot can stand in for it."""
    is_expendable = EVERY_VARIABLE not in snapshot.lost
    request = MakeMark(name, [kernel.origin.id], is_checkpoint=False, is_expendable=is_expendable)
    return await _make([kernel], request) is not None


async def mark_checkpoint(instance: Instance, name: str, is_dispensable: bool) -> None:
    """Mark the state of every Python kernel that has any, if they can be forked."""
    pythons = [kernel for kernel in instance.kernels.values() if kernel.origin.language == "python"]
    kernels = [kernel for kernel in pythons if kernel.is_main or (kernel.has_state and not kernel.death)]
    contexts = [kernel.origin.id for kernel in kernels]
    await _make(
        kernels, MakeMark(name, contexts, is_checkpoint=True, is_expendable=True, is_dispensable=is_dispensable)
    )


def forget(instance: Instance, name: str) -> None:
    if has_marks(instance):
        instance.main.relay.forget_mark(name)


async def roll_back_cell(kernel: Kernel, name: str) -> RolledBack:
    """Return one kernel and the files to a mark. Raises MarkGone, or SandboxFailed if the kernel is lost."""
    return await _roll_back(kernel.instance, name, [kernel])


async def roll_back_checkpoint(instance: Instance, name: str, contexts: Sequence[StoredContext]) -> RolledBack:
    """Return the whole machine to a mark, at which it had these contexts besides the main one. Raises as above."""
    added = [instance.add_kernel(replace(one, is_up=False)) for one in contexts if one.id not in instance.kernels]
    try:
        for kernel in added:
            await kernel.relay.await_kernel()
        outcome = await _roll_back(instance, name, list(instance.kernels.values()))
    except SandboxFailed:
        await _remove(added)
        raise
    wanted = {one.id: one for one in contexts}
    await _remove([one for one in instance.kernels.values() if not (one.is_main or one.origin.id in wanted)])
    for context in contexts:
        # In the order in which they were made.
        kernel = instance.kernels[context.id] = instance.kernels.pop(context.id)
        if context.id in outcome.revived:
            kernel.origin = replace(context, is_up=True, has_state=True, deaths=context.deaths_told)
        else:
            kernel.origin, kernel.death, kernel.has_state = context, NOT_STARTED, False
    return outcome


async def _make(kernels: Sequence[Kernel], request: MakeMark, may_retry: bool = True) -> Marked | None:
    if not has_marks(instance := kernels[0].instance):
        return None
    for kernel in kernels:
        await kernel.settle()
    try:
        return await _ask(instance, request, Marked)
    except AgentRefused:
        return None
    except (DiskFull, RequestTooLarge):
        has_made_room = may_retry and await instance.main.relay.forget_dispensable()
        return await _make(kernels, request, may_retry=False) if has_made_room else None
    except (SandboxFailed, OSError, WireError) as error:
        instance.check_not_ended()
        # A task of the user's may be holding the kernel's loop.
        for kernel in kernels:
            kernel.send_interrupt()
        raise SandboxFailed(f"the sandbox did not save its state: {error}") from None


async def _roll_back(instance: Instance, name: str, kernels: Sequence[Kernel]) -> RolledBack:
    if not has_marks(instance):
        raise MarkGone("this machine keeps no copies of its kernel")
    try:
        return await _ask(instance, RollBack(name), RolledBack)
    except AgentRefused as refusal:
        raise (MarkGone if refusal.code == "ESRCH" else SandboxFailed)(refusal.message) from None
    except (DiskFull, RequestTooLarge, OSError, WireError) as error:
        raise SandboxFailed(f"the sandbox broke off: {error!r}") from None
    finally:
        # Each relay then has the news of its kernel.
        for kernel in kernels:
            await kernel.relay.await_kernel()


async def _ask(instance: Instance, request: AgentRequest[Model], model: type[Model]) -> Model:
    with contextlib.closing(await instance.agent.begin(request)) as stream:
        reply = await serve_files(instance, stream)
    if reply.error:
        raise AgentRefused(reply.error)
    return decode(reply.value, model)


async def _remove(kernels: Sequence[Kernel]) -> None:
    for kernel in kernels:
        await kernel.relay.remove_context()
        kernel.instance.drop_kernel(kernel.origin.id)
