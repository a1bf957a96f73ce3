"""The shim, which holds the machines that an owner wants kept, from its end until another takes over or they expire."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from firecell_guest._supervisor import orphans
from firecell_guest._supervisor.frozen import FrozenWatch
from firecell_guest._supervisor.rescue import Rescue
from firecell_guest._system import linux
from firecell_guest._wire import handover

# The wall clock can be set, and a start that was under way as the owner left can add an orphan.
_POLL_S = 5.0
_CALLER_TIMEOUT_S = 30.0


class _KeptMachine(NamedTuple):
    handles: list[int]
    notes: object
    deadline: float | None
    rescue: dict[str, Any] | None
    frozen: FrozenWatch | None


class Shim:
    def __init__(self, channel: socket.socket, owner: int, supervisor_pid: int, plan: dict[str, Any]) -> None:
        self._channel = channel
        self._owner: int | None = owner
        self._supervisor_pid = supervisor_pid
        self._run_dir = Path(plan["run_dir"])
        self._cgroups = list(map(Path, plan["cgroups"]))
        self._kept: dict[str, _KeptMachine] = {}
        self._rescues: dict[str, Rescue] = {}
        self._machine_folders: set[Path] = set()
        self._listener: socket.socket | None = None
        self._first_owner_has_left = False

    def watch(self) -> None:
        """Serve one owner after another, and return when it is time to end every machine."""
        supervisor = linux.pidfd_open(self._supervisor_pid)
        while (self._kept or not self._first_owner_has_left) and not _ready([supervisor], 0):
            watched = [supervisor, *(kept.handles[0] for kept in self._kept.values())]
            if self._owner is None:
                self._wait_unowned(watched)
            else:
                self._wait_owned(self._owner, watched)
            self._forget_ended()

    def _wait_owned(self, owner: int, watched: list[int]) -> None:
        # Its pidfd and not the channel's end, because a fork of the owner may hold the channel too.
        has_left = owner in _ready([owner, self._channel.fileno(), *watched], None)
        while _ready([self._channel.fileno()], 0):
            packet, handles = handover.receive(self._channel)
            if packet.get("do") != "keep":
                has_left = True
                break
            self._keep(packet, handles)
        if has_left:
            self._first_owner_has_left = True
            self._forget_ended()
            if self._kept:
                self._sweep()
                with self._channel, contextlib.suppress(OSError):
                    handover.send(self._channel, {"stays": True})
                os.close(owner)
                self._owner = None

    def _wait_unowned(self, watched: list[int]) -> None:
        assert self._listener
        wait_s = _POLL_S
        for place, kept in self._kept.items():
            if kept.frozen and kept.frozen.keeps_running(kept.handles[1]):
                orphans.kill(kept.handles[0])
            elif kept.deadline is not None and (left_s := kept.deadline - time.time()) > 0:
                wait_s = min(wait_s, left_s)
            elif kept.deadline is not None and self._has_nothing_to_save(place, kept):
                orphans.kill(kept.handles[0])
                # A gateway must not be handed one that is dying, or it would pass over the saved files.
                _ready([kept.handles[0]], _POLL_S if kept.rescue else 0)
        ready = _ready([self._listener.fileno(), *watched], wait_s)
        self._forget_ended()
        if self._kept:
            self._sweep()
            if self._listener.fileno() in ready:
                self._hand_over(self._listener.accept()[0])

    def _has_nothing_to_save(self, place: str, kept: _KeptMachine) -> bool:
        """Start saving the machine's files, if they are to be saved. Return whether it may now be killed."""
        if kept.rescue and place not in self._rescues:
            self._rescues[place] = Rescue(kept.rescue, self._run_dir / place, kept.handles)
            self._rescues[place].start()
        return not kept.rescue or self._rescues[place].is_over

    def _keep(self, packet: dict[str, Any], handles: list[int]) -> None:
        """Take a machine's handles or its new deadline. One that cannot be kept ends, alone, with its owner."""
        try:
            self._listener = self._listener or _listen(self._run_dir)
        except OSError:
            _close(handles)
            return
        rescue, frozen = packet.get("rescue"), FrozenWatch() if packet.get("is_frozen") else None
        if earlier := self._kept.get(packet["place"]):
            _close(handles)
            self._kept[packet["place"]] = earlier._replace(deadline=packet["deadline"], rescue=rescue, frozen=frozen)
        elif packet.get("is_cut"):
            _close(handles)
        else:
            self._kept[packet["place"]] = _KeptMachine(handles, packet["notes"], packet["deadline"], rescue, frozen)
            self._machine_folders.add((self._run_dir / packet["place"]).parent)

    def _hand_over(self, caller: socket.socket) -> None:
        """Send a caller the machines, and make it the owner if it asks."""
        caller.settimeout(_CALLER_TIMEOUT_S)
        with contextlib.suppress(OSError, ValueError):
            handover.send(caller, {"version": handover.VERSION, "machines": len(self._kept)})
            for place, kept in self._kept.items():
                handover.send(caller, {"place": place, "notes": kept.notes}, kept.handles)
            packet, descriptors = handover.receive(caller)
            if packet.get("do") == "own" and descriptors:
                self._channel, self._owner = caller, descriptors[0]
                while self._rescues:
                    self._rescues.popitem()[1].close()
                return
        caller.close()

    def _forget_ended(self) -> None:
        ended = _ready([kept.handles[0] for kept in self._kept.values()], 0)
        for place in [place for place, kept in self._kept.items() if kept.handles[0] in ended]:
            _close(self._kept.pop(place).handles)
            if rescue := self._rescues.pop(place, None):
                rescue.close()

    def _sweep(self) -> None:
        orphans.end_processes(self._supervisor_pid, [handle for kept in self._kept.values() for handle in kept.handles])
        orphans.remove_machine_folders(self._machine_folders, {self._run_dir / place for place in self._kept})
        orphans.remove_empty_cgroups(group for parent in self._cgroups for group in parent.glob("*/"))


def _listen(run_dir: Path) -> socket.socket:
    """Listen for the next owner in a folder closed to other users, by a descriptor so the address fits 107 bytes."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    folder = os.open(run_dir, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{folder}/{handover.SOCKET}")
    finally:
        os.close(folder)
    listener.listen()
    return listener


def _ready(descriptors: Iterable[int], timeout_s: float | None) -> set[int]:
    watch = select.poll()
    for descriptor in descriptors:
        watch.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in watch.poll(None if timeout_s is None else timeout_s * 1000)}


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
