"""What a row is, and what it is given to measure with."""

import compileall
import contextlib
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from firecell import BackendUnavailable, Sandbox
from rows.servers import Firecell, KernelGateway

PEER = "peer"
SETTLE_S = 0.5

# The parts of a data directory that setting up a backend makes.
_SET_UP = ("images", "firecracker", "gvisor", "snapshots", "auto.json")


@dataclass
class Outcome:
    """A row's samples, by backend, with the peer's under PEER. A fault fails the row, whatever its ratio."""

    samples: dict[str, list[float]]
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def ratio(self, backend):
        return statistics.median(self.samples[PEER]) / statistics.median(self.samples[backend])


@dataclass(frozen=True)
class Row:
    """A measure where less is better. `target` is the least ratio of the peer's median to that of `process`."""

    name: str
    title: str
    peer: str
    target: float
    measure: Callable[["Bench"], Outcome]
    unit: str = "ms"
    # For a row that must wait: this is called before any row is measured, and the row itself goes last.
    prepare: Callable[["Bench"], object] | None = None


class Bench:
    """The servers to measure. Each starts when first asked for, and lasts until `stack` closes."""

    def __init__(self, stack, backends, data_dir, most_trials=None):
        self.stack = stack
        self.backends = backends
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="firecell-bench-", dir="/var/tmp")))
        self.gateway = functools.cache(self.new_gateway)
        self._set_up = data_dir
        self._most_trials = most_trials

    def new_gateway(self, backend, pool=0, options=()):
        return self.stack.enter_context(Firecell(backend, self.data_dir(backend), pool, options).running(self.folder))

    def gateways(self, pool=0):
        return {backend: self.gateway(backend, pool) for backend in self.backends}

    @functools.cached_property
    def kernel_gateway(self):
        return self.stack.enter_context(KernelGateway().running(self.folder))

    def data_dir(self, backend):
        """Make a data directory like the user's, since two gateways cannot share one."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for name in _SET_UP if backend != "process" else ():
            if (source := self._set_up / name).is_dir():
                shutil.copytree(source, folder / name, copy_function=_link, ignore=shutil.ignore_patterns(".*"))
            elif source.exists():
                shutil.copy(source, folder)
        return folder

    def trials(self, usual):
        return min(usual, self._most_trials or usual)

    def take_turns(self, trial, subjects, turns, warm_up=True):
        """Sample the subjects alternately with `trial`. An untimed round first fills the caches."""
        samples = {name: [] for name in subjects}
        for _ in range(warm_up + self.trials(turns)):
            for name, subject in subjects.items():
                samples[name].append(trial(subject))
        return Outcome({name: taken[warm_up:] for name, taken in samples.items()})


def compile_sources():
    """Give this checkout its bytecode, which an installed firecell has, as the peers do."""
    for folder in ("gateway", "interpreter", "kernel-image"):
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=2)


def is_set_up(backend):
    """Try a backend. This also builds its warm snapshot, which the gateways then share."""
    with contextlib.suppress(BackendUnavailable), Sandbox(backend=backend):
        return True
    return False


def timed(work, *arguments):
    """Call `work`, and return its milliseconds and its result."""
    started = time.perf_counter()
    result = work(*arguments)
    return (time.perf_counter() - started) * 1000, result


def _link(source, target):
    with contextlib.suppress(OSError):
        return os.link(source, target)
    return shutil.copy2(source, target)
