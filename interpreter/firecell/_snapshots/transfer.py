"""Copy a guest's files and pickled variables into a folder, and out of it into another guest. Nothing is parsed."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct

from firecell._agent.client import encode_request
from firecell._agent.protocol import LoadState, SaveState
from firecell._agent.streams import decode
from firecell._backends.base import CarryingMachine
from firecell._errors import RequestTooLarge, SandboxFailed, SnapshotUnusable
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import Kernel
from firecell._models.machines import MachineSpec
from firecell._snapshots.splicing import Splicer
from firecell_guest._wire import WireError
from firecell_guest._wire.chunks import (
    HEADER,
    HOME_ARCHIVE,
    LOAD_REQUEST,
    REST_ARCHIVE,
    SAVE_REQUEST,
    ChunkKind,
    enlarge_send_buffer,
)

VARIABLES = "variables.bin"
SILENCE_S = 60.0

# In the order in which a kernel loads them.
_FILE_NAMES = {ChunkKind.HOME: HOME_ARCHIVE, ChunkKind.REST: REST_ARCHIVE, ChunkKind.VARIABLES: VARIABLES}
_LONGEST_S = 900.0
_SEND_BYTES = 2**24
_MAX_REPORT_BYTES = 2**22
# A smaller snapshot is sent sooner than its folder is first mounted.
_LEAST_SHARED_BYTES = 2**22
# An archive has headers, and a pickle can spell out what memory shares.
_BYTES_PER_BYTE_OF_LIMIT = 3
_SPARE_BYTES = 2**24
# A kernel refuses the variable that would take it past this share of the bound. The rest is for small chunks.
_GUESTS_SHARE = 0.9
# With less memory free, frozen copies that are also stored whole make way for a save.
_WANTED_FREE_SHARE = 0.25
_MAX_STARTS = 3
# Even an empty chunk counts, so that no stream is endless.
_LEAST_CHARGE_BYTES = 2**15
# The host's disk is asked for room for this much at a time.
_CHECKED_BYTES = 2**24

_CheckRoom = Callable[[int], None]
_Text = Annotated[str, Meta(max_length=400)]


class TransferReport(Struct):
    """`refused` has the reason for each variable that cannot be carried, and `losses` a phrase for each other thing."""

    refused: Annotated[dict[_Text, _Text], Meta(max_length=1001)] = {}
    losses: Annotated[list[_Text], Meta(max_length=1001)] = []
    error: _Text | None = None
    is_plain: bool = False
    # A load stopped at the last variable in `refused`, and the kernel is of no use.
    is_cut_short: bool = False
    # A save drops the variables that it has sent, and sends them anew.
    starts_again: bool = False
    # A load has written the files, and goes on to the variables.
    has_unpacked: bool = False
    wants_files_again: bool = False
    # The files are in place, and among them are packages that replace those which the kernel started with.
    wants_new_kernel: bool = False
    python: Annotated[str, Meta(max_length=40)] = ""


def most_s(spec: MachineSpec) -> float:
    """Return how long a machine may take to send or load its state."""
    return spec.copying_s(_LONGEST_S)


def max_stream_bytes(limit_mb: int) -> int:
    return _BYTES_PER_BYTE_OF_LIMIT * limit_mb * 2**20 + _SPARE_BYTES


async def save(kernel: Kernel, folder: Path, skip: Collection[str], has_files: bool = True) -> TransferReport:
    """Save a kernel's variables, and the sandbox's files. The folder is of no use if the report refuses a variable."""
    spec, machine = kernel.instance.spec, kernel.instance.machine
    content = {"skip": list(skip), "max_bytes": int(_GUESTS_SHARE * max_stream_bytes(spec.memory_mb))}
    if isinstance(machine, CarryingMachine):
        is_short = (free_bytes := await machine.free_bytes()) < _WANTED_FREE_SHARE * spec.memory_mb * 2**20
        if is_short and await kernel.instance.main.relay.forget_dispensable():
            free_bytes = await machine.free_bytes()
        content["free_bytes"] = free_bytes
    async with _kernel_stream(kernel, SaveState(_new_address(), has_files), SAVE_REQUEST, **content) as stream:
        for _ in range(_MAX_STARTS):
            if not (report := await stream.store(folder, [ChunkKind.VARIABLES], spec.memory_mb)).starts_again:
                break
        else:
            raise WireError("it starts again without end")
        # A saver that was killed for memory is not the cause of whatever happens to the kernel next.
        kernel.count_memory_kills()
        if has_files and not report.refused:
            await stream.store(folder, [ChunkKind.HOME, ChunkKind.REST], spec.disk_mb)
        return report


async def save_home(instance: Instance, folder: Path, check_room: _CheckRoom) -> None:
    async with _agent_stream(instance, SaveState()) as stream:
        await stream.store(folder, [ChunkKind.HOME], instance.spec.disk_mb, check_room)


async def save_files(instance: Instance, folder: Path, skips_unreadable: bool, check_room: _CheckRoom) -> bool:
    """Save the writable folders, without the kernel. Return False if an older agent sent only the home."""
    async with _agent_stream(instance, SaveState(is_whole=True, is_lenient=skips_unreadable)) as stream:
        await stream.store(folder, [ChunkKind.HOME, ChunkKind.REST], instance.spec.disk_mb, check_room)
    return (folder / REST_ARCHIVE).stat().st_size > 0


async def end_processes(instance: Instance) -> None:
    """End all of the user's processes. The agent does that before a save, which is then abandoned."""
    async with _agent_stream(instance, SaveState(ends_processes=True)) as stream:
        await stream.read(HEADER.size)


