"""The further contexts' share of a snapshot. What one cannot carry is named `CONTEXT:variable`, or `CONTEXT:*`."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from firecell._errors import RequestTooLarge
from firecell._kernels.context import ContextKernel
from firecell._kernels.kernel import Kernel
from firecell._models.stored import StoredContext
from firecell._snapshots import transfer
from firecell._snapshots.manifest import Manifest
from firecell._snapshots.transfer import Report

FOLDER = "contexts"


async def save(first: Kernel, folder: Path, lost: Collection[str]) -> tuple[list[StoredContext], Report]:
    """For a carried snapshot. The report is of them all."""
    saved, whole = [], Report(is_plain=True)
    for kernel in first.listed_contexts():
        facts, prefix = kernel.facts(), f"{kernel.context_id}:"
        if facts.has_state and f"{prefix}*" in lost:
            facts = replace(facts, has_state=False, deaths=facts.deaths + 1)
        elif facts.has_state and facts.language != "python":
            whole.refused[f"{prefix}*"] = f"all that a {facts.language} context holds; restarting it empties it"
        elif facts.has_state:
            (own := folder / FOLDER / facts.id).mkdir(parents=True, exist_ok=True)
            skip = [name.removeprefix(prefix) for name in lost if name.startswith(prefix)]
            report = await kernel.while_alive(transfer.save(kernel, first.shape, own, skip, has_files=False))
            # They share the sandbox's memory, and so the bound on what they send.
            if sum(file.stat().st_size for file in own.parent.glob("*/*")) > transfer.max_stream_bytes(
                first.shape.memory_mb
            ):
                raise RequestTooLarge("the contexts' variables take far more room than the sandbox has memory")
            whole.refused |= _named(kernel, report)
            whole.is_plain &= report.is_plain
        # An empty kernel is started when it is next needed.
        saved.append(replace(facts, is_up=facts.has_state))
    return saved, whole


async def load(first: Kernel, folder: Path, manifest: Manifest, is_copy: bool) -> dict[str, str]:
    """Into a sandbox that has its files already. Returns the variable that did not load, if any."""
    for facts in manifest.contexts:
        (kernel := ContextKernel(first, replace(facts, is_up=False))).enlist()
        if facts.has_state:
            await kernel.start()
            kernel.has_state = True
            loading = transfer.load(kernel, folder / FOLDER / facts.id, manifest.python, is_copy, has_files=False)
            if refused := _named(kernel, await kernel.while_alive(loading)):
                return refused
    return {}


async def reconnect(first: Kernel, manifest: Manifest) -> None:
    """To the kernels of an exact snapshot, of which one may have ended just before it was taken."""
    for facts in manifest.contexts:
        (kernel := ContextKernel(first, facts)).enlist()
        if facts.is_up:
            await kernel.relay.call("start_kernel", type(None))


def _named(kernel: ContextKernel, report: Report) -> dict[str, str]:
    return {f"{kernel.context_id}:{name}": reason for name, reason in report.refused.items()}
