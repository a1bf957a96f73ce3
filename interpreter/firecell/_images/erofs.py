"""Reading and adjusting an uncompressed EROFS root that mkfs.erofs has just made."""

import mmap
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SUPERBLOCK = 1024
# Offsets in the superblock.
_FEATURES, _BLOCK_BITS, _ROOT_NID, _BLOCK_COUNT, _METADATA_BLOCK = 8, 12, 14, 36, 40
_HAS_CHECKSUM = 1
# Offsets in an inode, and the bits of its first field.
_MODE, _SIZE, _FIRST_BLOCK = 4, 8, 16
_EXTENDED, _INLINE = 1, 2 << 1
_SLOT_BYTES = 32
_ENTRY = struct.Struct("<QHBx")
_FOLDER_TYPE, _LINK_TYPE = 2, 7


class _Inode(NamedTuple):
    offset: int
    is_folder: bool
    # The part of its content that is in blocks, and the rest, which follows the inode.
    body: slice
    tail: slice


class _Image:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.block_bytes = 1 << self.number(_SUPERBLOCK + _BLOCK_BITS, 1)

    def number(self, offset: int, length: int) -> int:
        return int.from_bytes(self.content[offset : offset + length], "little")

    def data_of(self, inode: _Inode) -> bytes:
        return self.content[inode.body] + self.content[inode.tail]

    def walk(self) -> Iterator[tuple[bytes, _Inode, int]]:
        """Yield each folder and link: its path, its inode, and how many entries it has besides `.` and `..`."""
        waiting = [(b"", self.number(_SUPERBLOCK + _ROOT_NID, 2))]
        while waiting:
            path, nid = waiting.pop()
            inode = self._inode(nid)
            entries = [one for one in self._entries(inode) if one[0] not in (b".", b"..")] if inode.is_folder else []
            waiting += [(path + b"/" + name, nid) for name, nid, kind in entries if kind in (_FOLDER_TYPE, _LINK_TYPE)]
            yield path or b"/", inode, len(entries)

    def _inode(self, nid: int) -> _Inode:
        offset = self.number(_SUPERBLOCK + _METADATA_BLOCK, 4) * self.block_bytes + nid * _SLOT_BYTES
        flags = self.number(offset, 2)
        size = self.number(offset + _SIZE, 4)
        inline = size % self.block_bytes if flags & _INLINE else 0
        body = self.number(offset + _FIRST_BLOCK, 4) * self.block_bytes
        # There are no extended attributes between the two.
        tail = offset + _SLOT_BYTES * (2 if flags & _EXTENDED else 1)
        is_folder = stat.S_ISDIR(self.number(offset + _MODE, 2))
        return _Inode(offset, is_folder, slice(body, body + size - inline), slice(tail, tail + inline))

    def _entries(self, folder: _Inode) -> Iterator[tuple[bytes, int, int]]:
        data = self.data_of(folder)
        for start in range(0, len(data), self.block_bytes):
            block = data[start : start + self.block_bytes]
            entries = list(_ENTRY.iter_unpack(block[: _ENTRY.unpack_from(block)[1]]))
            ends = [name_start for _, name_start, _ in entries[1:]] + [len(block)]
            for (nid, name_start, kind), end in zip(entries, ends, strict=True):
                yield block[name_start:end].rstrip(b"\0"), nid, kind


def folder_sizes(path: Path) -> dict[bytes, int]:
    """Return the number of entries in each folder."""
    image = _Image(path)
    with image.content:
        return {name: count for name, inode, count in image.walk() if inode.is_folder}


def move_long_tails(path: Path) -> None:
    """Give blocks of their own to the folders and links that have over half a block of their content inline.

    gVisor before 20260622 refuses a tail that would not fit in one block with its inode. mkfs.erofs 1.8 and later
    write those, and have no option to keep folders from being inline.
    """
    image = _Image(path)
    with image.content, path.open("r+b") as file:

        def put(offset: int, length: int, number: int) -> None:
            file.seek(offset)
            file.write(number.to_bytes(length, "little"))

        end = image.number(_SUPERBLOCK + _BLOCK_COUNT, 4)
        for inode in {one.offset: one for _, one, _ in image.walk()}.values():
            if inode.tail.stop - inode.tail.start > image.block_bytes // 2:
                data = image.data_of(inode)
                put(inode.offset, 2, image.number(inode.offset, 2) & ~_INLINE)
                put(inode.offset + _FIRST_BLOCK, 4, end)
                file.seek(end * image.block_bytes)
                file.write(data + bytes(-len(data) % image.block_bytes))
                end = file.tell() // image.block_bytes
        put(_SUPERBLOCK + _BLOCK_COUNT, 4, end)
        put(_SUPERBLOCK + _FEATURES, 4, image.number(_SUPERBLOCK + _FEATURES, 4) & ~_HAS_CHECKSUM)
