"""What reducers know of the save that they are part of."""

import asyncio
import contextlib
import gc
import os
import pickle
import select
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from firecell_guest._carry import rebuild
from firecell_guest._system import linux, procfs

ATOMS = (type(None), bool, int, float, str, bytes)
# Taken before the kernel wraps it, since this fork is no cell's doing.
_unreported_fork = os.fork
# How long a fork may compute, and how long it may wait, as it would for ever for the threads of Polars.
_BUSY_S, _IDLE_S = 25.0, 1.0
# Looking this often also shows that a saver is still at work.
_POLL_S = 0.002
_HEAP_TYPE = 1 << 9

_Result = TypeVar("_Result")


@dataclass
class Saving:
    """One save. It is made in the kernel, and may be used in a fork, which has lost the kernel's threads."""

    has_user_threads: bool
    can_pickle: Callable[[object], bool]
    kernel_pid: int = field(default_factory=os.getpid)
    running_threads: list[threading.Thread] = field(default_factory=threading.enumerate)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _results: dict[int, tuple[object, Any]] = field(default_factory=dict)

    @property
    def is_in_fork(self) -> bool:
        return os.getpid() != self.kernel_pid

    def once(self, value: object, read: Callable[[], _Result]) -> _Result:
        """Read something of a value only once, however often the value is pickled."""
        if id(value) not in self._results:
            self._results[id(value)] = (value, read())
        result: _Result = self._results[id(value)][1]
        return result

    def already_read(self, kind: type) -> list[Any]:
        return [value for value, _ in self._results.values() if isinstance(value, kind)]


# By the package and the name of a class or a base.
Reducers = dict[tuple[str, str], Callable[[Any, Saving], Any]]


def refuse(what: str) -> NoReturn:
    raise pickle.PicklingError(f"it is or holds {what}")


def parts_of(value: object) -> list[Any]:
    """Return the objects that one with no attributes holds, as the garbage collector sees them, without its class."""
    parts = gc.get_referents(value)
    if type(value).__flags__ & _HEAP_TYPE and any(one is type(value) for one in (*parts[:1], *parts[-1:])):
        parts.pop(0 if parts[0] is type(value) else -1)
    return parts


def restore_blank(kind: Any) -> object:
    return kind.__new__(kind)


def by_attributes(
    value: object,
    attributes: dict[str, Any],
    fill: Callable[[Any, Any], None] = rebuild.update_vars,
    make: Callable[[Any], object] = restore_blank,
) -> Any:
    """Reduce an object to a blank one that is given these attributes, whatever its class does about pickling."""
    return make, (type(value),), attributes, None, None, fill


def reduce_whole(value: object, saving: Saving) -> Any:
    """Reduce an object to all its attributes, where its class would drop some, or needs arguments for `__new__`."""
    return by_attributes(value, dict(vars(value)), make=object.__new__)


def picklable_attributes(value: object, saving: Saving) -> dict[str, Any]:
    """Return an object's attributes, with None for each that does not pickle."""
    return {name: part if saving.can_pickle(part) else None for name, part in vars(value).items()}


def reduce_spent(value: object, saving: Saving) -> Any:
    """Reduce an object that is closed for good. What does not pickle of its insides is of no more use."""
    return by_attributes(value, picklable_attributes(value, saving))


def spent_if(has_ended: Callable[[Any], object]) -> Callable[[Any, Saving], Any]:
    """Make a reducer for objects that have ended, which leaves the others to pickle."""
    return lambda value, saving: reduce_spent(value, saving) if has_ended(value) else NotImplemented


def in_child(read: Callable[[], _Result], what: str) -> _Result:
    """Call a function in a fork, because reading would change the object. If that fails, refuse it as `what`."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answers, open(writing, "wb") as pipe:
        if not (child := _unreported_fork()):
            try:
                _answer(read, pipe, what)
            finally:
                os._exit(0)
        pipe.close()
        try:
            _wait_for(child, answers)
            problem, result = pickle.load(answers)
        except (EOFError, TimeoutError, pickle.UnpicklingError):
            problem = f"it is or holds {what} that takes too much memory or time to read"
        finally:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if problem:
        raise pickle.PicklingError(problem)
    return result  # type: ignore[no-any-return]


def _wait_for(child: int, answers: Any) -> None:
    watch = select.poll()
    watch.register(answers, select.POLLIN)
    started_at = worked_at = time.monotonic()
    ticks: list[bytes] = []
    while not watch.poll(1000 * _POLL_S):
        fields, now = procfs.stat_fields(child), time.monotonic()
        if fields[:1] != [b"S"] or fields[procfs.CPU_TICKS] != ticks:
            ticks, worked_at = fields[procfs.CPU_TICKS], now
        if now - worked_at > _IDLE_S or now - started_at > _BUSY_S:
            raise TimeoutError


def _answer(read: Callable[[], object], pipe: Any, what: str) -> None:
    procfs.set_oom_score(procfs.FIRST_TO_GO)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        answer = (None, read())
    except pickle.PicklingError as error:
        answer = (str(error), None)  # type: ignore[assignment]
    except Exception as error:
        answer = (f"it is or holds {what} that cannot be read: {error}".partition("\n")[0], None)  # type: ignore[assignment]
    pickle.dump(answer, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
