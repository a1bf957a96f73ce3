"""Count all that a gateway holds. In the soak's namespaces, every process and mount is its own."""

import contextlib
import os
import re
import sqlite3
from collections import Counter
from pathlib import Path

import psutil

# The store and the audit trail are meant to last, with their indexes and logs.
_LASTING = re.compile(r"\.sqlite3(-wal|-shm)?$|^(kept|audit|run|editions)$|^kept/(output|snapshots|gateway\.lock)$")
_TABLES = ("sandboxes", "executions", "checkpoints")
_NAMES = re.compile(r"[0-9a-f]{8,}|\d+")


def count(data_dir, run_names, processes):
    """Count resources by kind. Names and numbers are left out, so that a new template counts as the old one did."""
    found = Counter()
    for process in processes:
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            role = " ".join(process.cmdline()[1:5]) or "zombie"
            found[_kind("process", role)] += 1
            for number in os.listdir(f"/proc/{process.pid}/fd"):
                target = os.readlink(f"/proc/{process.pid}/fd/{number}")
                found[_kind("descriptor", f"{target} of {role}")] += 1
            found[_kind("mount", f"of {role}")] += len(Path(f"/proc/{process.pid}/mounts").read_text().splitlines())
    found["mount of the soak"] = len(Path("/proc/self/mounts").read_text().splitlines())
    found.update(_kind("cgroup", path) for path in _cgroups(run_names))
    for folder, folders, files in os.walk(data_dir):
        paths = (os.path.relpath(Path(folder, name), data_dir) for name in (*folders, *files))
        found.update(_kind("file", path) for path in paths if not _LASTING.search(path))
    found.update(_rows(data_dir / "kept/store.sqlite3"))
    return found


def differences(before, after):
    kinds = sorted(kind for kind in before | after if before[kind] != after[kind])
    return [f"{kind}: {before[kind]} at the start, and {after[kind]} now" for kind in kinds]


def _rows(store):
    if not store.exists():
        return {}
    with contextlib.closing(sqlite3.connect(f"{store.as_uri()}?mode=ro", uri=True)) as tables:
        return {f"row of {name}": tables.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in _TABLES}


def _cgroups(run_names):
    """Yield the runs' cgroups: below this process's own in each tree of version 1, or above it in version 2."""
    top = Path("/sys/fs/cgroup")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = top / controllers / path.lstrip("/")
        for parent in (place / name for place in (own, *own.parents) for name in run_names):
            yield from (folder for folder, _, _ in os.walk(parent))


def _kind(what, name):
    return f"{what} {_NAMES.sub('N', str(name))}"
