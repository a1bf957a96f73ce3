"""The kernel: ipykernel, split so that all but its sockets and threads is ready before a fork."""

import os
from typing import TypeVar

from firecell_guest._interpreter import startup

startup.start_recording()
# Otherwise loading pyarrow, as pandas does, starts a thread, and the template must have none when it forks.
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")

Class = TypeVar("Class", bound=type)


def named_as_its_base(subclass: Class) -> Class:
    """Rename a class after its first base that is not firecell's.

    Libraries tell that they run in Jupyter by these names, and `%config` finds its objects by them.
    """
    base = next(one for one in subclass.__mro__ if not one.__module__.startswith("firecell_guest"))
    subclass.__module__, subclass.__name__, subclass.__qualname__ = base.__module__, base.__name__, base.__qualname__
    return subclass
