"""A kernel's five ZeroMQ sockets, as a connection file describes them. Only signed messages get past this module."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import secrets
from pathlib import Path
from typing import Literal

import msgspec
import zmq
import zmq.asyncio
from msgspec import Struct

from firecell._errors import InvalidRequest
from firecell._messaging.envelopes import MAX_MESSAGE_BYTES, Envelope
from firecell._provisioner.daemon_client import private_folder
from firecell._provisioner.messages import RecentSet

_DELIMITER = b"<IDS|MSG>"
_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "hb": zmq.ROUTER, "iopub": zmq.XPUB}
_REMEMBERED_SIGNATURES = 2**16
# ZeroMQ counts messages and not bytes, so the queues that a guest can fill are short.
_SHORT_QUEUE = 8
_LINGER_MS = 500
_PROMPT_TRIES, _PROMPT_RETRY_S = 100, 0.01


class ConnectionInfo(Struct, frozen=True):
    shell_port: int
    control_port: int
    stdin_port: int
    hb_port: int
    iopub_port: int
    key: str
    ip: str = "127.0.0.1"
    transport: Literal["tcp", "ipc"] = "tcp"
    signature_scheme: str = "hmac-sha256"
    curve_secretkey: str | None = None

    @property
    def digest(self) -> str:
        return self.signature_scheme.removeprefix("hmac-")


def read_connection_file(path: Path, kernels_folder: Path) -> ConnectionInfo:
    try:
        connection_info = msgspec.json.decode(path.read_bytes(), type=ConnectionInfo)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read the connection file {path}: {error}") from None
    if not connection_info.key:
        raise InvalidRequest("the connection file has no key, so anyone on this machine could use the kernel")
    if connection_info.digest not in hashlib.algorithms_guaranteed or connection_info.digest.startswith("shake"):
        raise InvalidRequest(f"the signature scheme {connection_info.signature_scheme!r} is not supported")
    if connection_info.transport == "tcp" and not (connection_info.curve_secretkey or _is_loopback(connection_info.ip)):
        raise InvalidRequest(
            f"without CurveZMQ keys a kernel listens only on loopback, and not on {connection_info.ip}"
        )
    if connection_info.transport == "ipc":
        return msgspec.structs.replace(connection_info, ip=str(kernels_folder / connection_info.ip))
    return connection_info


def _is_loopback(ip: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(ip).is_loopback
    return False


class KernelSockets:
    def __init__(self, connection_info: ConnectionInfo) -> None:
        self.connection_info = connection_info
        self.by_channel: dict[str, zmq.asyncio.Socket] = {}
        self._signatures = RecentSet(_REMEMBERED_SIGNATURES)
        self._links: dict[Path, Path] = {}
        try:
            for channel in _KINDS:
                self._bind(channel)
            self.link_files()
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise InvalidRequest(f"cannot listen where the connection file says: {error}") from None

    def link_files(self) -> None:
        """Link the ipc paths to the sockets, which so keep their peers when a manager deletes the paths to restart."""
        for link, target in self._links.items():
            link.unlink(missing_ok=True)
            link.symlink_to(target)

    async def receive(self, channel: str) -> tuple[list[bytes], Envelope]:
        """Return the next message and its route back. As in any kernel, a badly signed or repeated one is dropped."""
        while True:
            frames = await self.by_channel[channel].recv_multipart()
            split = frames.index(_DELIMITER) if _DELIMITER in frames else len(frames)
            if len(frames) - split >= 6:
                signature, *parts = frames[split + 1 :]
                if hmac.compare_digest(signature, self._sign(parts[:4])) and self._signatures.add(signature):
                    return frames[:split], Envelope.from_parts([channel.encode(), *parts])
            await asyncio.sleep(0)

    async def try_to_send(self, route: list[bytes], envelope: Envelope) -> bool:
        """Send without waiting. Return False if the peer's queue is full, or if it is not connected."""
        try:
            await self.by_channel[envelope.channel].send_multipart(self.frames(route, envelope), zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        return True

    async def prompt(self, route: list[bytes], envelope: Envelope) -> bool:
        """Send an input request, with retries: a client's stdin socket may connect a moment after its shell socket."""
        for _ in range(_PROMPT_TRIES):
            if await self.try_to_send(route, envelope):
                return True
            await asyncio.sleep(_PROMPT_RETRY_S)
        return False

    def frames(self, route: list[bytes], envelope: Envelope) -> list[bytes]:
        parts = envelope.parts[1:]
        return [*route, _DELIMITER, self._sign(parts[:4]), *parts]

    async def echo_heartbeats(self) -> None:
        socket = self.by_channel["hb"]
        while True:
            await socket.send_multipart(await socket.recv_multipart())
            await asyncio.sleep(0)

    def close(self) -> None:
        for socket in self.by_channel.values():
            socket.close(_LINGER_MS)
        for link, target in self._links.items():
            with contextlib.suppress(OSError):
                target.unlink(missing_ok=True)
                if link.readlink() == target:
                    link.unlink()

    def _sign(self, documents: list[bytes]) -> bytes:
        return (
            hmac.digest(self.connection_info.key.encode(), b"".join(documents), self.connection_info.digest)
            .hex()
            .encode()
        )

    def _bind(self, channel: str) -> None:
        connection_info = self.connection_info
        socket = self.by_channel[channel] = zmq.asyncio.Context.instance().socket(_KINDS[channel])
        # Far above what a kernel is given, because ZeroMQ refuses by hanging up, with no reason.
        socket.maxmsgsize = 16 * MAX_MESSAGE_BYTES if channel == "shell" else MAX_MESSAGE_BYTES
        socket.rcvhwm = _SHORT_QUEUE
        if channel in ("iopub", "stdin", "hb"):
            socket.sndhwm = _SHORT_QUEUE
        if channel == "iopub":
            socket.xpub_verboser = socket.xpub_nodrop = 1
        else:
            socket.router_handover = 1
            socket.router_mandatory = int(channel == "stdin")
        if connection_info.curve_secretkey:
            socket.curve_secretkey, socket.curve_server = connection_info.curve_secretkey.encode(), True
        port = getattr(connection_info, f"{channel}_port")
        if connection_info.transport == "tcp":
            socket.ipv6 = ":" in connection_info.ip
            socket.bind(f"tcp://{connection_info.ip}:{port}")
        else:
            target = private_folder() / secrets.token_hex(8)
            self._links[Path(f"{connection_info.ip}-{port}")] = target
            socket.bind(f"ipc://{target}")
