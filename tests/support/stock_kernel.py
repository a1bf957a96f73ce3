"""A stock ipykernel from this environment, as the reference for what a sandbox answers."""

import base64
import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

import zmq
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

CORPUS = Path(__file__).parents[1] / "corpus"
# Each stands for what differs from one run to the next in a stock kernel too.
_NOISE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\x1b\[[0-9;?]*[A-Za-z]", ""),
        (r"0x[0-9a-f]{6,}", "0x…"),
        (r"/tmp/ipykernel_\d+/\d+\.py", "CELL"),
        (r"T_[0-9a-f]{5}", "T_…"),
        (r"\r\n", "\n"),
    )
]
_WIDGET = "application/vnd.jupyter.widget-view+json"
_COMPARED = ("text/plain", "text/html", "text/markdown", "text/latex", "application/json", "image/png", "image/jpeg")


class StockClient(NotebookClient):
    """nbclient, without its race: a cell with an `Output` widget can leave it waiting for ever.

    It answers the widget on the shell socket, past asyncio. That uses up the wake-up for a reply that has just come.
    """

    def process_message(self, msg, cell, cell_index):
        try:
            return super().process_message(msg, cell, cell_index)
        finally:
            # pyzmq then wakes whoever waits for a message that is there.
            self.kc.shell_channel.socket.get(zmq.EVENTS)


def cells_of(path):
    """Cut a file of the corpus into cells at each `# %%`."""
    return [cell.strip("\n") for cell in re.split(r"^# %%.*\n", path.read_text(), flags=re.MULTILINE)[1:]]


def plain_environment(home, more=None):
    """Return the variables that a sandbox is documented to have, less firecell's own."""
    capped = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS") if len(os.sched_getaffinity(0)) > 8 else ()
    return {
        "HOME": str(home),
        "USER": "user",
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "XDG_CACHE_HOME": str(home.parent / "cache"),
        **dict.fromkeys(capped, "8"),
        **{name: value.replace("/home/user", str(home)) for name, value in (more or {}).items()},
    }


def run_plainly(cells, home, env=None, timeout=100):
    """Run cells in a stock kernel, and return an outcome for each once the kernel has exited."""
    statuses = []
    notebook = new_notebook(cells=[new_code_cell(code) for code in cells])
    manager = KernelManager(kernel_name="python3", transport="ipc", ip=f"{home.parent}/k", shutdown_wait_time=60)
    manager.kernel_spec.argv[0] = sys.executable
    client = StockClient(notebook, km=manager, allow_errors=True, timeout=timeout, shutdown_kernel="graceful")
    client.on_cell_executed = lambda execute_reply, **_: statuses.append(execute_reply["content"])
    client.execute(cwd=str(home), env=plain_environment(home, env), cleanup_kc=True)
    return [_plain_outcome(cell.outputs, reply, home) for cell, reply in zip(notebook.cells, statuses, strict=True)]


def _plain_outcome(outputs, reply, home):
    def text(name):
        return "".join(one.text for one in outputs if one.get("name") == name)

    error = (reply["ename"], reply["evalue"]) if reply["status"] != "ok" else None
    pages = [one["data"] for one in reply.get("payload", ()) if one["source"] == "page"]
    bundles = [*(one.data for one in outputs if "data" in one), *pages]
    return _outcome(error, text("stdout"), text("stderr"), bundles, str(home))


def sandbox_outcome(run):
    error = run.error and (run.error.name, run.error.message)
    # A figure that was only saved is reported too.
    bundles = [result.mime for result in run.results if not (result.chart and result.chart.files)]
    saved = [result.mime for result in run.results if result.chart and result.chart.files]
    return _outcome(error, run.stdout, run.stderr, bundles, "/home/user") | {
        "saved": [_shown(one, "") for one in saved]
    }


def differences(plain, ours):
    ours = dict(ours)
    saved = ours.pop("saved")
    # One that was saved and also shown is among the plain kernel's displays.
    plain = plain | {"displays": [one for one in plain["displays"] if one not in saved or one in ours["displays"]]}
    return {part: (plain[part], ours[part]) for part in plain if plain[part] != ours[part]}


def _outcome(error, stdout, stderr, bundles, home):
    return {
        "error": error and [_normalize(part, home) for part in error],
        "stdout": _normalize(stdout, home),
        "stderr": _normalize(stderr, home),
        "displays": [_shown(bundle, home) for bundle in bundles],
    }


def _shown(bundle, home):
    if spec := next((bundle[name] for name in bundle if "plotly" in name), None):
        return {"plotly": spec["data"]}
    if _WIDGET in bundle:
        return {"widget": bundle["text/plain"].partition("(")[0]}
    shown = {name: _normalize(str(bundle[name]), home) for name in _COMPARED if name in bundle}
    for name in shown.keys() & {"image/png", "image/jpeg"}:
        shown[name] = hashlib.sha256(base64.b64decode(bundle[name])).hexdigest()[:12]
    return shown | ({"svg": True} if "image/svg+xml" in bundle else {})


def _normalize(text, home):
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    # A line that was rewritten counts in its last state.
    return re.sub(r"(?m)^.*\r(?=.)", "", text.replace(home, "~") if home else text)


def files_in(folder):
    """Return a folder's files, but for those that the kernel and its libraries keep for themselves."""
    own = {".ipython", ".config", ".local", "__pycache__"}
    found = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(IsADirectoryError):
            if not own & {*(name := path.relative_to(folder)).parts}:
                found[str(name)] = path.read_bytes()
    return found
