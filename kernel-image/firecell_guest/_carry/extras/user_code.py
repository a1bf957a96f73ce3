"""What the user's code stores to and calls, read from its source. It tells the user's changes from a library's own."""

import ast
import contextlib
import functools
import linecache
import re
import shlex
import warnings
from dataclasses import dataclass, field
from typing import Any

from firecell_guest._carry.extras.baseline import Steps, read_source

SETTER = re.compile(
    r"_?(set|use|enable|disable|(un)?register|add|install|config|update|init|patch|monkey|pandas$|pickle$)|\w+_(register|patch)"
)
_MUTATORS = {"append", "appendleft", "extend", "insert", "remove", "discard", "pop", "popitem", "clear", "sort"}
_MUTATORS |= {"reverse", "add", "update", "setdefault"}
_STORING_BY_NAME = {"setattr", "delattr", "vars", "patch", "object"}
_RUNNING_TEXT = {"exec", "run_cell", "run_cell_magic", "run_line_magic"}
# Most cells have none of these, and are not parsed.
_WORTH_PARSING = re.compile(
    r"\.\s*\w+\s*(\[.*\])?\s*([-+*/%|&^]*=(?!=)|[,:][^()\n]*=)|\]\s*[-+*/%|&^]*=(?!=)|\b(del|import|vars|delattr|run)\b"
    rf"|\b({'|'.join(_MUTATORS)}|{SETTER.pattern})\w*\s*[(.]|\b(pandas|pickle)\s*\(|^\s*@",
    re.MULTILINE,
)
_NAME = re.compile(r"[\w.]{1,200}")


@dataclass
class Facts:
    """Facts of some code. Each of `Steps` here begins with a variable's name."""

    # The attributes that it sets or deletes, with whether that is in a function, where the variable may be another.
    stores: set[tuple[Steps, bool]] = field(default_factory=set)
    # The containers that it changes, and the objects of which it may set any attribute.
    changed: set[Steps] = field(default_factory=set)
    setters: set[Steps] = field(default_factory=set)
    imports: dict[str, str] = field(default_factory=dict)
    # The names of the attributes that it may set by `setattr` and the like.
    texts: set[str] = field(default_factory=set)
    stores_by_name: bool = False

    def add(self, other: "Facts") -> None:
        for name in ("stores", "changed", "setters", "imports", "texts"):
            getattr(self, name).update(getattr(other, name))
        self.stores_by_name |= other.stores_by_name

    def mentions(self, name: str) -> bool:
        return any(name in steps for steps in (*self.changed, *self.setters, *(steps for steps, _ in self.stores)))


_of_cells = Facts()
_read_cells: set[str] = set()


def facts_of_cells(shell: Any) -> Facts:
    for name in [name for name in shell.compile._filename_map if name not in _read_cells]:
        _read_cells.add(name)
        if len(entry := linecache.cache.get(name, ())) > 2:
            _of_cells.add(_read("".join(entry[2])))  # type: ignore[misc]
    return _of_cells


@functools.lru_cache(1024)
def facts_of_module(source: str) -> Facts:
    return _read(source)


def _read(source: str) -> Facts:
    reader = _Reader()
    if _WORTH_PARSING.search(source):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            reader.visit(ast.parse(source))
    if reader.facts.stores_by_name:
        reader.facts.texts |= {text.rpartition(".")[2] for text in reader.texts}
    return reader.facts


class _Reader(ast.NodeVisitor):
    def __init__(self) -> None:
        self.facts = Facts()
        self.texts: set[str] = set()
        self._is_in_function = False

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            self._note_call(_steps(decorator))
        outer, self._is_in_function = self._is_in_function, True
        self.generic_visit(node)
        self._is_in_function = outer

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            self.facts.imports[alias.asname or package] = alias.name if alias.asname else package

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names if not node.level else ():
            self.facts.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and _NAME.fullmatch(node.value):
            self.texts.add(node.value)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not isinstance(node.ctx, ast.Load) and (steps := _steps(node))[0] != "self":
            self.facts.stores.add((steps, self._is_in_function))
        elif node.attr == "__dict__":
            self._note_storing_by_name(node.value)
        self.visit(node.value)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self.facts.changed.add(_steps(node.value))
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.facts.changed.add(_steps(node.target))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        self._note_call(steps := _steps(node.func))
        if steps[-1] in _STORING_BY_NAME and node.args:
            self._note_storing_by_name(node.args[0])
        elif steps[-1] in _RUNNING_TEXT:
            self._read_text([one.value for one in node.args if isinstance(one, ast.Constant)])
        self.generic_visit(node)

    def _note_call(self, steps: Steps) -> None:
        if steps[-1] in _MUTATORS and len(steps) > 1:
            self.facts.changed.add(steps[:-1])
        if isinstance(steps[-1], str) and SETTER.match(steps[-1]) and steps[0] != "self":
            self.facts.setters.add(steps)

    def _note_storing_by_name(self, target: ast.expr) -> None:
        if (steps := _steps(target)) != ("self",):
            self.facts.stores_by_name = True
            self.facts.changed.add(steps)

    def _read_text(self, arguments: list[Any]) -> None:
        """Read the code that `exec` or a magic is given, or the file that `%run` is."""
        sources = [one for one in arguments if isinstance(one, str)]
        if sources[:1] == ["run"]:
            files = [word for word in shlex.split(sources[-1]) if not word.startswith("-")][:1]
            sources = [read_source(file) or read_source(f"{file}.py") for file in files]
        for source in sources:
            self.facts.add(_read(source))


def _steps(node: ast.expr) -> Steps:
    """Return the way to a value. It begins with an empty name if it does not begin with a variable."""
    if isinstance(node, ast.Attribute):
        return (*_steps(node.value), node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return (*_steps(node.value), (node.slice.value,))
    return (node.id if isinstance(node, ast.Name) else "",)
