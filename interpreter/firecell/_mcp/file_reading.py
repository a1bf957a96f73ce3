"""Read part of a file, for a model. No more of it is fetched than the answer needs."""

import base64
import codecs
import contextlib
from collections.abc import AsyncIterator

from firecell._errors import InvalidRequest
from firecell._mcp.replies import MAX_PICTURE_BYTES, ToolReply, picture, picture_type
from firecell._models.files import ListQuery
from firecell._models.paths import relative_folder, relative_path
from firecell._models.text.fitting import fit_lines, notice
from firecell._sdk.drivers import SandboxDriver

_HEAD_BYTES = 4096
_NOTICE_CHARS = 200


async def read(driver: SandboxDriver, path: str, offset: int, as_base64: bool, max_chars: int) -> ToolReply:
    """Read a file from `offset` on, or list a folder. It runs on the SDK's loop."""
    try:
        async with contextlib.aclosing(driver.files.read(relative_path(path))) as chunks:
            room = max_chars - _NOTICE_CHARS
            return await (_bytes(chunks, offset, room // 4 * 3) if as_base64 else _content(chunks, offset, room))
    except InvalidRequest as refusal:
        try:
            return await _listing(driver, relative_folder(path), offset, max_chars)
        except InvalidRequest:
            raise refusal from None


async def _listing(driver: SandboxDriver, folder: str, offset: int, max_chars: int) -> ToolReply:
    listing = await driver.files.list(folder, ListQuery())
    ends = {"folder": "/", "link": " (a link)"}
    lines = [f"{one.path}{ends.get(one.type, f' ({one.size:,} bytes)')}" for one in listing.entries[offset:]]
    more = f"\n{notice('the folder has more entries than can be listed here')}" if listing.next else ""
    return ToolReply(fit_lines(lines or ["(no entries)"], max_chars - len(more), "entries") + more)


async def _bytes(chunks: AsyncIterator[bytes], offset: int, count: int) -> ToolReply:
    kept, seen = b"", 0
    async for chunk in chunks:
        kept += chunk[max(offset - seen, 0) :]
        seen += len(chunk)
        if len(kept) > count:
            break
    return ToolReply(
        base64.b64encode(kept[:count]).decode() + _continuation_notice(offset + count if len(kept) > count else None)
    )


async def _content(chunks: AsyncIterator[bytes], offset: int, count: int) -> ToolReply:
    head = await _extended(b"", chunks, _HEAD_BYTES)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in head[:_HEAD_BYTES] and not is_utf16:
        if not (mime := picture_type(head)):
            raise InvalidRequest("this file is not text; look at it with run_code, or ask for the encoding base64")
        if not (shown := picture(await _extended(head, chunks, MAX_PICTURE_BYTES))):
            raise InvalidRequest("this picture is too large to show; make a smaller copy with run_code")
        return ToolReply(f"A picture ({mime})", pictures=[shown])
    decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")("replace")
    kept, seen = "", 0
    chunk: bytes | None = head
    while True:
        text = decoder.decode(chunk or b"", final=chunk is None)
        kept += text[max(offset - seen, 0) :]
        seen += len(text)
        if chunk is None or len(kept) > count:
            break
        chunk = await anext(chunks, None)
    if not kept:
        return ToolReply(notice(f"the file ends after {seen:,} characters" if seen else "the file is empty"))
    damage = f"\n{notice('bytes that are not UTF-8 are shown as U+FFFD')}" if "\ufffd" in kept[:count] else ""
    return ToolReply(kept[:count] + damage + _continuation_notice(offset + count if len(kept) > count else None))


async def _extended(start: bytes, chunks: AsyncIterator[bytes], past_bytes: int) -> bytes:
    content = bytearray(start)
    while len(content) <= past_bytes and (chunk := await anext(chunks, None)) is not None:
        content += chunk
    return bytes(content)


def _continuation_notice(offset: int | None) -> str:
    return "" if offset is None else f"\n{notice(f'the file goes on; read it with offset {offset}')}"
