"""Rewrite the grading's code so that it reports each check that it makes. Lines keep their numbers."""

import ast
import re
from typing import Any

# The attribute of `sys` that takes the reports. Code that is sent to another process finds none, and runs as written.
HOOK = "_firecell_grading"

_EXITS = ("exit", "quit", "SystemExit")
_CATCHES_ASSERTIONS = re.compile(r"\b(AssertionError|Exception|BaseException)\b")


def is_test_name(name: str) -> bool:
    return name.startswith("test")


def marked(module: ast.Module, is_cell: bool) -> ast.Module:
    """The value of a cell's last line is judged too."""
    if is_cell:
        _judge_last(module.body)
    _mark_exit_codes(module)
    return ast.fix_missing_locations(_Marker().visit(module))  # type: ignore[no-any-return]


class _Marker(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_swallowed = False
        self._depth = 0

    def visit_Assert(self, node: ast.Assert) -> Any:
        if isinstance(node.test, ast.Tuple) and node.test.elts:
            # `assert (a == b, "why")` could never fail.
            node.test = node.test.elts[0]
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and is_test_name(_name_of(call.func)):
                call.func = _report("calling", call.func)
        return node if isinstance(node.test, ast.Constant) else [node, *self._check(node)]

    def visit_Raise(self, node: ast.Raise) -> Any:
        if isinstance(call := node.exc, ast.Call) and _name_of(call.func) == "SystemExit":
            call.func = ast.Attribute(
                ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant("sys")], []), "exit", ast.Load()
            )
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        is_check = _fails(node.body) or _fails(node.orelse)
        is_check |= len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If) and _ends_in_failure(node.orelse[0])
        is_check &= "__name__" not in ast.unparse(node.test)
        return [*(self._check(node) if is_check else ()), self.generic_visit(node)]

    def visit_While(self, node: ast.While) -> Any:
        return [*(self._check(node) if _fails(node.body) else ()), self.generic_visit(node)]

    def visit_Match(self, node: ast.Match) -> Any:
        is_check = any(_fails(case.body) for case in node.cases)
        return [*(self._check(node) if is_check else ()), self.generic_visit(node)]

    def visit_For(self, node: ast.For) -> Any:
        return [*(self._check(node) if _fails(node.orelse) else ()), self.generic_visit(node)]

    def visit_Try(self, node: ast.Try) -> Any:
        is_check = any(map(_fails, (node.body, node.orelse, *(handler.body for handler in node.handlers))))
        swallows = any(map(_swallows, node.handlers))
        if swallows and _only_tells(node):
            swallows = False
            for handler in node.handlers:
                handler.body.insert(0, ast.copy_location(ast.Expr(_report("caught", ast.Constant(None))), handler))
        is_check &= not swallows or _fails(node.orelse)
        before = self._check(node) if is_check else []
        outer, self._is_swallowed = self._is_swallowed, self._is_swallowed or swallows
        body = self.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]
        self._is_swallowed, node.body = outer, []
        self.generic_visit(node)
        node.body = body
        return [*before, node]

    def visit_Expr(self, node: ast.Expr) -> Any:
        if _is_report(node.value):
            return self.generic_visit(node)
        value = node.value
        if all(isinstance(one, ast.Compare) for one in (value.values if isinstance(value, ast.BoolOp) else [value])):
            node.value = _judged(self.visit(value), ast.unparse(value))
        elif isinstance(value, ast.Call) and _name_of(value.func) in ("system", "run", "call"):
            node.value = self._unused(value)
        else:
            self.generic_visit(node)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        if _is_report(node):
            first = node.args[0]
            is_command = isinstance(first, ast.Call) and _name_of(first.func) in ("system", "run", "call")
            node.args[0] = self._unused(first) if is_command else self.visit(first)  # type: ignore[arg-type]
            return node
        if _name_of(node.func) == "run_cell_magic" and len(node.args) == 3:
            return _magic(node)
        is_computed = any(not isinstance(argument, ast.Constant) for argument in node.args)
        name = _name_of(node.func)
        self.generic_visit(node)
        if name in _EXITS and is_computed and not any(isinstance(one, ast.Call) for one in node.args):
            node.args[0] = _report("checked", node.args[0])
        if name == "exec" and node.args:
            node.args[0] = _report("compiled", node.args[0])
        elif not (self._is_swallowed and name.startswith("assert")):
            node.func = _report("calling", node.func)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> Any:
        is_function = not isinstance(node, ast.ClassDef)
        if is_function and is_test_name(node.name) and _only_calls(node):
            node.body.append(ast.copy_location(ast.Expr(_report("checked", ast.Constant(None))), node.body[-1]))
        outer, self._is_swallowed, self._depth = self._is_swallowed, False, self._depth + 1
        self.generic_visit(node)
        self._is_swallowed, self._depth = outer, self._depth - 1
        if self._depth or (is_function and not is_test_name(node.name)):
            return node
        # At once, because a later test may take the same name.
        return [node, ast.copy_location(ast.Expr(_report("collect", ast.Constant(None))), node)]

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """`if right: return`, with a `raise` after it, is a check too."""
        body = getattr(node, "body", None)
        if isinstance(body, list) and _fails(body[-1:]):
            for statement in body[:-1]:
                if isinstance(statement, ast.If | ast.For | ast.Try) and _leaves(statement):
                    body.insert(body.index(statement), *self._check(statement) or [ast.Pass()])
                    break
        return super().generic_visit(node)

    def _unused(self, call: ast.Call) -> ast.expr:
        """Nothing else will look at this command's exit code."""
        source = ast.Constant(ast.unparse(call))
        return _report("ran", self.visit(call), source)

    def _check(self, place: ast.stmt) -> list[ast.stmt]:
        report = ast.copy_location(ast.Expr(_report("checked", ast.Constant(None))), place)
        return [] if self._is_swallowed else [report]


