"""Giving a subclass the name of the class that it extends."""

from typing import TypeVar

Class = TypeVar("Class", bound=type)


def named_as_its_base(subclass: Class) -> Class:
    """Rename a class after its first base that is not firecell's.

    Libraries tell that they run in Jupyter by these names, and `%config` finds its objects by them.
    """
    base = next(one for one in subclass.__mro__ if not one.__module__.startswith("firecell_guest"))
    subclass.__module__, subclass.__name__, subclass.__qualname__ = base.__module__, base.__name__, base.__qualname__
    return subclass
