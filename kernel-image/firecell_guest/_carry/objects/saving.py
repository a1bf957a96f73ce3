"""What reducers know of the save that they are part of."""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from firecell_guest._carry import rebuild

# Taken before the kernel wraps it, since this fork is no cell's doing.
_unreported_fork = os.fork
# The host gives up after a minute of silence.
_CHILD_TIMEOUT_S = 45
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


def reduce_spent(value: Any, saving: Saving) -> Any:
    """Reduce an object that is closed for good. What does not pickle of its insides is of no more use."""
    kept = {name: part if saving.can_pickle(part) else None for name, part in vars(value).items()}
    return restore_blank, (type(value),), kept, None, None, rebuild.update_vars


def restore_blank(kind: Any) -> object:
    return kind.__new__(kind)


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
            problem, result = pickle.load(answers)
        except (EOFError, pickle.UnpicklingError):
            problem = f"it is or holds {what} that takes too much memory or time to read"
        finally:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if problem:
        raise pickle.PicklingError(problem)
    return result  # type: ignore[no-any-return]


def _answer(read: Callable[[], object], pipe: Any, what: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_CHILD_TIMEOUT_S)
    try:
        answer = (None, read())
    except pickle.PicklingError as error:
        answer = (str(error), None)  # type: ignore[assignment]
    except Exception as error:
        answer = (f"it is or holds {what} that cannot be read: {error}".partition("\n")[0], None)  # type: ignore[assignment]
    pickle.dump(answer, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
