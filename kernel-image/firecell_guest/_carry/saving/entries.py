"""One pass over a snapshot's entries, which are its variables and its extras, and the account of how far it got."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from firecell_guest._carry.extras import Extras
from firecell_guest._carry.pickling import describe_refusal
from firecell_guest._carry.records import RecordWriter
from firecell_guest._carry.sending import printable
from firecell_guest._packages.imports import INSTALLED

OUT_OF_MEMORY = "there is not enough memory to save it"

Send = Callable[[bytes | memoryview], None]
Reducer = Callable[[Any], Any]


@dataclass
class Job:
    # Called in the pass, since a thread may rebind a name until then.
    take_variables: Callable[[], dict[str, object]]
    settings: dict[str, Any]
    extras: Extras
    skip: list[str]
    max_bytes: int
    free_bytes: int


@dataclass
class Progress:
    """What all passes have found. A saver's calls of `note` are repeated in the process that watches it."""

    # The entry that is being pickled, or None before the first.
    current: str | None = None
    begun: int = 0
    # The entries that were pickled, or will not be.
    settled: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    # Why each failed in a saver, though it may not in the kernel.
    doubtful: dict[str, str] = field(default_factory=dict)
    # The ids of classes whose own way of pickling has been seen to return.
    proven: set[int] = field(default_factory=set)
    # Why the extras could not be gathered.
    extras_failure: str | None = None
    # Why nothing at all can be saved.
    failure: str | None = None
    is_in_polars: bool = False
    losses: list[str] = field(default_factory=list)
    # It is None until a pass has ended.
    is_plain: bool | None = None

    def note(self, event: str, detail: Any = None) -> None:
        if self.current is not None and event in ("entry", "end"):
            self.settled.add(self.current)
        match event:
            case "start":
                self.current, self.begun, self.is_plain = None, 0, None
            case "losses":
                self.losses = detail
            case "entry":
                self.current, self.begun, self.is_in_polars = detail, self.begun + 1, False
            case "refusal":
                self.refused[str(self.current)] = detail
            case "proof":
                self.proven.add(detail)
            case "polars":
                self.is_in_polars = True
            case "end":
                self.is_plain = detail


def pickle_entries(
    job: Job,
    progress: Progress,
    send: Send | None,
    note: Callable[..., None],
    wrap: Callable[[Reducer], Reducer],
    limit: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    """Pickle every entry. Without `send`, or after a refusal, only try those that are not settled.

    `wrap` is given the pickler's hook for each object that is not built in, and pickling runs inside `limit`.
    """
    extras, settings, variables = job.extras, dict(job.settings), job.take_variables()
    if not progress.extras_failure:
        extras.gather(settings, variables, job.skip)
    note("losses", extras.losses)
    entries = [*extras.early.items(), *variables.items(), *extras.late.items()]
    passed_over: Collection[str] = () if send else set(progress.settled)

    def new_pickler(first: object) -> Any:
        pickler = extras.pickler(RecordWriter(send or (lambda _: None), job.max_bytes))
        pickler.reducer_override = wrap(pickler.reducer_override)  # type: ignore[method-assign, assignment]
        pickler.dump(first)
        return pickler

    header = (settings, list(variables), list(extras.early), list(extras.late))
    with limit():
        pickler = new_pickler(header if send else extras.early.get("firecell.anchors"))
        for name, value in entries:
            if printable(name) in passed_over:
                continue
            note("entry", printable(name))
            try:
                pickler.dump(value)
            except (Exception, SystemExit) as error:
                pickler.memo, send = {}, None
                note("refusal", OUT_OF_MEMORY if isinstance(error, MemoryError) else describe_refusal(error))
                pickler = new_pickler(extras.early.get("firecell.anchors"))
        # The pickler is part of a cycle, and would keep all of this until a collection.
        pickler.memo = {}
    note("end", pickler.is_plain and not INSTALLED.replaced())


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Hold off the garbage collector, which writes to every object, and so copies each page that a fork shares."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
