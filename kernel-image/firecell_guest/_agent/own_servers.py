"""Clients send even a request for localhost to the proxy. If a server in the sandbox has that port, it is meant."""

import asyncio
import re

from firecell_guest._wire.outlet import PIECE_BYTES

_LOCAL_REQUEST = re.compile(
    rb"([A-Z]+) (?:http://|(?<=CONNECT ))(localhost|127(?:\.\d{1,3}){3}|0\.0\.0\.0|\[::1?\])(?::(\d{1,5}))?"
    rb"([/?]\S*)? (HTTP/1\.[01]\r\n)"
)
_OF_THE_CONNECTION = re.compile(rb"^(?:proxy-)?connection:.*\n", re.IGNORECASE | re.MULTILINE)
_UPGRADE = re.compile(rb"^upgrade:", re.IGNORECASE | re.MULTILINE)
# A client would use the same connection for other hosts.
_CLOSE = b"Connection: close\r\n"


async def read_head(reader: asyncio.StreamReader) -> bytes:
    """All that the client has sent, once that is enough to tell where it is going."""
    data = b""
    while len(data) < PIECE_BYTES and b"\r\n\r\n" not in data and (more := await reader.read(PIECE_BYTES)):
        data += more
        if not data[:1].isalpha() or (b"\n" in data and not _LOCAL_REQUEST.match(data)):
            break
    return data


async def try_to_serve(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    if not (request := _LOCAL_REQUEST.match(data)) or b"\r\n\r\n" not in data:
        return False
    method, host, port, path, version = request.groups(b"")
    if not (server := await _connect(host.decode().strip("[]"), int(port or 80))):
        return False
    from_server, to_server = server
    head_end = data.index(b"\r\n\r\n") + 2
    fields = data[request.end() : head_end]
    if method == b"CONNECT":
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        to_server.write(data[head_end + 2 :])
    else:
        fields = fields if _UPGRADE.search(fields) else _CLOSE + _OF_THE_CONNECTION.sub(b"", fields)
        to_server.write(b"%s /%s %s%s%s" % (method, path.removeprefix(b"/"), version, fields, data[head_end:]))
    sending = asyncio.create_task(_copy_quietly(reader, to_server))
    try:
        if method != b"CONNECT":
            status = await from_server.read(PIECE_BYTES)
            is_final = re.match(rb"HTTP/1\.[01] [2-5]", status)
            writer.write(status.replace(b"\n", b"\n" + _CLOSE, 1) if is_final else status)
        await _copy(from_server, writer)
    finally:
        sending.cancel()
        to_server.close()
    return True


async def _connect(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    # Only numbers, since a look-up would start a thread, and the agent forks kernels.
    if port > 65_535 or not re.fullmatch(r"localhost|::1?|((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.|$)){4}", host):
        return None
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        try:
            return await asyncio.open_connection(address, port)
        except OSError:
            continue
    return None


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(PIECE_BYTES):
        writer.write(data)
        await writer.drain()


async def _copy_quietly(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        await _copy(reader, writer)
        writer.write_eof()
    except OSError:
        writer.close()
