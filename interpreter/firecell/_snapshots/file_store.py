"""Keep the earlier contents of a sandbox's files for its agent, which chooses where they go. Nothing is parsed."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from firecell._agent.streams import Reply, decode, only_part
from firecell._backends.base import FileStoringMachine
from firecell._errors import RequestTooLarge, SandboxFailed
from firecell._kernels.instance import Instance
from firecell._snapshots.strategy import translating_disk_errors
from firecell._snapshots.transfer import SILENCE_S, max_stream_bytes
from firecell._util.threads import run_in_thread
from firecell_guest._wire import Frame, FrameStream, Kind, WireError
from firecell_guest._wire.file_store import MAX_TRANSFER_BYTES, Range, decode_ranges, punch_hole

Value = TypeVar("Value")

_LONGEST_S = 900.0
_SMALL_BYTES = 2**16
_FEW_RANGES = 8


async def serve_files(instance: Instance, stream: FrameStream) -> Reply:
    """Serve the agent's use of the machine's file store, and return the reply that ends it.

    Raises DiskFull, RequestTooLarge, SandboxFailed, WireError or OSError. The caller must then close the stream.
    """
    store: _Store | None = None
    try:
        async with asyncio.timeout(_LONGEST_S):
            while True:
                async with asyncio.timeout(SILENCE_S):
                    frame = await stream.read(Kind.REPLY, Kind.DATA, Kind.END, Kind.CALL, Kind.EVENT)
                if frame.kind is Kind.REPLY:
                    return decode(only_part(frame), Reply)
                if store is None:
                    store = _Store(instance)
                    stream.expect_bulk()
                await store.serve(frame, stream)
    except TimeoutError:
        raise SandboxFailed("the sandbox took too long over its files") from None
    finally:
        if store:
            await store.close()


class _Store:
    """A machine's file store, opened for one stream."""

    def __init__(self, instance: Instance) -> None:
        if not isinstance(instance.machine, FileStoringMachine):
            raise WireError("this backend has no file store")
        self._disk_mb = instance.spec.disk_mb
        with translating_disk_errors():
            self._file = instance.machine.open_file_store()
        # The agent relies on nothing past this, until it is told that it is written.
        self._confirmed_bytes = self._size()
        self._job: asyncio.Future[Any] | None = None

    async def serve(self, frame: Frame, stream: FrameStream) -> None:
        if frame.kind is Kind.END:
            self._confirmed_bytes = self._size()
            await stream.write(Kind.END)
        elif frame.kind is Kind.EVENT:
            await self._run(functools.partial(self._free, decode_ranges(only_part(frame))))
        elif frame.kind is Kind.CALL:
            ranges = self._checked(only_part(frame))
            await stream.write(Kind.DATA, await self._run(functools.partial(self._read, ranges), ranges))
        elif len(frame.parts) == 2:
            ranges = self._checked(frame.parts[0])
            if _total(ranges) != len(frame.parts[1]):
                raise WireError("the ranges of a frame do not add up to its size")
            await self._run(functools.partial(self._write, ranges, memoryview(frame.parts[1])), ranges)
        else:
            raise WireError(f"a DATA frame has {len(frame.parts)} parts")

    async def close(self) -> None:
        """Close it, and give back the space of a mark that failed. The disk may be full."""
        if self._job and not self._job.done():
            await asyncio.wait([self._job])
        if self._size() > self._confirmed_bytes:
            await run_in_thread(self._cut_and_close)
        else:
            os.close(self._file)

    async def _run(self, work: Callable[[], Value], ranges: list[Range] | None = None) -> Value:
        """Do all but small work in a thread, since Linux blocks one who outruns the disk."""
        with translating_disk_errors():
            if ranges is not None and len(ranges) <= _FEW_RANGES and _total(ranges) <= _SMALL_BYTES:
                return work()
            self._job = job = run_in_thread(work)
            return await asyncio.shield(job)

    def _checked(self, encoded: bytes) -> list[Range]:
        ranges = decode_ranges(encoded)
        if _total(ranges) > MAX_TRANSFER_BYTES:
            raise WireError("a frame has too many of a file's bytes")
        if any(offset + size > max_stream_bytes(self._disk_mb) for offset, size in ranges):
            raise RequestTooLarge(
                f"the files and their earlier versions are over 3 times {self._disk_mb:,} MiB; delete a checkpoint"
            )
        return ranges

    def _size(self) -> int:
        return os.fstat(self._file).st_size

    def _read(self, ranges: list[Range]) -> bytes:
        return b"".join([os.pread(self._file, size, offset) for offset, size in ranges])

    def _write(self, ranges: list[Range], data: memoryview) -> None:
        for offset, size in ranges:
            done = 0
            while done < size:
                done += os.pwrite(self._file, data[done:size], offset + done)
            data = data[size:]

    def _free(self, ranges: list[Range]) -> None:
        end = self._size()
        for offset, size in ranges:
            if offset + size < end:
                # Where the file system cannot, the space is used again all the same.
                with contextlib.suppress(OSError):
                    punch_hole(self._file, offset, size)
            elif offset < end:
                os.ftruncate(self._file, end := offset)
        self._confirmed_bytes = min(self._confirmed_bytes, end)

    def _cut_and_close(self) -> None:
        try:
            os.ftruncate(self._file, self._confirmed_bytes)
        finally:
            os.close(self._file)


def _total(ranges: list[Range]) -> int:
    return sum(size for _, size in ranges)
