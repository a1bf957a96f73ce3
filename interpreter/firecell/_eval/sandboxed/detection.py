"""Tell tests, checks and truth values from all else that a grading touches."""

import dis
import functools
import inspect
import os
import re
import sys
import traceback
import types
from typing import Any

from firecell._eval.sandboxed.instrumentation import HOOK, is_test_name
from firecell._eval.sandboxed.runner import classes_in, is_fixture, is_test_case, methods_of

_ASSERTS = re.compile(r"assert.*|validate|raises|warns|deprecated_call|check_(call|output|returncode)|raise_for_status")
_MAY_CHECK = re.compile(r"^test|check|verify|validate|expect|ensure|grade", re.IGNORECASE)
_QUESTIONS = ("all", "any", "exists", "is_file", "is_dir")
_MAX_DEPTH = 3


def is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(os.path.dirname(os.__file__))


def is_test(name: str, value: object) -> bool:
    if isinstance(value, type):
        is_named = (name.startswith("Test") or is_test_case(value)) and bool(methods_of(value) or classes_in(value))
    else:
        is_named = (
            is_test_name(name) and not is_fixture(value) and isinstance(value, types.FunctionType | functools.partial)
        )
    if not (is_named and getattr(value, "__test__", True)):
        return False
    module = sys.modules.get(getattr(value, "func", value).__module__)
    return module is sys.modules["__main__"] or not is_installed(getattr(module, "__file__", None) or "")


def may_check(name: str) -> bool:
    return bool(_ASSERTS.fullmatch(name) or _MAY_CHECK.search(name))


def is_grading_code(function: object) -> bool:
    is_function = isinstance(function, types.FunctionType | types.MethodType)
    return is_function and HOOK in getattr(getattr(function, "__code__", None), "co_consts", ())


def raised_by_grading(error: BaseException, at_any_depth: bool = False) -> bool:
    """Return whether the grading, or a library that it called, raised an error.

    With `at_any_depth`, the graded code that it called counts too.
    """
    if error.__traceback__ is None:
        # It came from another process.
        return isinstance(error, AssertionError)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    codes = [code for code in codes if not (is_installed(code.co_filename) or code.co_filename.startswith("firecell."))]
    return any(HOOK in code.co_consts for code in (codes if at_any_depth else codes[-1:]))


def is_check(function: Any, name: str) -> bool:
    """Return whether a foreign function raises on a wrong value. The grading's own report by themselves."""
    if not may_check(name):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or HOOK in code.co_consts:
        return False
    if is_installed(code.co_filename):
        return bool(_ASSERTS.fullmatch(name))
    return any(one.opname == "RAISE_VARARGS" or _ASSERTS.fullmatch(one.argrepr) for one in dis.get_instructions(code))


def outcome_of(value: Any) -> bool | None:
    """Evaluate an assertion, or return None if it always holds. A method such as `all` was meant to be called."""
    if inspect.isroutine(value):
        is_bound = not isinstance(getattr(value, "__self__", None), types.ModuleType | None)
        return bool(value()) if is_bound and getattr(value, "__name__", "") in _QUESTIONS else None
    return None if isinstance(value, types.GeneratorType | map | filter | types.CoroutineType) else bool(value)


def truth_of(value: Any, depth: int = 0) -> bool | None:
    """Return the truth of a boolean, a collection of booleans, or a tuple that starts with one. Otherwise None."""
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple | dict) and value and depth < _MAX_DEPTH:
        truths = [truth_of(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        is_decided = truths[0] is not None if isinstance(value, tuple) else None not in truths
        return False not in truths if is_decided else None
    if (numpy := sys.modules.get("numpy")) and hasattr(type(value), "__array__"):
        kinds: Any = getattr(value, "dtypes", None)
        kinds = list(kinds) if hasattr(kinds, "__iter__") else [getattr(value, "dtype", None)]
        if all("bool" in str(kind).lower() for kind in kinds) and (array := numpy.asarray(value)).size:
            return bool(array.all())
    return None
