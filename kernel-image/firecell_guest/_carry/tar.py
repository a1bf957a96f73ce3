"""The headers of a pax archive. `tarfile` takes several times as long over a small file as Linux does."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK_BYTES = 512
FILE, HARD_LINK, SYMBOLIC_LINK, FOLDER, FIFO = b"0", b"1", b"2", b"5", b"6"

_EXTENSION = b"x"
# Name, mode, owner, group, size, time, checksum, kind, link's target, and the mark of the format.
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s247x")
_CHECKSUM = slice(148, 156)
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
    name, target = member.name + "/" * (member.kind == FOLDER), member.target
    records = dict(member.records)
    for key, text in (("path", name), ("linkpath", target)):
        if len(text) > _NAME_BYTES or not text.isascii():
            records[key] = text
    if member.size > _LARGEST_SIZE:
        records["size"] = str(member.size)
    size = 0 if "size" in records else member.size
    header = _header(name, member.mode, owner, size, member.kind, target)
    if not records:
        return header
    try:
        extension = b"".join(_record(f"{key}={value}".encode()) for key, value in records.items())
    except UnicodeEncodeError:
        records = {"hdrcharset": "BINARY", **records}
        extension = b"".join(_record(_to_bytes(f"{key}={value}")) for key, value in records.items())
    return (
        _header("././@PaxHeader", 0, 0, len(extension), _EXTENSION, "") + extension + padding(len(extension)) + header
    )


def decode(read: Callable[[int], bytes]) -> Member | None:
    """Read the next member's headers, or return None at the end of the archive."""
    records: dict[str, str] = {}
    while True:
        name, mode, _, _, octal_size, _, _, kind, target, _ = _HEADER.unpack(read(BLOCK_BYTES))
        if kind == b"\0":
            return None
        size = int(octal_size[:-1], 8)
        if kind != _EXTENSION:
            break
        records.update(_records(read(size + -size % BLOCK_BYTES)[:size]))
    path = records.get("path") or _to_text(name.rstrip(b"\0"))
    link = records.get("linkpath") or _to_text(target.rstrip(b"\0"))
    return Member(path.rstrip("/"), kind, int(mode[:-1], 8), records, int(records.get("size", size)), link)


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK_BYTES)


def _header(name: str, mode: int, owner: int, size: int, kind: bytes, target: str) -> bytes:
    numbers = b"%07o" % mode, b"%07o" % owner, b"%07o" % owner, b"%011o" % size, b"0" * 11
    short_name, short_target = name.encode("ascii", "replace"), target.encode("ascii", "replace")
    block = _HEADER.pack(short_name, *numbers, b" " * 8, kind, short_target, b"ustar\x0000")
    return b"%b%06o\0 %b" % (block[: _CHECKSUM.start], sum(block.translate(None, b"\0")), block[_CHECKSUM.stop :])


def _record(text: bytes) -> bytes:
    """Prefix a record with its length, which counts its own digits."""
    length = len(text) + 2
    return b"%d %b\n" % (length + len(str(length + len(str(length)))), text)


def _records(data: bytes) -> Iterator[tuple[str, str]]:
    start = 0
    while start < len(data):
        space = data.index(b" ", start)
        start += int(data[start:space])
        key, _, value = _to_text(data[space + 1 : start - 1]).partition("=")
        yield key, value


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
