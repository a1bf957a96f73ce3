"""Rewrite the grading's code so that it reports each check that it makes. Lines keep their numbers."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from firecell._eval.sandboxed.syntax import (
    CATCHES_ASSERTIONS,
    EXITS,
    asserts,
    decides,
    ends_in_failure,
    fails,
    is_always_true,
    is_truth,
    leaves,
    name_of,
    only_calls,
    outcome_variables,
    swallows_assertions,
)

# The attribute of `sys` that takes the reports. Code that is sent to another process finds none, and runs as written.
HOOK = "_firecell_grading"

_COMMANDS = ("system", "run", "call")


def is_test_name(name: str) -> bool:
    return name.startswith("test")


def instrumented(module: ast.Module, is_cell: bool) -> ast.Module:
    """Rewrite a module to report its checks. The value of a cell's last line is checked too."""
    if is_cell:
        _check_last_value(module.body)
    _instrument_exit_codes(module)
    return ast.fix_missing_locations(_Instrumenter().visit(module))  # type: ignore[no-any-return]


class _Instrumenter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_swallowed = False
        self._depth = 0

    def visit_Assert(self, node: ast.Assert) -> Any:
        is_failure = fails([node])
        if isinstance(node.test, ast.Tuple) and node.test.elts:
            # `assert (a == b, "why")` could never fail.
            node.test = node.test.elts[0]
        if isinstance(node.test, ast.GeneratorExp | ast.ListComp) and is_truth(node.test.elt):
            node.test = ast.copy_location(ast.Call(_imported("builtins", "all"), [node.test], []), node.test)
        names = ast.Constant(None) if self._is_swallowed or is_always_true(node.test) else _names_in(node.test)
        for call in list(ast.walk(node)):
            if isinstance(call, ast.Call) and is_test_name(name_of(call.func)):
                call.func = _hook_call("calling", call.func)
        node.test = _hook_call("asserted", node.test, names)
        vars(node)["is_failure"] = is_failure
        return node

    def visit_Raise(self, node: ast.Raise) -> Any:
        if isinstance(call := node.exc, ast.Call) and name_of(call.func) == "SystemExit":
            call.func = _imported("sys", "exit")
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        is_check = fails(node.body) or fails(node.orelse)
        is_check |= len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If) and ends_in_failure(node.orelse[0])
        is_check &= "__name__" not in ast.unparse(node.test)
        return [*(self._check(node) if is_check else ()), self.generic_visit(node)]

    def visit_While(self, node: ast.While) -> Any:
        _instrument_retries(node)
        return [*(self._check(node) if fails(node.body) else ()), self.generic_visit(node)]

    def visit_Match(self, node: ast.Match) -> Any:
        is_check = any(fails(case.body) for case in node.cases)
        return [*(self._check(node) if is_check else ()), self.generic_visit(node)]

    def visit_For(self, node: ast.For) -> Any:
        _instrument_retries(node)
        return [*(self._check(node) if fails(node.orelse) else ()), self.generic_visit(node)]

    def visit_Try(self, node: ast.Try) -> Any:
        is_check = any(map(fails, (node.body, node.orelse, *(handler.body for handler in node.handlers))))
        handlers = list(filter(swallows_assertions, node.handlers))
        # It expects an error, or a handler takes the matter further.
        swallows = bool(handlers) and (fails(node.orelse) or any(map(decides, handlers)))
        if handlers and not swallows:
            _report_catches(node, handlers)
        is_check &= not swallows or fails(node.orelse)
        before = self._check(node) if is_check else []
        outer, self._is_swallowed = self._is_swallowed, self._is_swallowed or swallows
        body = self.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]
        self._is_swallowed, node.body = outer, []
        self.generic_visit(node)
        node.body = body
        return [*before, node]

    def visit_With(self, node: ast.With) -> Any:
        managers = [item.context_expr for item in node.items]
        if any(isinstance(one, ast.Call) and name_of(one.func) == "suppress" for one in managers) and any(
            CATCHES_ASSERTIONS.search(ast.unparse(one)) for one in managers
        ):
            self.generic_visit(node)
            inner = ast.Try(node.body, [ast.ExceptHandler(None, None, [ast.Raise()])], [], [])
            _report_catches(ast.copy_location(inner, node), inner.handlers)
            node.body = [inner]
            return node
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        """Instrument an expression whose value is dropped."""
        value, source = node.value, ast.unparse(node.value)
        call = value.value if isinstance(value, ast.Await) else value
        if _is_hook_call(value):
            self.generic_visit(node)
        elif is_truth(value):
            node.value = self.visit(_truth_checked(value))
        elif isinstance(value, ast.Call) and name_of(value.func) in _COMMANDS:
            node.value = self._unused(value)
        elif isinstance(call, ast.Call) and re.fullmatch(r"\w+(\.\w+)?", name := ast.unparse(call.func)):
            function = ast.copy_location(ast.parse(name, mode="eval").body, call)
            for part in ast.walk(function):
                ast.copy_location(part, call)
            node.value = _hook_call("dropped", self.visit(value), ast.Constant(source), function)
        else:
            node.value = self.visit(_with_items_checked(value))
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        if _is_hook_call(node):
            first = node.args[0]
            is_command = isinstance(first, ast.Call) and name_of(first.func) in _COMMANDS
            node.args[0] = self._unused(first) if is_command else self.visit(first)  # type: ignore[arg-type]
            return node
        if name_of(node.func) == "run_cell_magic" and len(node.args) == 3:
            return _magic(node)
        is_computed = any(not isinstance(argument, ast.Constant) for argument in node.args)
        name = name_of(node.func)
        self.generic_visit(node)
        if name in EXITS and is_computed and not any(isinstance(one, ast.Call) for one in node.args):
            node.args[0] = _hook_call("checked", node.args[0], _names_in(node.args[0]))
        if name == "exec" and node.args:
            node.args[0] = _hook_call("compiled", node.args[0])
        elif not (self._is_swallowed and name.startswith("assert")):
            node.func = _hook_call("calling", node.func)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> Any:
        is_function = not isinstance(node, ast.ClassDef)
        if is_function and is_test_name(node.name) and only_calls(node):
            node.body.append(ast.copy_location(ast.Expr(_hook_call("checked", ast.Constant(None))), node.body[-1]))
        if is_function and (is_test_name(node.name) or not node.decorator_list):
            # It also tells this function from the graded code's. A decorator may be a compiler, which would refuse it.
            entry = ast.copy_location(ast.Expr(_hook_call("entered", ast.Constant(None))), node)
            node.body.insert(ast.get_docstring(node) is not None, entry)
        outer, self._is_swallowed, self._depth = self._is_swallowed, False, self._depth + 1
        self.generic_visit(node)
        self._is_swallowed, self._depth = outer, self._depth - 1
        if self._depth or (is_function and not is_test_name(node.name)):
            return node
        # At once, because a later test may take the same name.
        return [
            node,
            ast.copy_location(ast.Expr(_hook_call("collect", ast.Call(ast.Name("globals", ast.Load()), [], []))), node),
        ]

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Count `if right: return`, with a `raise` after it, as a check too."""
        body = getattr(node, "body", None)
        if isinstance(body, list) and fails(body[-1:]):
            for statement in body[:-1]:
                if isinstance(statement, ast.If | ast.For | ast.Try) and leaves(statement):
                    body.insert(body.index(statement), *self._check(statement) or [ast.Pass()])
                    break
        return super().generic_visit(node)

    def _unused(self, call: ast.Call) -> ast.expr:
        """Instrument a command whose exit code nothing else will look at."""
        is_escape = ast.unparse(call.func) == "get_ipython().system" and isinstance(call.args[0], ast.Constant)
        visited = self.visit(call)
        if isinstance(call.func, ast.Call) and _is_hook_call(call.func):
            call.func.args.append(ast.Constant(True))
        return _hook_call("ran", visited, call.args[0]) if is_escape else visited

    def _check(self, place: ast.stmt) -> list[ast.stmt]:
        names = _names_in(getattr(place, "test", None) or ast.Constant(None))
        report = ast.copy_location(ast.Expr(_hook_call("checked", ast.Constant(None), names)), place)
        return [] if self._is_swallowed else [report]


def _hook_call(what: str, *arguments: ast.expr) -> ast.expr:
    """Build a call to one of the tracer's hooks. The call gives the value of its first argument."""
    function = ast.parse(f"__import__('sys').__dict__.get({HOOK!r}, {{}}).get({what!r}, lambda value, *_: value)")
    assert isinstance(function.body[0], ast.Expr)
    call = ast.Call(function.body[0].value, list(arguments), [])
    vars(call)["is_hook_call"] = True
    for part in ast.walk(call.func):
        for name in part._attributes:
            delattr(part, name)
    return ast.copy_location(call, arguments[0])


