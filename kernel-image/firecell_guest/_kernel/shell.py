"""The IPython shell, with tables and charts added to what it displays."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.autocall import ZMQExitAutocall

from firecell_guest._kernel.streams import mend_streams
from firecell_guest._results.formatter import ResultFormatter


class _Exit(ZMQExitAutocall):
    """`exit(1)` stops the code, as in Python. IPython's lets it run on, and takes the 1 to mean "keep the kernel"."""

    def __call__(self, code: object = None) -> NoReturn:
        raise SystemExit(code)


class Shell(ZMQInteractiveShell):
    def init_user_ns(self) -> None:
        self.exiter = _Exit(self)
        warnings.filterwarnings("ignore", "To exit: use")
        super().init_user_ns()

    def init_display_formatter(self) -> None:
        self.display_formatter = ResultFormatter(parent=self)
        self.configurables.append(self.display_formatter)  # type: ignore[arg-type]

    def init_environment(self) -> None:
        super().init_environment()
        # These put colour codes into output that goes to a pipe, where a program is the likely reader.
        for name in ("CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR"):
            del os.environ[name]

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        mend_streams()
        super()._showtraceback(etype, evalue, stb)

    @contextlib.contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """IPython keeps a copy of all printed text, which would count against the sandbox's memory for good."""
        yield
