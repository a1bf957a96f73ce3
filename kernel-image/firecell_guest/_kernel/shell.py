"""The IPython shell, with tables and charts added to what it displays."""

import contextlib
import functools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from ipykernel.compiler import get_file_name
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.autocall import ZMQExitAutocall
from IPython.core.inputtransformer2 import TransformerManager
from traitlets import default

from firecell_guest._kernel import named_as_its_base
from firecell_guest._kernel.clients import Formatter, Publisher, is_from_client, tie_threads_to_their_cells
from firecell_guest._kernel.streams import restore_broken_streams
from firecell_guest._kernel.tracebacks import (
    corrected_records,
    has_group,
    in_no_module,
    line_in_cell,
    without_our_frames,
)
from firecell_guest._script.parent import ScriptFailed, needs_ipython, run_script
from firecell_guest._wire.messages import parse_script_cell

_BLANK_LINES = re.compile(r"(?:[ \t\r]*\n)*")
_EXPANDED = re.compile("[${}]")
_CATCHERS_OF_FAILURES = ("IPython.", "ipykernel.", "matplotlib_inline.")
_FILE_IN_A_TRACEBACK = re.compile(r'File "([^"]+)"')


class _Exit(ZMQExitAutocall):
    """An `exit` that stops the code. IPython's lets it run on, and takes `exit(1)` to mean "keep the kernel"."""

    def __call__(self, code: object = None) -> NoReturn:
        raise SystemExit(code)


class _KeepingLineNumbers(TransformerManager):
    def do_one_token_transform(self, lines: list[str]) -> tuple[bool, list[str]]:
        """Transform one magic. One that backslashes continue becomes one line, so blank lines make up the rest."""
        changed, new = super().do_one_token_transform(lines)
        if (lost := len(lines) - len(new)) > 0:
            after = 1 + next(place for place, line in enumerate(new) if line != lines[place])
            new[after:after] = ["\n"] * lost
        return changed, new


@named_as_its_base
class Shell(ZMQInteractiveShell):
    cell_code = ""
    error_line: int | None = None
    _shown: tuple[object, list[str]] = None, []

    @default("input_transformer_manager")
    def _keep_line_numbers(self) -> TransformerManager:
        return _KeepingLineNumbers()

    def init_user_ns(self) -> None:
        self.exiter = _Exit(self)
        warnings.filterwarnings("ignore", "To exit: use")
        super().init_user_ns()

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)  # type: ignore[arg-type]

    def init_display_pub(self) -> None:
        self.display_pub_class = Publisher
        super().init_display_pub()

    def init_traceback_handlers(self, custom_exceptions: Any) -> None:
        super().init_traceback_handlers(custom_exceptions)
        writer: Any = self.InteractiveTB
        writer.get_records = functools.partial(corrected_records, writer.get_records)

    def set_parent(self, parent: dict[str, Any]) -> None:
        if is_from_client(parent):
            tie_threads_to_their_cells(self)
        super().set_parent(parent)

    def var_expand(self, cmd: str, depth: int = 0, *more: Any, **named: Any) -> str:
        """Expand variables only if there can be any. IPython's search is quadratic: minutes for a long `%pip`."""
        return super().var_expand(cmd, depth + 1, *more, **named) if _EXPANDED.search(cmd) else cmd

    def init_environment(self) -> None:
        super().init_environment()
        # These put colour codes into output that goes to a pipe, where a program is the likely reader.
        for name in ("CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR"):
            del os.environ[name]

    def transform_cell(self, raw_cell: str) -> str:
        if script := parse_script_cell(raw_cell):
            raw_cell = script[1]
            if not needs_ipython(raw_cell):
                return f"get_ipython().run_script{script!a}\n" if script[0] else raw_cell
        cell: str = super().transform_cell(raw_cell)
        # IPython drops blank lines at the start, which would shift the number of every line.
        blank = _BLANK_LINES.match(raw_cell)
        return "\n" * blank.group().count("\n") + cell if blank and cell.strip() else cell

    def run_script(self, name: str, source: str) -> None:
        run_script(self, name, source)

    def showtraceback(
        self,
        exc_tuple: Any = None,
        filename: str | None = None,
        tb_offset: int | None = None,
        exception_only: bool = False,
        running_compiled_code: bool = False,
    ) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if not isinstance(error, BaseException):
            super().showtraceback(exc_tuple, filename, tb_offset, exception_only, running_compiled_code)
            return
        catcher = str(error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__"))
        is_handled = not (catcher.startswith(_CATCHERS_OF_FAILURES) or is_from_client(self.get_parent()))
        with without_our_frames(error):
            if is_handled:
                # The cell runs on, as in `with ipywidgets.Output():`, and an error message would fail it.
                shown = "".join(traceback.format_exception(error))
                sys.stderr.write(_FILE_IN_A_TRACEBACK.sub(self._name_cell, shown))
                return
            self._note_line(error)
            if has_group(error) and not exception_only:
                # IPython would print it to stderr, and leave the error without a traceback.
                text = _FILE_IN_A_TRACEBACK.sub(self._name_cell, "".join(traceback.format_exception(error)))
                self._showtraceback(type(error), error, [text])
            else:
                parts: Any = (type(error), error, error.__traceback__)
                with in_no_module(error, self.compile._filename_map):
                    super().showtraceback(parts, filename, 0, exception_only, running_compiled_code)

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        restore_broken_streams()
        if isinstance(evalue, SyntaxError):
            self._note_line(evalue)
        self._shown = evalue, stb
        super()._showtraceback(etype, evalue, stb)

    def _format_exception_for_storage(self, exception: Any, *more: Any, **named: Any) -> Any:
        """Give the history the traceback that was shown. IPython would take as long again to write another."""
        (shown, lines), self._shown = self._shown, (None, [])
        if shown is not exception:
            return super()._format_exception_for_storage(exception, *more, **named)
        return {"ename": type(exception).__name__, "evalue": str(exception), "traceback": lines}

    def _note_line(self, error: BaseException) -> None:
        cell_file = get_file_name(self.cell_code)
        self.error_line = error.line if isinstance(error, ScriptFailed) else line_in_cell(error, cell_file)

    def _name_cell(self, file: re.Match[str]) -> str:
        label = self.compile.format_code_name(file[1])
        return " ".join(label) if label else file[0]

    @contextlib.contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """Keep no copy of printed text. IPython's would count against the sandbox's memory for good."""
        yield
