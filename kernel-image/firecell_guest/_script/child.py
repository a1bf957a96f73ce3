"""The script's process. It stops being a kernel, runs the source as `__main__`, and lets the interpreter exit."""

import ast
import asyncio
import atexit
import builtins
import contextlib
import ctypes
import inspect
import linecache
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import comm
import IPython

from firecell_guest._interpreter.exiting import finalize_at_exit
from firecell_guest._interpreter.image_warm_up import WARM_UP_VARIABLES
from firecell_guest._results.charts import report_saved_figures
from firecell_guest._results.charts.shown import show_figure
from firecell_guest._results.formatter import set_pandas_defaults
from firecell_guest._results.quiet import MUTED
from firecell_guest._wire import TABLE_MIME

_JUPYTERS_VARIABLES = {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "JPY_PARENT_PID": "1"}


class _ParentKernel:
    """The process that this one is a fork of."""

    def __init__(self, connection: Connection, pack: Callable[[dict[str, Any]], bytes]) -> None:
        self._connection = connection
        self._pack = pack
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def publish(self, data: dict[str, Any], metadata: dict[str, Any] | None = None, **options: Any) -> None:
        if TABLE_MIME in data:
            # The rest of the table ends with this process.
            for table in (data[TABLE_MIME], *data[TABLE_MIME].get("related", ())):
                table.pop("handle", None)
        if not MUTED.get():
            self.report(display={"data": data, "metadata": metadata, **options})

    def report(self, **fields: object) -> None:
        """Send a display or an error, and wait for the answer, so that text stays in order with displays."""
        if os.getpid() == self._pid:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            with self._lock, contextlib.suppress(OSError, EOFError):
                self._connection.send_bytes(self._pack(fields))
                self._connection.recv_bytes()


def become_script(shell: Any, name: str, source: str, connection: Connection) -> NoReturn:
    code = 1
    try:
        kernel, path = _ParentKernel(connection, shell.kernel.session.pack), os.path.abspath(name)
        _leave_jupyter(shell, kernel)
        _enter_script(shell, name, path)
        code = _run(shell, kernel, path, source)
    except BaseException:
        traceback.print_exc()
    finally:
        # It joins threads, runs exit handlers, and finalizes objects and so open files.
        ctypes.pythonapi.Py_Exit(code)
        os._exit(code)


def _leave_jupyter(shell: Any, kernel: _ParentKernel) -> None:
    # The template's own streams still take their descriptors for files, in which one can seek.
    for name, descriptor, errors in (("stdout", 1, "surrogateescape"), ("stderr", 2, "backslashreplace")):
        stream = open(descriptor, "w", buffering=1, errors=errors, closefd=False)  # noqa: SIM115
        stream.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
        vars(sys).update({name: stream, f"__{name}__": stream})
    sys.excepthook, sys.displayhook = sys.__excepthook__, sys.__displayhook__
    shell.kernel._restore_input()
    shell.builtin_trap.deactivate()
    atexit.unregister(shell.atexit_operations)
    # Libraries look for these to choose between a notebook's output and a terminal's. `display` still works.
    IPython.get_ipython.__code__ = (lambda: None).__code__
    del vars(builtins)["__IPYTHON__"], sys.ps1
    # ipykernel has also put its own debugger into `pdb`, on which `doctest` builds.
    for module in [name for name in sys.modules if name.partition(".")[0] in ("ipykernel", "pdb", "doctest")]:
        del sys.modules[module]
    for variable, value in _JUPYTERS_VARIABLES.items():
        if os.environ.get(variable) == value:
            del os.environ[variable]
    set_pandas_defaults(in_jupyter=False)
    shell.display_pub.publish = kernel.publish
    # These would send on the kernel's sockets, which a fork cannot use.
    shell.display_pub.clear_output = lambda wait=False: None
    shell.showtraceback = lambda *_, **__: traceback.print_exc()
    comm.create_comm = comm.DummyComm
    if sys.version_info < (3, 12):
        # Later versions forget the parent's loop by themselves.
        asyncio.set_event_loop_policy(None)


def _enter_script(shell: Any, name: str, path: str) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update({variable: shell.user_ns[variable] for variable in WARM_UP_VARIABLES})
    vars(main).update(__file__=path, __builtins__=builtins)
    if sys.version_info < (3, 15):
        vars(main)["__cached__"] = None
    main.__loader__ = SourceFileLoader("__main__", path)
    sys.argv = [name]
    folder = os.path.dirname(path)
    sys.path[:] = [folder, *filter(None, sys.path)]
    finalize_at_exit(folder)
    # A `secrets.py` beside the script comes before the module of that name that the kernel has imported.
    for entry in os.listdir(folder):
        if entry.endswith(".py") and entry not in (name, "__main__.py") and entry[:-3] not in sys.builtin_module_names:
            sys.modules.pop(entry[:-3], None)


def _run(shell: Any, kernel: _ParentKernel, path: str, source: str) -> int:
    """Run the script, and return its exit code."""
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    try:
        _execute(shell, path, source)
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return (exit.code or 0) & 0xFF
        print(exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _report_error(kernel, error, path)
        return 1
    finally:
        # Otherwise nobody would see the figures that it drew and neither showed nor saved.
        with contextlib.suppress(Exception):
            # An import would have matplotlib read its settings before the script has made its own.
            if helpers := sys.modules.get("matplotlib._pylab_helpers"):
                for manager in helpers.Gcf.get_all_fig_managers():
                    show_figure(manager.canvas.figure)
            report_saved_figures()
    return 0


def _execute(shell: Any, path: str, source: str) -> None:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = compile(source, path, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    namespace, last = vars(sys.modules["__main__"]), tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr) and not isinstance(last.value, ast.Constant):
        # Among the builtins, so that the script's own names are only those that it made.
        vars(builtins)["_firecell_show"] = _make_show(shell, is_call=isinstance(last.value, ast.Call | ast.Await))
        last.value = ast.copy_location(ast.Call(ast.Name("_firecell_show", ast.Load()), [last.value], []), last)
    code = compile(ast.fix_missing_locations(tree), path, "exec", flags, dont_inherit=True)
    if code.co_flags & inspect.CO_COROUTINE:
        asyncio.run(eval(code, namespace))
    else:
        exec(code, namespace)


def _make_show(shell: Any, is_call: bool) -> Callable[[object], None]:
    def show(value: object) -> None:
        """Display the last line's value, unless it is the plain one of a call, such as `write` returns."""
        if value is not None:
            data, metadata = shell.display_formatter.format(value)
            if data.keys() - {"text/plain"} or (data and not is_call):
                shell.display_pub.publish(data, metadata)

    return show


def _report_error(kernel: _ParentKernel, error: BaseException, path: str) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != path:
        frames = frames.tb_next
    lines = [line for frame, line in traceback.walk_tb(frames) if frame.f_code.co_filename == path]
    line = error.lineno if isinstance(error, SyntaxError) and error.filename == path else next(reversed(lines), None)
    shown = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error, frames)
    kernel.report(error={"name": type(error).__name__, "message": str(error), "traceback": shown, "line": line})