def _imported(module: str, name: str) -> ast.expr:
    return ast.Attribute(ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant(module)], []), name, ast.Load())


def _magic(call: ast.Call) -> ast.expr:
    name, line, cell = (str(getattr(argument, "value", "")) for argument in call.args)
    is_shell = name in ("bash", "sh") or (name == "script" and re.search(r"\b(ba)?sh\b", line))
    if is_shell and "$?" not in cell and isinstance(call.args[2], ast.Constant):
        # Or only its last command could fail it.
        call.args[2].value = f"set -e; {cell}"
    is_script = name in ("bash", "sh", "script", "python", "python3") and not re.search("--(bg|no-raise)", line)
    script = str(getattr(call.args[2], "value", "")) if is_shell else ""
    return _hook_call("scripted", call, ast.Constant(script)) if is_script else call


def _is_hook_call(node: ast.expr) -> bool:
    return hasattr(node, "is_hook_call")


def _truth_checked(value: ast.expr) -> ast.expr:
    source, names = ast.Constant(ast.unparse(value)), _names_in(value)
    return _hook_call("check_truth", _with_items_checked(value), source, names)


def _with_items_checked(value: ast.expr) -> ast.expr:
    """Check the truth values in a literal, as in `{"right": a == b, "got": a}`."""
    if isinstance(value, ast.Tuple | ast.List | ast.Dict):
        items = value.values if isinstance(value, ast.Dict) else value.elts
        items[:] = [_truth_checked(item) if is_truth(item) else _with_items_checked(item) for item in items]
    return value