async def load_files(kernel: Kernel, folder: Path) -> None:
    with (folder / HOME_ARCHIVE).open("rb") as home, (folder / REST_ARCHIVE).open("rb") as rest:
        sizes = {"home_bytes": os.fstat(home.fileno()).st_size, "rest_bytes": os.fstat(rest.fileno()).st_size}
        async with _kernel_stream(
            kernel, LoadState(_new_address()), LOAD_REQUEST, has_variables=False, **sizes
        ) as stream:
            await stream.report()
            await stream.send([home, rest])
            await stream.report()


async def load(
    kernel: Kernel, folder: Path, python: str, is_copy: bool, has_files: bool = True, is_lenient: bool = False
) -> TransferReport:
    with contextlib.ExitStack() as opened:
        names = _FILE_NAMES.values() if has_files else [VARIABLES]
        files = [opened.enter_context((folder / name).open("rb")) for name in names]
        home_bytes, rest_bytes = [os.fstat(file.fileno()).st_size for file in files[:-1]] or (0, 0)
        content = {"is_copy": is_copy, "is_lenient": is_lenient, "home_bytes": home_bytes, "rest_bytes": rest_bytes}
        descriptors = await _open_for_guest(kernel.instance, [folder / name for name in names], opened)
        content["has_descriptors"] = bool(descriptors)
        async with _kernel_stream(kernel, LoadState(_new_address(), has_files), LOAD_REQUEST, **content) as stream:
            # Functions are stored as bytecode, which would crash another version.
            if (own := (await stream.report()).python) != python:
                raise SnapshotUnusable(f"the snapshot was made by {python}, and sandboxes now run {own}")
            if descriptors:
                stream.send_descriptors(descriptors)
                if not (report := await stream.report()).has_unpacked:
                    return report
                # The agent's first look at many files is slow, so it takes that while the variables load.
                await kernel.relay.list_changes()
                return await stream.report()
            await stream.send(files)
            if not (report := await stream.report()).wants_files_again:
                return report
            await stream.send(files[:2])
            return await stream.report()


async def _open_for_guest(instance: Instance, paths: list[Path], opened: contextlib.ExitStack) -> list[int]:
    """Open a snapshot's files for a kernel, which then reads them itself and maps its arrays. Return all or none."""
    machine, descriptors = instance.machine, []
    if sum(path.stat().st_size for path in paths) >= _LEAST_SHARED_BYTES and isinstance(machine, CarryingMachine):
        for path in paths:
            if (descriptor := await machine.open_for_guest(path)) is None:
                return []
            opened.callback(os.close, descriptor)
            descriptors.append(descriptor)
    return descriptors


def _new_address() -> str:
    return f"firecell-{secrets.token_hex(8)}"


