"""Pickling itertools' iterators, which Python itself no longer does since 3.14.

They show no attributes, so their parts are read as the garbage collector sees them.
"""

import io
import itertools
import operator
import sys
import types
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import Reducers, Saving, in_child, parts_of, refuse

_MAX_LISTED_ITEMS = 100_000
# Those whose place is not to be read. Python pickled all but the first two.
_LISTED: tuple[str, ...] = ("batched", "pairwise")
if sys.version_info >= (3, 14):
    _LISTED += ("_grouper", "_tee", "accumulate", "combinations", "combinations_with_replacement", "dropwhile")
    _LISTED += ("groupby", "islice", "permutations", "product", "takewhile", "zip_longest")


def _reduce_count(count: Any, saving: Saving) -> Any:
    """Reduce a `count`. One that counts a machine's integer by ones has that number only in its repr."""
    parts = parts_of(count)
    return itertools.count, tuple(parts) if len(parts) == 2 else (int(repr(count).removeprefix("count(")[:-1]),)


def _reduce_repeat(repeat: Any, saving: Saving) -> Any:
    times = operator.length_hint(repeat, -1)
    return itertools.repeat, (*parts_of(repeat), *([times] if times >= 0 else []))


def _reduce_cycle(cycle: Any, saving: Saving) -> Any:
    """Reduce a `cycle`. After its first round, one more round shows its place and leaves it there."""
    *source, seen = parts_of(cycle)
    if source:
        return rebuild.cycle, (seen, *source)
    return itertools.cycle, (list(itertools.islice(cycle, len(seen))),)


def _reduce_chain(chain: Any, saving: Saving) -> Any:
    later, *current = parts_of(chain) or [()]
    return rebuild.chain, (current, later)


def _reduce_by_listing(iterator: Any, saving: Saving) -> Any:
    """Reduce an iterator to the items that it has yet to give."""
    is_grouping = type(iterator) is itertools.groupby

    def list_items() -> list[object]:
        items = ((key, iter(list(group))) for key, group in iterator) if is_grouping else iterator
        return list(itertools.islice(items, _MAX_LISTED_ITEMS + 1))

    if not _reads_only_memory(iterator):
        refuse("an iterator over a file or a generator")
    if len(items := saving.once(iterator, lambda: in_child(list_items, "an iterator"))) > _MAX_LISTED_ITEMS:
        refuse("an iterator with too many items left")
    return itertools.chain, (items,)


def _reads_only_memory(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return value.closed
    if isinstance(value, types.GeneratorType):
        return value.gi_frame is None
    if not hasattr(type(value), "__next__") and type(value).__module__ != "itertools":
        return type(value) is not tuple or all(_reads_only_memory(one) for one in value if type(one) is not tuple)
    is_known = type(value).__module__ in ("builtins", "itertools", "collections", "_collections", "_csv")
    return is_known and all(map(_reads_only_memory, parts_of(value)))


REDUCERS: Reducers = {
    ("itertools", "chain"): _reduce_chain,
    ("itertools", "compress"): lambda one, _: (itertools.compress, tuple(parts_of(one))),
    ("itertools", "count"): _reduce_count,
    ("itertools", "cycle"): _reduce_cycle,
    ("itertools", "filterfalse"): lambda one, _: (itertools.filterfalse, tuple(reversed(parts_of(one)))),
    ("itertools", "repeat"): _reduce_repeat,
    ("itertools", "starmap"): lambda one, _: (itertools.starmap, tuple(reversed(parts_of(one)))),
    **{("itertools", name): _reduce_by_listing for name in _LISTED},
}
