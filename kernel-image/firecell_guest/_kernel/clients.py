"""What differs when a Jupyter client, and not firecell's API, has sent the cell."""

import functools
import threading
from typing import Any

from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.formatters import DisplayFormatter

from firecell_guest._kernel import named_as_its_base
from firecell_guest._kernel.widgets import SHOWN_WIDGETS
from firecell_guest._results.formatter import ResultFormatter
from firecell_guest._results.quiet import MUTED
from firecell_guest._wire import CHART_MIME, ROUTING_ID_KEY

# Their threads go on to work for later cells, whoever sends those.
_POOLS = ("concurrent.futures.", "multiprocessing.")


def is_from_client(message: dict[str, Any]) -> bool:
    return ROUTING_ID_KEY in message.get("header", ())


@named_as_its_base
class Formatter(ResultFormatter):
    def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Format a value, without tables and charts as data if it is for a Jupyter client.

        Such a client is not sent them, and its tables must not push out those kept for the API.
        """
        shell: Any = self.parent
        if is_from_client(shell.get_parent()):
            return DisplayFormatter.format(self, obj, include, exclude)  # type: ignore[no-any-return]
        return super().format(obj, include, exclude)


@named_as_its_base
class Publisher(ZMQDisplayPublisher):
    def publish(self, data: dict[str, Any], metadata: Any = None, **options: Any) -> None:  # type: ignore[override]
        """Publish a display, unless it is muted. In a notebook, a figure that was only saved is not shown."""
        chart = data.get(CHART_MIME) if isinstance(data, dict) else None
        is_only_saved = ROUTING_ID_KEY in self.parent_header and isinstance(chart, dict) and chart.get("files")
        if not (is_only_saved or MUTED.get()):
            super().publish(data, metadata, **options)
            if ROUTING_ID_KEY not in self.parent_header:
                SHOWN_WIDGETS.note(data)


@functools.cache
def tie_threads_to_their_cells(shell: Any) -> None:
    """Send a client's thread's output to the cell that started it, not to the running one, which may be the API's."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_tied(thread: threading.Thread) -> None:
        cell = shell._parent_header.get({})
        module = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        if is_from_client(cell) and not module.startswith(_POOLS):
            run = thread.run

            def run_tied() -> None:
                vars(thread).pop("run", None)
                shell.set_thread_parent(cell)
                run()

            vars(thread)["run"] = run_tied
        start(thread)

    threading.Thread.start = start_tied  # type: ignore[method-assign, assignment]