def _names_in(value: ast.expr) -> ast.expr:
    return _names(part.id for part in ast.walk(value) if isinstance(part, ast.Name))


def _names(names: Iterable[str]) -> ast.expr:
    return ast.Tuple([ast.Constant(name) for name in dict.fromkeys(names)], ast.Load())


def _check_last_value(body: list[ast.stmt]) -> None:
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and not (isinstance(last.value, ast.Constant) and last.value.value):
        last.value = _truth_checked(last.value)
    elif isinstance(last, ast.If):
        _check_last_value(last.body)
        _check_last_value(last.orelse)
    elif isinstance(last, ast.With):
        _check_last_value(last.body)


def _instrument_exit_codes(module: ast.Module) -> None:
    """Count a `return 1` as a failure in the function that `sys.exit(main())` calls."""
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    given = [one for call in calls if name_of(call.func) in EXITS for one in call.args if isinstance(one, ast.Call)]
    names = {one.func.id for one in given if isinstance(one.func, ast.Name)}
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in names]
    for node in [node for function in functions for node in ast.walk(function)]:
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Constant):
            vars(node)["is_failure"] = bool(node.value.value)
        elif isinstance(node, ast.Return) and node.value:
            node.value = _hook_call("checked", node.value, _names_in(node.value))


def _report_catches(node: ast.Try, handlers: list[ast.ExceptHandler]) -> None:
    parts = [part for statement in node.body for part in ast.walk(statement)]
    is_checking = not fails(node.body) and any(map(asserts, parts))
    for handler in handlers:
        report = _hook_call("caught", ast.Constant(is_checking), _names([_label(node), *outcome_variables(node)]))
        handler.body.insert(0, ast.copy_location(ast.Expr(report), node))


def _instrument_retries(loop: ast.For | ast.While) -> None:
    """Have a `try` that leaves its loop once it succeeds forget its earlier failures."""
    for node in loop.body:
        if isinstance(node, ast.Try) and any(map(swallows_assertions, node.handlers)):
            block = node.orelse or node.body
            if isinstance(block[-1], ast.Break | ast.Return):
                report = _hook_call("forget", ast.Constant(_label(node)))
                block.insert(-1, ast.copy_location(ast.Expr(report), block[-1]))


def _label(node: ast.Try) -> str:
    return f"try at line {node.lineno}"