@contextlib.asynccontextmanager
async def _kernel_stream(
    kernel: Kernel, request: SaveState | LoadState, message_type: str, **content: object
) -> AsyncIterator["_ChunkStream"]:
    """Open a stream whose descriptor the agent passes to the kernel, so that no third process copies the bytes."""
    async with _agent_stream(kernel.instance, request, on_timeout=kernel.send_interrupt) as stream:
        await stream.expect(ChunkKind.READY, 0)
        kernel.send_request(message_type, {"address": request.address, **content})
        yield stream


@contextlib.asynccontextmanager
async def _agent_stream(
    instance: Instance, request: SaveState | LoadState, on_timeout: Callable[[], None] = lambda: None
) -> AsyncIterator["_ChunkStream"]:
    verb = request.__struct_config__.tag
    try:
        async with asyncio.timeout(most_s(instance.spec)):
            with await instance.agent.dial(request) as connection:
                connection.setblocking(False)
                enlarge_send_buffer(connection)
                await asyncio.get_running_loop().sock_sendall(connection, encode_request(request))
                yield _ChunkStream(connection)
    except TimeoutError:
        on_timeout()
        raise SandboxFailed(f"the sandbox took too long to {verb} its state, and was interrupted") from None
    except (ConnectionError, WireError) as error:
        raise SandboxFailed(f"the sandbox did not {verb} its state: {error}") from None


class _ChunkStream:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    async def store(
        self, folder: Path, parts: list[ChunkKind], limit_mb: int, check_room: _CheckRoom | None = None
    ) -> TransferReport:
        """Write the chunks of these kinds to their files, up to the next report."""
        room, checked = max_stream_bytes(limit_mb), 0

        def charge(size: int) -> None:
            nonlocal room, checked
            if (room := room - max(size, _LEAST_CHARGE_BYTES)) < 0:
                raise RequestTooLarge(f"the snapshot is over {_BYTES_PER_BYTE_OF_LIMIT} times {limit_mb:,} MiB")
            if check_room and (checked := checked - size) < 0:
                check_room(size + (checked := _CHECKED_BYTES))

        with contextlib.ExitStack() as opened:
            files = {int(one): opened.enter_context((folder / _FILE_NAMES[one]).open("wb")).fileno() for one in parts}
            splicer = opened.enter_context(contextlib.closing(Splicer(self._connection, files, charge)))
            return await self._read_report(*await splicer.run(SILENCE_S))

    async def send(self, files: Iterable[BinaryIO]) -> None:
        # A guest that hangs up early has said why.
        with contextlib.suppress(ConnectionError):
            for file in files:
                size = os.fstat(file.fileno()).st_size
                for start in range(0, size, _SEND_BYTES):
                    async with asyncio.timeout(SILENCE_S):
                        await self._loop.sock_sendfile(self._connection, file, start, min(_SEND_BYTES, size - start))

    def send_descriptors(self, descriptors: list[int]) -> None:
        socket.send_fds(self._connection, [b"."], descriptors)

    async def expect(self, part: ChunkKind, size: int) -> None:
        if HEADER.unpack(await self.read(HEADER.size)) != (part, size):
            raise WireError("a chunk is out of place")

    async def report(self) -> TransferReport:
        return await self._read_report(*HEADER.unpack(await self.read(HEADER.size)))

    async def _read_report(self, part: int, size: int) -> TransferReport:
        if part != ChunkKind.REPORT or size > _MAX_REPORT_BYTES:
            raise WireError("a chunk is out of place")
        report = decode(await self.read(size), TransferReport)
        if report.error is not None:
            raise WireError(report.error)
        return report

    async def read(self, size: int) -> bytes:
        room = whole = memoryview(bytearray(size))
        while room:
            room = room[await self._read_into(room) :]
        return bytes(whole)

    async def _read_into(self, room: memoryview) -> int:
        # A read that need not wait does not yield, and other sandboxes have requests too.
        await asyncio.sleep(0)
        async with asyncio.timeout(SILENCE_S):
            count = await self._loop.sock_recv_into(self._connection, room)
        if not count:
            raise ConnectionResetError("it hung up")
        return count
