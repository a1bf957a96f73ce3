"""Forking a kernel from the agent, which holds the warm interpreter."""

import gc
import itertools
import os
import secrets
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from firecell_guest._agent.kernels import cold_start
from firecell_guest._agent.limits import ProcessLimits
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._kernel.app import PORTS, run_kernel
from firecell_guest._system import linux
from firecell_guest._system.root_setup import take_roots_variables
from firecell_guest._system.user import UID, become_root

_NICENESS = 5


@dataclass(frozen=True)
class KernelProcess:
    pid: int
    endpoints: dict[str, str]
    key: bytes
    bound_descriptor: int  # reaches its end once the kernel's sockets are bound, or the kernel is dead
    # Past this the kernel's sender waits, so a flood is not buffered in the agent. 0 is no bound.
    queued_messages: int = 8
    is_revived: bool = False


def new_key() -> bytes:
    return secrets.token_hex(32).encode()


def new_address() -> str:
    # An abstract socket needs no disk space, and a cell cannot delete it.
    return f"@firecell-{secrets.token_hex(8)}"


def ipc_endpoints(address: str) -> dict[str, str]:
    return {name: f"ipc://{address}-{port}" for name, port in PORTS.items()}


def spawn_kernel(limits: ProcessLimits, machine: VirtualMachine | None, cwd: str | None = None) -> KernelProcess:
    address, key = new_address(), new_key()
    bound_reader, bound_writer = os.pipe()

    def run() -> None:
        cold_start.start_if_needed(address, key, bound_writer)
        run_kernel(address, key, on_bound=lambda: os.close(bound_writer))

    pid = fork_kernel(run, [(bound_reader, bound_writer)], limits, machine, cwd)
    return KernelProcess(pid, ipc_endpoints(address), key, bound_reader)


def fork_kernel(
    run: Callable[[], None],
    pipes: list[tuple[int, int]],
    limits: ProcessLimits,
    machine: VirtualMachine | None,
    cwd: str | None,
) -> int:
    """Call `run` in a confined child that keeps only the pipes' writing ends. Return its pid."""
    try:
        pid = os.fork()
    except OSError:
        for descriptor in itertools.chain(*pipes):
            os.close(descriptor)
        raise
    if pid:
        for _, writer in pipes:
            os.close(writer)
        return pid
    try:
        confine([writer for _, writer in pipes], limits, machine)
        if cwd:
            os.makedirs(cwd, exist_ok=True)
            os.chdir(cwd)
        run()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def confine(kept: list[int], limits: ProcessLimits, machine: VirtualMachine | None, as_root: bool = False) -> None:
    """Make this fork of the agent fit for the user's code, be that a kernel or a command.

    Root gets no seccomp filter: it could have the agent, which has none, make any call for it.
    """
    # Collecting one of the agent's sockets would close a descriptor number that the kernel has since reused.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    linux.keep_only_descriptors(kept)
    os.setsid()
    if as_root:
        become_root()
        take_roots_variables()
    else:
        # In a virtual machine the agent can return to root, and the kernel must not.
        os.setresuid(UID, UID, UID)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    # When CPU or memory runs out, the agent must be the last to go without.
    os.nice(_NICENESS)
    Path("/proc/self/oom_score_adj").write_text(str(limits.oom_score))
    limits.apply()
    if machine and not as_root:
        machine.confine_kernel()
