"""Functions that hold more than their code: cached ones with their results, and those that dispatch on a type."""

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import Reducers, Saving, reduce_whole

_DISPATCHING_CODE = getattr(functools.singledispatch(len), "__code__")  # noqa: B009
_DISPATCHING_PARTS = ("register", "dispatch", "registry", "_clear_cache")
_MAX_REPLAYED_CALLS = 100_000

_Call = tuple[tuple[object, ...], dict[str, object], object]


def is_dispatching(function: Any) -> bool:
    return getattr(function, "__code__", None) is _DISPATCHING_CODE


def reduce_dispatching(function: Any) -> Any:
    own = {name: part for name, part in vars(function).items() if name not in _DISPATCHING_PARTS}
    state = (dict(function.registry), own)
    return functools.singledispatch, (function.__wrapped__,), state, None, None, restore_dispatching


def restore_dispatching(function: Any, state: tuple[dict[type, object], dict[str, object]]) -> None:
    registry, own = state
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    vars(function).update(own)


def reduce_cached(cached: Any, saving: Saving) -> Any:
    """Reduce a cached function with its results. One that does not pickle is computed again when it is asked for."""
    calls = saving.once(cached, lambda: _cached_calls(cached))
    if not saving.can_pickle(calls):
        calls = [call for call in calls if saving.can_pickle(call)]
    own = {name: part for name, part in vars(cached).items() if name != "cache_parameters"}
    state = (own, calls, tuple(cached.cache_info()[:2]))
    return restore_cached, (cached.cache_parameters(),), state, None, None, restore_cache


def _cached_calls(cached: Any) -> list[_Call]:
    """Read a cache as the garbage collector sees it: each key and result if it is bounded, and then its own parts."""
    parts, (_, _, limit, size) = gc.get_referents(cached), cached.cache_info()
    links = parts[1 : 1 + 3 * size] if limit is not None else []
    own = parts[1 + len(links) :]
    cache = next((part for part in own if type(part) is dict and part is not vars(cached)), {})
    mark = next((part for part in own if type(part) is object), None)
    results = cache.items() if limit is None else zip(links[::3], links[1::3], strict=False)
    known, calls = set(map(id, cache)), []
    for key, result in results:
        words = list(key) if type(key) is tuple else [key]
        at = next((place for place, word in enumerate(words) if word is mark), None)
        if cached.cache_parameters()["typed"]:
            # The type of each argument follows them all.
            del words[len(words) // 2 if at is None else at + 1 + 2 * (len(words) - 2 * at - 1) // 3 :]
        named = [] if at is None else words[at + 1 :]
        if id(key) in known:
            calls.append((tuple(words[:at]), dict(zip(named[::2], named[1::2], strict=False)), result))
    return calls


def restore_cached(parameters: dict[str, Any]) -> object:
    # A `partial` adds no frame, and can be pointed at another function while the cache is filled.
    return functools.lru_cache(**parameters)(functools.partial(len))


def restore_cache(cached: Any, state: tuple[dict[str, Any], list[_Call], tuple[int, int]]) -> None:
    own, calls, (hits, misses) = state
    forwarder = cached.__wrapped__

    def point_at(function: Callable[..., object]) -> None:
        forwarder.__setstate__((function, (), {}, None))

    def fill() -> None:
        results: list[object] = []
        point_at(lambda *_, **__: results.pop())
        # With no result to give, a call only counts as a miss.
        for _ in range(min(misses - len(calls), _MAX_REPLAYED_CALLS)):
            with contextlib.suppress(IndexError):
                cached(object())
        for arguments, named, result in calls:
            results[:] = [result]
            cached(*arguments, **named)
        for _ in range(min(hits, _MAX_REPLAYED_CALLS) if calls else 0):
            cached(*calls[-1][0], **calls[-1][1])
        point_at(own["__wrapped__"])

    vars(cached).update(own)
    point_at(own["__wrapped__"])
    # A key's hash may need a class or a variable that has yet to load.
    rebuild.AFTER_VARIABLES.append(fill)


def _reduce_new_type(alias: Any, saving: Saving) -> Any:
    """Reduce a `NewType`, which pickle would look for by its name before that is defined."""
    return type(alias), (alias.__name__, alias.__supertype__), vars(alias)


def _reduce_parameters(variable: Any, saving: Saving) -> Any:
    return type(variable), (variable.__name__,)


def _reduce_type_alias(alias: Any, saving: Saving) -> Any:
    return functools.partial(alias.__class__, type_params=alias.__type_params__), (alias.__name__, alias.__value__)


REDUCERS: Reducers = {
    ("functools", "partialmethod"): reduce_whole,
    ("typing", "NewType"): _reduce_new_type,
    ("typing", "ParamSpec"): _reduce_parameters,
    ("typing", "TypeAliasType"): _reduce_type_alias,
    ("typing", "TypeVarTuple"): _reduce_parameters,
}
