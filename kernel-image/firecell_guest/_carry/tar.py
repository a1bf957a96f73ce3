"""The headers of a pax archive. `tarfile` takes several times as long over a small file as Linux does."""

import functools
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

BLOCK_BYTES = 512
FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER, FIFO = b"0", b"1", b"2", b"5", b"6"

_EXTENSION = b"x"
# Name, numbers (mode, owner, group, size and time), checksum, kind, link's target, and the mark of the format.
_HEADER = struct.Struct("100s48s8sc100s8s247x")
# Name, mode, size, kind and link's target.
_READ_FIELDS = struct.Struct("100s7s17x11s21xc100s255x")
_CHECKSUM_START, _CHECKSUM_END = 148, 156
_ANY_BYTES = "surrogateescape"
_NAME_BYTES = 100
_LARGEST_SIZE = 8**11 - 1


class Member(NamedTuple):
    """`size` is that of the bytes which follow the header, and `records` are pax's."""

    name: str
    kind: bytes
    mode: int
    records: dict[str, str]
    size: int = 0
    target: str = ""


def encode(member: Member, owner: int) -> bytes:
    name, kind, mode, records, size, target = member
    if kind == FOLDER:
        name += "/"
    if len(name) > _NAME_BYTES or not name.isascii():
        records = {**records, "path": name}
    if len(target) > _NAME_BYTES or not target.isascii():
        records = {**records, "linkpath": target}
    if size > _LARGEST_SIZE:
        records, size = {**records, "size": str(size)}, 0
    header = _header(name, mode, owner, size, kind, target)
    if not records:
        return header
    try:
        extension = b"".join([_record(f"{key}={value}".encode()) for key, value in records.items()])
    except UnicodeEncodeError:
        records = {"hdrcharset": "BINARY", **records}
        extension = b"".join([_record(f"{key}={value}".encode(errors=_ANY_BYTES)) for key, value in records.items()])
    return _extension_header(len(extension)) + extension + padding(len(extension)) + header


def decode(read: Callable[[int], bytes]) -> Member | None:
    """Read the next member's headers, or return None at the end of the archive."""
    name, mode, octal_size, kind, target = _READ_FIELDS.unpack(read(BLOCK_BYTES))
    if kind == b"\0":
        return None
    records: dict[str, str] = {}
    if kind == _EXTENSION:
        size = int(octal_size, 8)
        data = read(size + -size % BLOCK_BYTES + BLOCK_BYTES)
        records = _records(data, size)
        name, mode, octal_size, kind, target = _READ_FIELDS.unpack_from(data, -BLOCK_BYTES)
    path = records.get("path") or _to_text(name)
    link = (records.get("linkpath") or _to_text(target)) if target[0] else ""
    size = int(records["size"]) if "size" in records else int(octal_size, 8)
    return Member(path.rstrip("/"), kind, int(mode, 8), records, size, link)


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK_BYTES)


def _header(name: str, mode: int, owner: int, size: int, kind: bytes, target: str) -> bytes:
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, owner, owner, size, 0)
    short_name, short_target = name.encode("ascii", "replace"), target.encode("ascii", "replace")
    block = _HEADER.pack(short_name, numbers, b" " * 8, kind, short_target, b"ustar\x0000")
    # Half of Adler's checksum is the sum of the bytes, modulo a number that no header in ASCII reaches.
    return b"%b%06o\0 %b" % (block[:_CHECKSUM_START], zlib.adler32(block, 0) & 0xFFFF, block[_CHECKSUM_END:])


@functools.lru_cache
def _extension_header(size: int) -> bytes:
    return _header("././@PaxHeader", 0, 0, size, _EXTENSION, "")


def _record(text: bytes) -> bytes:
    """Prefix a record with its length, which counts its own digits."""
    length = len(text) + 2
    return b"%d %b\n" % (length + len(str(length + len(str(length)))), text)


def _records(data: bytes, size: int) -> dict[str, str]:
    records, start = {}, 0
    while start < size:
        space = data.index(b" ", start)
        start += int(data[start:space])
        key, _, value = data[space + 1 : start - 1].decode("utf-8", _ANY_BYTES).partition("=")
        records[key] = value
    return records


def _to_text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", _ANY_BYTES)
