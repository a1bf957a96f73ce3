"""The owner's connection to a shim, through which machines can outlive their owner and pass to the next."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firecell._backends.supervision import orphans
from firecell._backends.supervision.packets import readable
from firecell._backends.supervision.pidfds import open_process, stop_process
from firecell._errors import BackendUnavailable
from firecell_guest._wire.handover import SOCKET, VERSION, receive, send

_SHIM_TIMEOUT_S = 60.0


class ShimConnection:
    def __init__(self, run_dir: Path, connection: socket.socket) -> None:
        self.run_dir = run_dir
        self._connection = connection

    def keep(
        self, handover: "Handover", deadline: float | None, rescue: dict[str, object] | None, is_frozen: bool
    ) -> None:
        packet = {"do": "keep", "place": handover.relative_path, "notes": handover.notes, "deadline": deadline}
        if is_frozen:
            packet["is_frozen"] = True
        if rescue:
            packet["rescue"] = {**rescue, "door": handover.agent_address}
        # Without its shim the machine is dead, which its relay will tell.
        with contextlib.suppress(ConnectionError):
            if self._is_open:
                send(self._connection, packet, handover.handles)

    async def close_when_ended(self) -> None:
        """Close the connection when an earlier owner's shim ends with its last machine. It sends nothing else."""
        await readable(self._connection.fileno())
        self._connection.close()

    async def detach(self) -> bool:
        """End every machine that is not kept. Return True if the shim stays, or False once it has cleaned up."""
        if not self._is_open:
            return False
        with self._connection:
            with contextlib.suppress(ConnectionError):
                send(self._connection, {"do": "leave"})
            await readable(self._connection.fileno())
            return bool(receive(self._connection)[0])

    @property
    def _is_open(self) -> bool:
        return self._connection.fileno() >= 0


@dataclass(frozen=True)
class Handover:
    """All that another owner needs to take over a running machine.

    `relative_path` is the machine's socket or folder, from the run folder, in a subfolder that holds only such paths.
    The first of `handles` is a pidfd: the machine lives while that process does, and is ended by killing it. Any other
    process that the machine needs, and that is not below that one, must have a pidfd among them too. `notes` are JSON,
    and may be read by a later firecell.

    `agent_address` tells the shim how to reach the agent, if `relative_path` is not its socket: `{"datagrams": NAME}`
    in that folder takes streams, or `{"vsock": PORT}` is behind the last handle.
    """

    shim: ShimConnection
    relative_path: str
    handles: list[int]
    notes: dict[str, Any]
    agent_address: dict[str, object] | None = None

    @property
    def path(self) -> Path:
        return self.shim.run_dir / self.relative_path

    @property
    def key(self) -> str:
        """A name that tells this machine from every other of the data directory."""
        return f"{self.shim.run_dir.name}/{self.relative_path}"

    def keep(self, deadline: float | None, rescue: dict[str, object] | None = None, is_frozen: bool = False) -> None:
        """Let the machine outlive this process, until a time in seconds since 1970. `rescue` then saves its files.

        One that `is_frozen` has its /proc as the second handle, and is killed if it runs on.
        """
        self.shim.keep(self, deadline, rescue, is_frozen)

    async def discard(self) -> None:
        """Kill and remove a machine that was handed over and that no backend has taken."""
        await stop_process(self.handles)
        orphans.remove_machine(self.shim.run_dir, self.path)


def take_over(data_dir: Path) -> tuple[list[ShimConnection], list[Handover]]:
    """Become the owner of all that earlier gateways left running. The caller must be this directory's only gateway."""
    shims, handovers = [], []
    for path in sorted(data_dir.resolve().glob(f"run/*/{SOCKET}")):
        # A shim ends with its last machine, which can be at any moment.
        with contextlib.suppress(ConnectionError, FileNotFoundError):
            shim, machines = _connect_to_shim(path.parent)
            shims.append(shim)
            handovers += machines
    return shims, handovers


def _connect_to_shim(run_dir: Path) -> tuple[ShimConnection, list[Handover]]:
    with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_owned:
        connection = unless_owned.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(_SHIM_TIMEOUT_S)
        always.callback(os.close, folder := os.open(run_dir, os.O_PATH))
        always.callback(os.close, owner := open_process(os.getpid()))
        connection.connect(f"/proc/self/fd/{folder}/{SOCKET}")

        def receive_packet() -> tuple[dict[str, Any], list[int]]:
            try:
                packet, handles = receive(connection)
            except TimeoutError:
                raise BackendUnavailable(f"the shim of the sandboxes in {run_dir} does not answer") from None
            for handle in handles:
                unless_owned.callback(os.close, handle)
            if not packet:
                raise ConnectionResetError("the shim has ended")
            if packet.get("is_cut"):
                raise BackendUnavailable(f"too few open files are allowed for the sandboxes that run in {run_dir}")
            return packet, handles

        greeting, _ = receive_packet()
        if greeting["version"] > VERSION:
            raise BackendUnavailable(
                f"the sandboxes in {run_dir} were left running by a later firecell: their shim speaks version "
                f"{greeting['version']}, and this one knows up to {VERSION}. Start that firecell again."
            )
        shim = ShimConnection(run_dir, connection)
        packets = [receive_packet() for _ in range(greeting["machines"])]
        send(connection, {"do": "own"}, [owner])
        connection.settimeout(None)
        unless_owned.pop_all()
        return shim, [Handover(shim, packet["place"], handles, packet["notes"]) for packet, handles in packets]
