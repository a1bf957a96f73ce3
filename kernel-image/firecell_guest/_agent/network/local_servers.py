"""Requests that came to the proxy for a local address. They go to the server in the sandbox that has the port."""

import asyncio
import re
import socket

from firecell_guest._agent.tasks import start_task
from firecell_guest._wire.network import HOSTNAME_ADDRESS, LOOPBACK, PIECE_BYTES

_REQUEST = re.compile(
    rb"([A-Z]+) (?:http://|(?<=CONNECT ))([\w.-]+|\[::1?\])(?::(\d{1,5}))?"
    rb"([/?]\S*)? (HTTP/1\.[01]\r\n)"
)
# Only numbers are dialled, since a look-up would start a thread, and the agent forks kernels.
_LOCAL_ADDRESS = re.compile(r"127(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}|0\.0\.0\.0|::1?")
_OF_THE_CONNECTION = re.compile(rb"^(?:proxy-)?connection:.*\n", re.IGNORECASE | re.MULTILINE)
_UPGRADE = re.compile(rb"^upgrade:", re.IGNORECASE | re.MULTILINE)
# A client would use the same connection for other hosts.
_CLOSE = b"Connection: close\r\n"


async def read_head(reader: asyncio.StreamReader) -> bytes:
    """Read from the client until that is enough to tell where it is going."""
    data = b""
    while len(data) < PIECE_BYTES and b"\r\n\r\n" not in data and (more := await reader.read(PIECE_BYTES)):
        data += more
        if not data[:1].isalpha() or (b"\n" in data and not _local_request(data)):
            break
    return data


async def try_to_serve(data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    """Pass a request to a server in the sandbox. Return False if it is for the host."""
    if not (request := _local_request(data)) or b"\r\n\r\n" not in data:
        return False
    method, host, port, path, version = request.groups(b"")
    if not (server := await _connect(_addresses_of(host), int(port or 80))):
        if _is_own_name(host):
            raise ConnectionRefusedError("nothing listens there, and the name is not the host's")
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
    sending = start_task(_copy_quietly(reader, to_server))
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


def _local_request(data: bytes) -> re.Match[bytes] | None:
    request = _REQUEST.match(data)
    return request if request and _addresses_of(request[2]) else None


def _is_own_name(host: bytes) -> bool:
    return host.decode().lower() == socket.gethostname().lower()


def _addresses_of(host: bytes) -> tuple[str, ...]:
    """Return a host's addresses, or none unless it is local."""
    if host.lower() == b"localhost":
        return LOOPBACK, "::1"
    if _is_own_name(host):
        return HOSTNAME_ADDRESS, LOOPBACK
    return (address,) if _LOCAL_ADDRESS.fullmatch(address := host.decode().strip("[]")) else ()


async def _connect(addresses: tuple[str, ...], port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    for address in addresses if port <= 65_535 else ():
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
