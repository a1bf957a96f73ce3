"""Pickling itertools' everyday iterators, which Python itself no longer does since 3.14.

They show no attributes, so their parts are read as the garbage collector sees them.
"""

import gc
import itertools
import operator
from collections.abc import Callable
from typing import Any

from firecell_guest._carry import rebuild

_HEAP_TYPE = 1 << 9


def _parts(iterator: object) -> list[Any]:
    """Return the objects that an iterator holds, without its class, which comes first since Python 3.12."""
    return gc.get_referents(iterator)[bool(type(iterator).__flags__ & _HEAP_TYPE) :]


def _reduce_count(count: Any) -> Any:
    """Reduce a `count`. One that counts a machine's integer by ones has that number only in its repr."""
    parts = _parts(count)
    return itertools.count, tuple(parts) if len(parts) == 2 else (int(repr(count).removeprefix("count(")[:-1]),)


def _reduce_repeat(repeat: Any) -> Any:
    times = operator.length_hint(repeat, -1)
    return itertools.repeat, (*_parts(repeat), *([times] if times >= 0 else []))


def _reduce_cycle(cycle: Any) -> Any:
    """Reduce a `cycle`. After its first round, one more round shows its place and leaves it there."""
    *source, seen = _parts(cycle)
    if source:
        return rebuild.cycle, (seen, *source)
    return itertools.cycle, (list(itertools.islice(cycle, len(seen))),)


def _reduce_chain(chain: Any) -> Any:
    later, *current = _parts(chain) or [()]
    return rebuild.chain, (current, later)


REDUCERS: dict[type, Callable[[Any], Any]] = {
    itertools.count: _reduce_count,
    itertools.repeat: _reduce_repeat,
    itertools.cycle: _reduce_cycle,
    itertools.chain: _reduce_chain,
    itertools.starmap: lambda starmap: (itertools.starmap, tuple(reversed(_parts(starmap)))),
    itertools.filterfalse: lambda filterfalse: (itertools.filterfalse, tuple(reversed(_parts(filterfalse)))),
    itertools.compress: lambda compress: (itertools.compress, tuple(_parts(compress))),
}