def _report(what: str, *arguments: ast.expr) -> ast.expr:
    """It gives the value of its first argument."""
    function = ast.parse(f"__import__('sys').__dict__.get({HOOK!r}, {{}}).get({what!r}, lambda value, *_: value)")
    assert isinstance(function.body[0], ast.Expr)
    call = ast.Call(function.body[0].value, list(arguments), [])
    vars(call)["is_report"] = True
    for part in ast.walk(call.func):
        for name in part._attributes:
            delattr(part, name)
    return ast.copy_location(call, arguments[0])


def _magic(call: ast.Call) -> ast.expr:
    name, line, cell = (str(getattr(argument, "value", "")) for argument in call.args)
    is_shell = name in ("bash", "sh") or (name == "script" and re.search(r"\b(ba)?sh\b", line))
    if is_shell and "$?" not in cell and isinstance(call.args[2], ast.Constant):
        # Or only its last command could fail it.
        call.args[2].value = f"set -e; {cell}"
    is_script = name in ("bash", "sh", "script", "python", "python3") and not re.search("--(bg|no-raise)", line)
    return _report("scripted", call, ast.Constant(cell)) if is_script else call


def _is_report(node: ast.expr) -> bool:
    return hasattr(node, "is_report")


def _judged(value: ast.expr, source: str) -> ast.expr:
    return _report("judge", value, ast.Constant(source))


def _judge_last(body: list[ast.stmt]) -> None:
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and not (isinstance(last.value, ast.Constant) and last.value.value):
        last.value = _judged(last.value, ast.unparse(last.value))
    elif isinstance(last, ast.If):
        _judge_last(last.body)
        _judge_last(last.orelse)
    elif isinstance(last, ast.With):
        _judge_last(last.body)


def _mark_exit_codes(module: ast.Module) -> None:
    """In `sys.exit(main())`, a `return 1` of that function is a failure."""
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    given = [one for call in calls if _name_of(call.func) in _EXITS for one in call.args if isinstance(one, ast.Call)]
    names = {one.func.id for one in given if isinstance(one.func, ast.Name)}
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in names]
    for node in [node for function in functions for node in ast.walk(function)]:
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Constant):
            vars(node)["is_failure"] = bool(node.value.value)
        elif isinstance(node, ast.Return) and node.value:
            node.value = _report("checked", node.value)


def _name_of(function: ast.expr) -> str:
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")


def _fails(body: list[ast.stmt]) -> bool:
    """Whether these statements end the grading badly, whatever the values."""
    for statement in body:
        if isinstance(statement, ast.Raise) or getattr(statement, "is_failure", False):
            return True
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant) and not statement.test.value:
            return True
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and (name := _name_of(call.func)) in (*_EXITS, "fail"):
            return name == "fail" or any(getattr(argument, "value", True) for argument in call.args)
    return False


def _ends_in_failure(node: ast.If) -> bool:
    return any(_fails(part.body) or _fails(part.orelse) for part in ast.walk(node) if isinstance(part, ast.If))


def _leaves(node: ast.stmt) -> bool:
    return any(isinstance(part, ast.Return | ast.Continue) for part in ast.walk(node))


def _swallows(handler: ast.ExceptHandler) -> bool:
    return not _fails(handler.body) and (
        not handler.type or bool(_CATCHES_ASSERTIONS.search(ast.unparse(handler.type)))
    )


def _only_tells(node: ast.Try) -> bool:
    """Whether nothing but what it prints depends on whether its assertions hold."""
    asserts = [place for place, one in enumerate(node.body) if isinstance(one, ast.Assert) and not _fails([one])]
    rest = [*node.body[asserts[-1] + 1 :], *node.orelse] if asserts else []
    rest += [statement for handler in node.handlers for statement in handler.body]
    return bool(asserts) and all(isinstance(one, ast.Pass) or ast.unparse(one).startswith("print(") for one in rest)


def _only_calls(test: ast.stmt) -> bool:
    """Whether its check is that some calls raise nothing."""
    assert isinstance(test, ast.FunctionDef | ast.AsyncFunctionDef)
    parts = [part for statement in test.body for part in ast.walk(statement)]
    names = [_name_of(part.func) for part in parts if isinstance(part, ast.Call)]
    has_more = any(isinstance(part, ast.Assert | ast.Raise | ast.If | ast.For | ast.Try) for part in parts)
    return bool(names) and not has_more and "print" not in names
