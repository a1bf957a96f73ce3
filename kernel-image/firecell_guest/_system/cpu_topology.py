"""The files and variables from which programs learn how many cores a sandbox has."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from firecell_guest._system import linux

CPU_FOLDER = "/sys/devices/system/cpu"

_CPU_INFO = "/proc/cpuinfo"
# `nproc` takes the first for the number of cores.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def write_cpu_folder(folder: str, cores: Collection[int]) -> None:
    """Write what CPU_FOLDER would hold if the machine had only these cores."""
    places = {
        core: (_read(f"cpu{core}/topology/physical_package_id", "0"), _read(f"cpu{core}/topology/core_id", str(core)))
        for core in sorted(cores)
    }
    # Programs size tables by `possible`, and look a core up there by its real number.
    files = {
        "possible": _read("possible", f"0-{max(cores)}"),
        "online": _cpu_list(places),
        "present": _cpu_list(places),
    }
    for core, place in places.items():
        topology = f"cpu{core}/topology"
        os.makedirs(f"{folder}/{topology}")
        files |= {f"{topology}/physical_package_id": place[0], f"{topology}/core_id": place[1]}
        for names, depth in ((("core_siblings", "package_cpus"), 1), (("thread_siblings", "core_cpus"), 2)):
            siblings = [other for other in places if places[other][:depth] == place[:depth]]
            for name in names:
                files |= {f"{topology}/{name}": _cpu_mask(siblings), f"{topology}/{name}_list": _cpu_list(siblings)}
    for name, text in files.items():
        with open(f"{folder}/{name}", "wb", buffering=0) as file:
            file.write(f"{text}\n".encode())


def prepare_view(scratch: str, cores: Collection[int]) -> dict[str, str]:
    """Write the files that show only these cores. Returns each with the place to bind it over."""
    write_cpu_folder(f"{scratch}/cpu", cores)
    kept = (
        part
        for part in Path(_CPU_INFO).read_text().split("\n\n")
        if part.strip() and (not (found := re.match(r"processor\s*: (\d+)", part)) or int(found[1]) in cores)
    )
    Path(scratch, "cpuinfo").write_text("".join(f"{part}\n\n" for part in kept))
    return {f"{scratch}/cpu": CPU_FOLDER, f"{scratch}/cpuinfo": _CPU_INFO}


def show_only(scratch: str, cores: Collection[int]) -> None:
    """Cover the files of /sys and /proc with ones that show only these cores."""
    for source, target in prepare_view(scratch, cores).items():
        linux.bind(source, target)


def cap_thread_variables() -> None:
    """Lower the default numbers of threads to that of this process's cores."""
    count = len(os.sched_getaffinity(0))
    for name in _THREAD_VARIABLES:
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > count:
            os.environ[name] = str(count)


def _read(name: str, default: str) -> str:
    with contextlib.suppress(OSError):
        return Path(CPU_FOLDER, name).read_text().strip()
    return default


def _cpu_list(cores: Iterable[int]) -> str:
    """Format cores as in `0-3,8`."""
    runs: list[list[int]] = []
    for core in cores:
        if runs and runs[-1][1] == core - 1:
            runs[-1][1] = core
        else:
            runs.append([core, core])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _cpu_mask(cores: Iterable[int]) -> str:
    """Format cores as a hexadecimal mask, with a comma after each 32 bits."""
    mask = sum(1 << core for core in cores)
    return ",".join(f"{mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, mask.bit_length(), 32)))
