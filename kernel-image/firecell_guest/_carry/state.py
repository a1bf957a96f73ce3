"""The kernel's part in a snapshot. It talks to the host directly, on a stream that the agent hands it."""

import contextlib
import functools
import io
import re
import socket
import sys
from collections.abc import Iterator
from typing import Any

from firecell_guest._carry import interpreter_state, rebuild
from firecell_guest._carry.bulk.rebuild import Unpickler
from firecell_guest._carry.extras import Extras
from firecell_guest._carry.lenient import LenientUnpickler, Omissions
from firecell_guest._carry.records import RecordReader
from firecell_guest._carry.saving.entries import Job
from firecell_guest._carry.saving.passes import send_variables
from firecell_guest._carry.sending import HOST_TIMEOUT_S, describe_error, printable, send_report
from firecell_guest._carry.unpacking import UnpackedArchive
from firecell_guest._interpreter.image_warm_up import WARM_UP_VARIABLES
from firecell_guest._interpreter.randomness import renew_randomness
from firecell_guest._interpreter.startup import START
from firecell_guest._results.quiet import quietly
from firecell_guest._wire.layout import HOME

_BUFFER_BYTES = 2**16
# IPython hides these, but also what a magic such as `%pylab` defines, which cells go on to use.
_SHELL_VARIABLES = re.compile(r"_+|_i+|_i?\d+|_[dio]h|__\w+__|In|Out|exit|get_ipython|open|quit")


def save(shell: Any, request: dict[str, Any]) -> None:
    """Send the variables to the host, and run nothing more until the agent has sent the files."""
    extras = Extras(shell)
    with _ignoring_broken_streams(), _streams(request["address"]) as (agent, host):

        def tell_agent(is_whole: bool) -> None:
            agent.sendall(b"." * is_whole)
            agent.shutdown(socket.SHUT_WR)

        # Before any fork, which reseeds `random`.
        settings, skip = interpreter_state.capture(shell), request["skip"]
        take_variables = functools.partial(_variables, shell, skip)
        bounds = request.get("max_bytes", sys.maxsize), request.get("free_bytes", sys.maxsize // 2)
        send_variables(host, Job(take_variables, settings, extras, skip, *bounds), tell_agent)
        # Tasks on this loop must not run before the agent has the files.
        agent.recv(1)


def load(shell: Any, request: dict[str, Any]) -> None:
    """Restore the files and then the variables that the host sends, and report the outcome.

    It stops at the first that does not load, unless the request `is_lenient`. Then it leaves out and names each.
    """
    with (
        _ignoring_broken_streams(),
        interpreter_state.loading(),
        _streams(request["address"]) as (_, host),
        contextlib.ExitStack() as opened,
    ):
        send_report(host, python=sys.implementation.cache_tag)
        name, losses, omissions = None, [], Omissions(request.get("is_lenient", False))
        try:
            sizes = {HOME: request["home_bytes"], "/": request["rest_bytes"]}
            *sources, variables = map(opened.enter_context, _sources(host, request, len(sizes)))
            parts = zip(sources, sizes.items(), strict=True)
            archives = [UnpackedArchive(source, size, root) for source, (root, size) in parts if size]
            if not request.get("has_variables", True):
                send_report(host)
                return
            if archives and variables.seekable():
                send_report(host, has_unpacked=True)
            unpickler = (LenientUnpickler if omissions.are_allowed else Unpickler)(RecordReader(variables))
            settings, names, *more = unpickler.load()
            # The first release stored no extras.
            early, late = more or ((), ())
            if archives and settings["is_cold"] and not START.is_cold:
                send_report(host, wants_new_kernel=True)
                return
            interpreter_state.restore_before_variables(shell, settings)
            for name in early:
                with omissions.of(name, Exception):
                    unpickler.load()()
            for name in names:
                with omissions.of(name):
                    shell.user_ns[name] = unpickler.load()
            # A pickle may name what a patch replaces, so all are loaded before any is applied.
            restorers = {}
            for name in late:
                with omissions.of(name):
                    restorers[name] = unpickler.load()
            for name, restore in restorers.items():
                try:
                    with omissions.of(name, Exception):
                        restore()
                except Exception as error:
                    # A copy can be refused, but a sandbox that resumes has nothing to go back to.
                    if request["is_copy"]:
                        raise
                    losses.append(printable(f"`{name}` (it does not load again: {describe_error(error)})"))
            name = None
            for deleted in WARM_UP_VARIABLES.difference(names):
                shell.user_ns.pop(deleted, None)
            interpreter_state.restore_after_variables(shell, settings)
            # Imports and variables run code as they load, which may have started a log or a cache afresh.
            if any(archive.changed_files() for archive in archives):
                if not variables.seekable():
                    send_report(host, wants_files_again=True)
                for archive in archives:
                    archive.restore_changed_files()
            if request["is_copy"]:
                renew_randomness()
        except BaseException as error:
            if name is None:
                send_report(host, error=describe_error(error))
            else:
                refused = {**omissions.reasons, printable(name): f"it does not load again: {describe_error(error)}"}
                send_report(host, refused=refused, is_cut_short=True)
        else:
            send_report(host, refused=omissions.reasons, losses=losses)
        finally:
            rebuild.BULK.clear()


def _sources(host: socket.socket, request: dict[str, Any], archives: int) -> list[io.BufferedReader]:
    """Return what each archive, and then the variables, are read from: the stored files, or else the stream."""
    if not request.get("has_descriptors"):
        return [host.makefile("rb")] * (archives + 1)
    _, descriptors, _, _ = socket.recv_fds(host, 1, archives + 1, socket.MSG_CMSG_CLOEXEC)
    files = [open(descriptor, "rb", buffering=_BUFFER_BYTES) for descriptor in descriptors]  # noqa: SIM115
    # Without archives, any file can stand for them.
    return files[:1] * (archives + 1 - len(files)) + files  # type: ignore[return-value]


def _ignoring_broken_streams() -> contextlib.suppress:
    """Ignore a broken stream. The host has then given up, and there is nobody to tell."""
    return contextlib.suppress(OSError, IndexError, KeyboardInterrupt)


@contextlib.contextmanager
def _streams(address: str) -> Iterator[tuple[socket.socket, socket.socket]]:
    with socket.socket(socket.AF_UNIX) as agent, quietly():
        agent.settimeout(None)
        agent.connect(f"\0{address}")
        _, descriptors, _, _ = socket.recv_fds(agent, 1, 1, socket.MSG_CMSG_CLOEXEC)
        with socket.socket(fileno=descriptors[0]) as host:
            host.settimeout(HOST_TIMEOUT_S)
            agent.recv(1)
            yield agent, host


def _variables(shell: Any, skip: list[str]) -> dict[str, object]:
    left_behind = {name: value for name, value in shell.user_ns_hidden.items() if _SHELL_VARIABLES.fullmatch(name)}
    skipped = set(skip)
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if type(name) is str
        and printable(name) not in skipped
        and not (name in left_behind and left_behind[name] is value)
    }
