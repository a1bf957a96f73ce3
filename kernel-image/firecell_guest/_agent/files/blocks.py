"""Pieces of files, kept in the host's file store for as long as anything in the agent refers to them."""

import errno
import hashlib
import weakref
from collections.abc import AsyncGenerator, Iterable

from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.file_store import MAX_RANGES, MAX_TRANSFER_BYTES, Range, encode_ranges

BLOCK_BYTES = 2**18

# These take less memory than a record of where they are.
_MAX_INLINE_BYTES = 256
# Space is given out in these units, which bounds the number of a block's ranges.
_UNIT_BYTES = 512
_BATCH_BYTES = MAX_TRANSFER_BYTES // 4
_BATCH_RANGES = MAX_RANGES // 2
# Less than this is soon used again, and is not worth a frame.
_MIN_FREED_BYTES = 2**20
_ENDLESS = 2**62


class StoredBlock:
    __slots__ = ("__weakref__", "_released", "digest", "ranges", "size")

    def __init__(self, digest: bytes, size: int, ranges: tuple[Range, ...], released: list[Range]) -> None:
        self.digest, self.size, self.ranges, self._released = digest, size, ranges, released

    def __len__(self) -> int:
        return self.size

    def release(self) -> None:
        self._released += self.ranges
        self.ranges = ()

    __del__ = release


Block = StoredBlock | bytes


def holds(block: Block, data: bytes) -> bool:
    return block == data if isinstance(block, bytes) else block.digest == _digest(data)


class BlockStore:
    """The record of what the host's file holds. Equal contents are one block, so blocks compare by identity."""

    def __init__(self) -> None:
        self.blocks: weakref.WeakValueDictionary[bytes, StoredBlock] = weakref.WeakValueDictionary()
        # The lowest is last, and is used first.
        self._free: list[Range] = [(0, _ENDLESS)]
        self._released: list[Range] = []
        self._untold_bytes = 0

    def allocate(self, digest: bytes, size: int) -> StoredBlock:
        ranges, needed = [], size + _padding(size)
        while needed:
            offset, room = self._free.pop()
            ranges.append((offset, taken := min(needed, room)))
            if needed < room:
                self._free.append((offset + taken, room - taken))
            needed -= taken
        return StoredBlock(digest, size, tuple(ranges), self._released)

    async def collect(self, stream: FrameStream) -> None:
        """Make the space of dropped blocks free again, and have the host give it back."""
        if not (released := self._released.copy()):
            return
        del self._released[: len(released)]
        self._free = _joined(sorted(self._free + released))[::-1]
        self._untold_bytes += sum(size for _, size in released)
        if self._untold_bytes >= _MIN_FREED_BYTES:
            largest = sorted(self._free, key=lambda one: one[1])[-MAX_RANGES:]
            await stream.write(Kind.EVENT, encode_ranges(largest))
            self._untold_bytes = 0


class BlockWriter:
    """A sender of new blocks. None may be relied on before `commit`."""

    def __init__(self, store: BlockStore, stream: FrameStream) -> None:
        self._store = store
        self._stream = stream
        self._new: dict[bytes, StoredBlock] = {}
        self._ranges: list[Range] = []
        self._data: list[bytes] = []
        self._size = 0

    async def add(self, data: bytes) -> Block:
        if len(data) <= _MAX_INLINE_BYTES:
            return data
        digest = _digest(data)
        if (block := self._store.blocks.get(digest) or self._new.get(digest)) is None:
            block = self._new[digest] = self._store.allocate(digest, len(data))
            self._ranges += block.ranges
            self._data += (data, bytes(_padding(len(data))))
            self._size += len(data) + _padding(len(data))
            if self._size >= _BATCH_BYTES or len(self._ranges) >= _BATCH_RANGES:
                await self._flush()
        return block

    async def commit(self) -> None:
        if self._new:
            await self._flush()
            await self._stream.write(Kind.END)
            await self._stream.read(Kind.END)
            self._store.blocks.update(self._new)
            self._new = {}

    def close(self) -> None:
        """Release what was not committed, which a traceback could hold for long."""
        for block in self._new.values():
            block.release()

    async def _flush(self) -> None:
        if self._data:
            self._stream.expect_bulk()
            await self._stream.write(Kind.DATA, encode_ranges(_joined(self._ranges)), b"".join(self._data))
            self._ranges, self._data, self._size = [], [], 0


async def fetch(blocks: Iterable[Block], stream: FrameStream) -> AsyncGenerator[bytes | memoryview, None]:
    """Yield the bytes of each block. Raises OSError if the host's copy is damaged."""
    batches = _batches(blocks)
    await _ask_for(batches[0], stream)
    for batch, following in zip(batches, [*batches[1:], []], strict=True):
        # The host reads the next batch while this one is used.
        await _ask_for(following, stream)
        is_stored = any(isinstance(block, StoredBlock) for block in batch)
        data = memoryview((await stream.read(Kind.DATA)).parts[0] if is_stored else b"")
        for block in batch:
            if isinstance(block, bytes):
                yield block
            elif _digest(data[: block.size]) == block.digest:
                yield data[: block.size]
                data = data[block.size + _padding(block.size) :]
            else:
                raise OSError(errno.EIO, "the host's copy of a file is damaged")


def _batches(blocks: Iterable[Block]) -> list[list[Block]]:
    batches: list[list[Block]] = [[]]
    size = ranges = 0
    for block in blocks:
        if size >= _BATCH_BYTES or ranges >= _BATCH_RANGES:
            batches.append([])
            size = ranges = 0
        batches[-1].append(block)
        if isinstance(block, StoredBlock):
            size, ranges = size + block.size + _padding(block.size), ranges + len(block.ranges)
    return batches


async def _ask_for(batch: list[Block], stream: FrameStream) -> None:
    if ranges := [one for block in batch if isinstance(block, StoredBlock) for one in block.ranges]:
        await stream.write(Kind.CALL, encode_ranges(_joined(ranges)))


def _joined(ranges: list[Range]) -> list[Range]:
    """Join each range to the one before it, if that ends where it starts."""
    joined = ranges[:1]
    for offset, size in ranges[1:]:
        if sum(joined[-1]) == offset:
            joined[-1] = (joined[-1][0], joined[-1][1] + size)
        else:
            joined.append((offset, size))
    return joined


def _padding(size: int) -> int:
    return -size % _UNIT_BYTES


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()
