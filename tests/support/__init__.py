"""Real gateways and commands for tests, and ways to see what they leave on the host."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from firecell import Sandbox
from firecell._backends.registry import configured_backend, why_no_firecracker, why_no_gvisor
from firecell._util.data_dir import data_dir

REPOSITORY = Path(__file__).parents[2]
FIRECELL = [sys.executable, "-m", "firecell"]
TOKEN = "test-token"
# An image takes minutes to build, so the tests use one that `firecell image build` left, by default in the usual place.
os.environ.pop("FIRECELL_DATA_DIR", None)
IMAGE_DATA_DIR = data_dir(os.environ.get("FIRECELL_TEST_DATA_DIR"))
WHY_NO_MICROVM = why_no_firecracker(IMAGE_DATA_DIR) or (
    None if configured_backend(IMAGE_DATA_DIR) == "firecracker" else "the image is set up for gVisor alone"
)
WHY_NO_GVISOR = why_no_gvisor(IMAGE_DATA_DIR)
_WHY_NOT = {"process": None, "gvisor": WHY_NO_GVISOR, "firecracker": WHY_NO_MICROVM}
# A backend that is asked for by name and is not set up fails its tests.
BACKENDS = os.environ.get("FIRECELL_TEST_BACKENDS", "").replace(",", " ").split() or [
    name for name, reason in _WHY_NOT.items() if reason is None
]
# Only the process backend needs the layers, which have very many files.
_UNSHARED = (".build", ".keepers", ".layers", ".old-*")


def link_image(folder):
    """Set up a new data directory as IMAGE_DATA_DIR is, since two gateways cannot share one."""

    def link_or_copy(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("images", "firecracker", "gvisor", "snapshots", "auto.json"):
        source, target = IMAGE_DATA_DIR / name, folder / name
        if source.is_dir() and not target.exists():
            shutil.copytree(source, target, copy_function=link_or_copy, ignore=shutil.ignore_patterns(*_UNSHARED))
        elif source.is_file():
            shutil.copy(source, target)
    return folder


def other_pids(backend):
    """Return code for the pids that a cell sees besides its own. gVisor's /proc cannot hide the agent."""
    hidden = "os.getpid(), 1" if backend == "gvisor" else "os.getpid(),"
    return f"[pid for pid in psutil.pids() if pid not in ({hidden})]"


def firecell(*arguments, cwd, env=None, timeout=100):
    environment = {**os.environ, **(env or {})}
    command = [*FIRECELL, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def stdout_of(box, code):
    run = box.run(code)
    assert run.status == "ok", run.error
    return run.stdout.strip()


def only_result(box, code):
    run = box.run(code)
    assert (run.status, run.stderr) == ("ok", ""), run.error
    (result,) = run.results
    return result


def file_exists(box, path):
    with contextlib.suppress(FileNotFoundError):
        box.files.read(path)
        return True
    return False


def wait_for_change(box, path):
    seen = box.files.read(path)
    wait_for(lambda: box.files.read(path) != seen)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def cgroups_of(processes):
    """Return the folders of the firecell cgroups that these processes are in."""
    folders = set()
    for process in processes:
        for line in Path(f"/proc/{process.pid}/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if "/firecell-" in path:
                folders.add(Path(f"/sys/fs/cgroup/{controllers}{path}"))
    return folders


class Gateway:
    """`firecell serve` on loopback. Leaving the `with` block stops it, and fails if its log has a traceback."""

    def __init__(self, folder, *arguments, token=TOKEN, env=None, verify=True, on_stop="destroy"):
        """Start it. A stop destroys its sandboxes, so that a test leaves none; `on_stop=None` keeps the default."""
        arguments = (f"--on-stop={on_stop}", *arguments) if on_stop else arguments
        self.data_dir = folder / "data"
        if {"--backend=firecracker", "--backend=gvisor"} & {*arguments}:
            link_image(self.data_dir)
        self.log = folder / "gateway.log"
        environment = {**os.environ, "FIRECELL_TOKEN": token, **(env or {})}
        with self.log.open("wb") as log:
            command = [*FIRECELL, "serve", "--port=0", f"--data-dir={self.data_dir}", *arguments]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        wait_for(lambda: "listening on" in self.log.read_text() or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log.read_text()
        self.url = self.log.read_text().split("listening on ")[1].split()[0]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=90, trust_env=False, verify=verify
        )

    def sandbox(self, **options):
        return Sandbox(self.url, TOKEN, **options)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


def leaves(parser):
    """Return the parser of each command that has no subcommands."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return [leaf for group in groups for child in group.choices.values() for leaf in leaves(child)] or [parser]
