"""Tell tests, checks and truth values from all else that a grading touches."""

import dis
import functools
import inspect
import os
import re
import sys
import types
from typing import Any

from firecell._eval.sandboxed.marking import HOOK, is_test_name
from firecell._eval.sandboxed.running import classes_in, is_fixture, is_test_case, methods_of

_ASSERTS = re.compile(r"assert.*|validate|raises|warns|deprecated_call|check_(call|output|returncode)|raise_for_status")
_MAY_CHECK = re.compile(r"^test|check|verify|validate|expect|ensure|grade", re.IGNORECASE)
_ONLY_PREPARES = re.compile(r"(#|(echo|printf|true|ls|cat|head|tail|pwd|cd|cp|mv|rm|mkdir|touch|set|export|sleep)\b)")
_INSTALLS = re.compile(r"\bpip3? install\b")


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


def is_check(function: Any, name: str) -> bool:
    """Whether a function from outside the grading raises on a wrong value. The grading's own report by themselves."""
    if not (_ASSERTS.fullmatch(name) or _MAY_CHECK.search(name)):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or HOOK in code.co_consts:
        return False
    if is_installed(code.co_filename):
        return bool(_ASSERTS.fullmatch(name))
    return any(one.opname == "RAISE_VARARGS" or _ASSERTS.fullmatch(one.argrepr) for one in dis.get_instructions(code))


def truth_of(value: Any) -> bool | None:
    """None unless it is a truth value or holds only those."""
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and value:
        truths = [None if isinstance(item, list | tuple) else truth_of(item) for item in value]
        return None if None in truths else all(truths)
    if (numpy := sys.modules.get("numpy")) and hasattr(type(value), "__array__"):
        kinds: Any = getattr(value, "dtypes", None)
        kinds = list(kinds) if hasattr(kinds, "__iter__") else [getattr(value, "dtype", None)]
        if all("bool" in str(kind).lower() for kind in kinds) and (array := numpy.asarray(value)).size:
            return bool(array.all())
    return None


def does_more_than_prepare(script: str) -> bool:
    commands = filter(None, map(str.strip, re.split(r"[;\n|&]", script)))
    return any(not (_ONLY_PREPARES.match(command) or _INSTALLS.search(command)) for command in commands)
