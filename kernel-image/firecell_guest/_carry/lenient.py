"""An unpickler that goes on after an object fails to load, so that one pass finds every variable that is affected.

All variables share one memo, so a pickle cannot be skipped. It is read to its end, with a stand-in for what failed.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from firecell_guest._carry.bulk.rebuild import Unpickler
from firecell_guest._carry.objects.saving import ATOMS
from firecell_guest._carry.sending import describe_error, printable

_Step = Callable[[Any], None]

# For each opcode that puts objects together, how many it takes from the stack. None stands for all since the mark.
_MAKERS = {
    **dict.fromkeys([pickle.TUPLE, pickle.FROZENSET]),
    **dict.fromkeys([pickle.TUPLE2, pickle.REDUCE, pickle.NEWOBJ, pickle.STACK_GLOBAL], 2),
    **dict.fromkeys([pickle.TUPLE3, pickle.NEWOBJ_EX], 3),
    **dict.fromkeys([pickle.TUPLE1, pickle.BINPERSID], 1),
}
# These put them into the object below.
_FILLERS = {
    **dict.fromkeys([pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS]),
    **dict.fromkeys([pickle.APPEND, pickle.BUILD], 1),
    pickle.SETITEM: 2,
}
_MAX_OMISSIONS = 1000
_STEPS: dict[int, _Step] = pickle._Unpickler.dispatch


class Unloadable(Exception):
    """A pickle is or holds something that did not load. The next one can still be read."""


class Omissions:
    """The entries of a snapshot that were left out, each with its reason."""

    def __init__(self, are_allowed: bool) -> None:
        self.are_allowed = are_allowed
        self.reasons: dict[str, str] = {}

    @contextlib.contextmanager
    def of(self, name: str, failure: type[Exception] = Unloadable) -> Iterator[None]:
        """Leave an entry out if its block raises `failure`, and that is allowed."""
        try:
            yield
        except failure as error:
            # A report has room for no more, and none may go unnamed.
            if not self.are_allowed or len(self.reasons) == _MAX_OMISSIONS:
                raise
            cause = error if isinstance(error, Unloadable) else describe_error(error)
            self.reasons[printable(name)] = printable(f"it does not load again: {cause}")


class _StandIn:
    def __init__(self, parts: Sequence[object]) -> None:
        self.parts = parts


def _guarded(opcode: bytes, count: int | None) -> _Step:
    step, fills = _STEPS[opcode[0]], opcode in _FILLERS

    def guarded(self: "LenientUnpickler") -> None:
        marks = len(self.metastack)
        below, parts = (self.metastack[-1], self.stack) if count is None else (self.stack, self.stack[-count:])
        height = len(below) - (count or 0)
        self.last_arguments = parts[-1] if opcode == pickle.REDUCE else ()
        reason = next(filter(None, map(self.reason_for, [*parts, *below[height - 1 : height] * fills])), None)
        if reason is None:
            try:
                step(self)
            except (Exception, SystemExit) as error:
                reason = describe_error(error)
            else:
                self.note_holder(self.stack[-1], parts)
                return
        if count is None and len(self.metastack) == marks:
            self.pop_mark()
        self.stack[height:] = [] if fills else [_StandIn(parts)]
        self.spoil(self.stack[-1], reason)

    return guarded


def _pop(self: "LenientUnpickler") -> None:
    """Drop the top object. A `state_setter` is called with an object and its state, and its result dropped so."""
    call = self.last_arguments
    arguments = call.parts if isinstance(call, _StandIn) else call
    if len(arguments) == 2 and len(self.stack) > 1 and (target := self.stack[-2]) is arguments[0]:
        self.note_holder(target, arguments[1:])
        if reason := self.reason_for(self.stack[-1]):
            self.spoil(target, reason)
    self.last_arguments = ()
    _STEPS[pickle.POP[0]](self)


class LenientUnpickler(pickle._Unpickler):
    """It is written in Python, and so is for use only once the usual one has failed."""

    dispatch: ClassVar[dict[int, _Step]] = {
        **_STEPS,
        **{opcode[0]: _guarded(opcode, count) for opcode, count in (_MAKERS | _FILLERS).items()},
        pickle.POP[0]: _pop,
    }
    persistent_load = Unpickler.persistent_load  # type: ignore[assignment]
    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.last_arguments: Sequence[object] | _StandIn = ()
        # Both are by `id`, and keep the object, so that no other gets its id.
        self._spoiled: dict[int, tuple[object, str]] = {}
        self._holders: dict[int, tuple[object, list[object]]] = {}

    def load(self) -> Any:
        if reason := self.reason_for(value := super().load()):
            raise Unloadable(reason)
        return value

    def reason_for(self, value: object) -> str | None:
        return self._spoiled.get(id(value), (None, None))[1]

    def note_holder(self, holder: object, parts: Sequence[object]) -> None:
        for part in parts:
            if type(part) not in ATOMS and type(holder) not in ATOMS:
                self._holders.setdefault(id(part), (part, []))[1].append(holder)

    def spoil(self, value: object, reason: str) -> None:
        """Mark an object as not whole, and all that hold it already, as the members of a cycle do."""
        waiting = [value]
        while waiting:
            if id(value := waiting.pop()) not in self._spoiled:
                self._spoiled[id(value)] = value, reason
                waiting += self._holders.get(id(value), (None, []))[1]
