"""The host's CPU, memory, programs and data directory, as backends need them. /dev/kvm is never opened here."""

import asyncio
import itertools
import math
import os
import platform
import secrets
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

_ELSEWHERE = "set FIRECELL_DATA_DIR elsewhere"
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "model name", "stepping", "microcode", "flags")
_NEXT_CORE = itertools.count(secrets.randbelow(2**16))


def cpu() -> dict[str, str]:
    """Return the fields of the first core's /proc/cpuinfo that a snapshot depends on."""
    fields = {}
    with open("/proc/cpuinfo") as lines:
        while line := lines.readline().strip():
            name, _, value = map(str.strip, line.partition(":"))
            if name in _CPU_FIELDS:
                fields[name] = value
    return fields


def pick_cores(cpus: float) -> list[int]:
    """Choose cores for a sandbox. They are given out in turn, so that sandboxes spread evenly."""
    cores = sorted(os.sched_getaffinity(0))
    return [cores[next(_NEXT_CORE) % len(cores)] for _ in range(min(len(cores), math.ceil(cpus)))]


def memory_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20


def why_not_x86() -> str | None:
    return None if platform.machine() == "x86_64" else f"its image is for x86-64, and this is {platform.machine()}"


def why_no_kvm() -> str | None:
    if reason := why_not_x86():
        return reason
    # A software KVM, such as PVM, has the device without the flag, and cannot boot a stock kernel.
    if {"vmx", "svm"}.isdisjoint(cpu().get("flags", "").split()):
        return (
            "this CPU offers no hardware virtualisation (no vmx or svm flag); turn it on in the firmware, "
            "or use a bare-metal host or a VM with nested virtualisation"
        )
    if not Path("/dev/kvm").is_char_device():
        return "there is no /dev/kvm; load it with `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`"
    return None


def why_no_jails(folder: Path) -> str | None:
    if os.statvfs(folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
        return f"the jailer cannot work in {folder}, which is mounted nodev or noexec; {_ELSEWHERE}"
    return None


def why_not_private(folder: Path) -> str | None:
    """Say who but root can change the path to `folder`. The jailer is run from it, and trusts the whole path."""
    for step in (folder.resolve(), *folder.resolve().parents):
        status = step.stat()
        writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
        is_shared_safely = status.st_mode & stat.S_ISVTX and step != folder.resolve()
        if status.st_uid or (status.st_mode & writers and not is_shared_safely):
            return f"the jailer cannot work in {folder}, as users other than root can change {step}; {_ELSEWHERE}"
    return None


async def run_tool(command: Sequence[str | Path], search_path: str) -> tuple[bool, str]:
    """Run a program of the host's, and kill it on cancellation. Return whether it failed, and its standard error."""
    process = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env={"PATH": search_path}
    )
    try:
        _, output = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return bool(process.returncode), output.decode(errors="replace")
