"""The IPython shell, with tables and charts added to what it displays."""

import contextlib
import os
from collections.abc import Iterator

from ipykernel.zmqshell import ZMQInteractiveShell

from firecell_guest._results.formatter import ResultFormatter


class Shell(ZMQInteractiveShell):
    def init_display_formatter(self) -> None:
        self.display_formatter = ResultFormatter(parent=self)
        self.configurables.append(self.display_formatter)  # type: ignore[arg-type]

    def init_environment(self) -> None:
        super().init_environment()
        # These put colour codes into output that goes to a pipe, where a program is the likely reader.
        for name in ("CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR"):
            del os.environ[name]

    @contextlib.contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        """IPython keeps a copy of all printed text, which would count against the sandbox's memory for good."""
        yield
