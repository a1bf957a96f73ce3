"""The files in a request's body, each as it arrives: bare or in a multipart form, plain or compressed."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator

from firecell._errors import InvalidRequest, RequestTooLarge
from firecell._models.paths import escape_name
from firecell_gateway._web.handler import Call

MAX_FILES = 10_000
_PIECE_BYTES = 2**16

# A file's name, its bytes in pieces, and None at its end.
_Piece = str | bytes | None


async def uploads_in(call: Call) -> AsyncGenerator[tuple[str, AsyncIterator[bytes]]]:
    """Yield each file's name, if it has one, and its bytes, which must be read before the next."""
    if (encoding := call.header("Content-Encoding").lower()) not in ("", "identity", "gzip"):
        raise InvalidRequest("a body is plain, or compressed with gzip")
    body = _decompressed(call.body) if encoding == "gzip" else call.body
    if not (content_type := call.header("Content-Type")).lower().startswith("multipart/form-data"):
        yield "", body
        return
    pieces, count = _pieces_of_form(body, content_type), 0

    async def one_file() -> AsyncIterator[bytes]:
        while isinstance(piece := await anext(pieces), bytes):
            yield piece

    async for name in pieces:
        if (count := count + 1) > MAX_FILES:
            raise RequestTooLarge(f"a form has at most {MAX_FILES:,} files, and only so many were stored")
        assert isinstance(name, str)
        yield name, one_file()


async def _decompressed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    stream = zlib.decompressobj(wbits=31)
    try:
        async for chunk in chunks:
            while chunk:
                # A gzip file may be several in a row.
                stream = zlib.decompressobj(wbits=31) if stream.eof else stream
                yield stream.decompress(chunk, _PIECE_BYTES)
                chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
                await asyncio.sleep(0)
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid gzip: {error}") from None
    if not stream.eof:
        raise InvalidRequest("the body's gzip is cut short")


async def _pieces_of_form(chunks: AsyncIterator[bytes], content_type: str) -> AsyncGenerator[_Piece]:
    from python_multipart.multipart import MultipartParser, parse_options_header

    found: list[_Piece] = []
    headers: list[tuple[bytearray, bytearray]] = []
    has_ended = False

    def begin_file() -> None:
        disposition = next((value for name, value in headers if name.lower() == b"content-disposition"), b"")
        _, options = parse_options_header(bytes(disposition))
        if options.get(b"name") != b"file":
            raise InvalidRequest("each part of the form is named `file`")
        found.append(escape_name(options.get(b"filename", b"").replace(b"%22", b'"')))
        headers.clear()

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidRequest("the form's `Content-Type` has no boundary")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, start, stop: headers[-1][0].extend(data[start:stop]),
                "on_header_value": lambda data, start, stop: headers[-1][1].extend(data[start:stop]),
                "on_headers_finished": begin_file,
                "on_part_data": lambda data, start, stop: found.append(bytes(data[start:stop])),
                "on_part_end": lambda: found.append(None),
                "on_end": end,
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            for piece in found:
                yield piece
            found.clear()
    except ValueError as error:
        raise InvalidRequest(f"the form cannot be read: {error}") from None
    if not has_ended:
        raise InvalidRequest("the form is cut short")
