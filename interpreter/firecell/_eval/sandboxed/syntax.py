"""What a piece of the grading's code is written to do, as far as its syntax tells."""

import ast
import re
from collections.abc import Iterator

EXITS = ("exit", "quit", "SystemExit")
CATCHES_ASSERTIONS = re.compile(r"\b(AssertionError|Exception|BaseException)\b")
# Nobody calls these for an effect.
_PREDICATES = re.compile(
    r"all|any|bool|callable|hasattr|isinstance|issubclass|allclose|isclose|array_equal|array_equiv|equals?|eq|cmp"
    r"|exists|is_?file|is_?dir|startswith|endswith|issubset|issuperset|isdisjoint"
)


def is_truth(value: ast.expr) -> bool:
    """Return whether an expression is written to give a truth value, and for nothing else."""
    if isinstance(value, ast.BoolOp):
        return all(map(is_truth, value.values))
    if isinstance(value, ast.UnaryOp):
        return isinstance(value.op, ast.Not)
    if isinstance(value, ast.ListComp):
        return is_truth(value.elt)
    is_predicate = isinstance(value, ast.Call) and bool(_PREDICATES.fullmatch(name_of(value.func)))
    return is_predicate or isinstance(value, ast.Compare)


def is_always_true(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return any(map(is_always_true, test.values))
    if isinstance(test, ast.Constant):
        return bool(test.value)
    return isinstance(test, ast.JoinedStr | ast.List | ast.Set | ast.Dict)


def name_of(function: ast.expr) -> str:
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")


def fails(body: list[ast.stmt]) -> bool:
    """Return whether these statements end the grading badly, whatever the values."""
    for statement in body:
        if isinstance(statement, ast.Raise) or getattr(statement, "is_failure", False):
            return True
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant) and not statement.test.value:
            return True
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and (name := name_of(call.func)) in (*EXITS, "fail"):
            return name == "fail" or any(getattr(argument, "value", True) for argument in call.args)
    return False


def ends_in_failure(node: ast.If) -> bool:
    return any(fails(part.body) or fails(part.orelse) for part in ast.walk(node) if isinstance(part, ast.If))


def leaves(node: ast.stmt) -> bool:
    return any(isinstance(part, ast.Return | ast.Continue) for part in ast.walk(node))


def swallows_assertions(handler: ast.ExceptHandler) -> bool:
    return not fails(handler.body) and (not handler.type or bool(CATCHES_ASSERTIONS.search(ast.unparse(handler.type))))


def decides(handler: ast.ExceptHandler) -> bool:
    """Return whether a handler makes a check of its own, or returns False."""
    parts = [part for statement in handler.body for part in ast.walk(statement)]
    gives_false = any(isinstance(one, ast.Return) and getattr(one.value, "value", None) is False for one in parts)
    return gives_false or any(isinstance(part, ast.Raise) or asserts(part) for part in parts)


def asserts(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert) or (isinstance(node, ast.Call) and name_of(node.func).startswith("assert"))


def outcome_variables(node: ast.Try) -> Iterator[str]:
    """Yield the variables in which a `try` notes how it went."""
    handled = {part for handler in node.handlers for part in ast.walk(handler)}
    for part in ast.walk(node):
        targets: list[ast.expr] = []
        if isinstance(part, ast.AugAssign):
            targets = [part.target]
        elif isinstance(part, ast.Assign) and (part in handled or isinstance(part.value, ast.Constant)):
            targets = part.targets
        elif isinstance(part, ast.Call) and name_of(part.func) in ("append", "add"):
            targets = [getattr(part.func, "value", ast.Constant(None))]
        for target in targets:
            if name := re.match(r"\w+", ast.unparse(target)):
                yield name[0]


def only_calls(test: ast.stmt) -> bool:
    """Return whether a test's only check is that some calls raise nothing."""
    assert isinstance(test, ast.FunctionDef | ast.AsyncFunctionDef)
    parts = [part for statement in test.body for part in ast.walk(statement)]
    names = [name_of(part.func) for part in parts if isinstance(part, ast.Call)]
    has_more = any(isinstance(part, ast.Assert | ast.Raise | ast.If | ast.For | ast.Try) for part in parts)
    has_more |= any(isinstance(part, ast.expr) and is_truth(part) for part in parts)
    return bool(names) and not has_more and "print" not in names
