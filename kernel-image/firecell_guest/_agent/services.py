"""What the agent's services share. A service answers one kind of OPEN frame, on that frame's stream."""

import errno
from collections.abc import Awaitable, Callable
from typing import Any

from firecell_guest._wire import FrameStream, Kind

Request = dict[str, Any]
Service = Callable[[FrameStream, Request], Awaitable[None]]


async def refuse(stream: FrameStream, code: str, message: str) -> None:
    await stream.write_json(Kind.REPLY, {"error": {"code": code, "message": message}})


def error_code(error: OSError) -> str:
    return errno.errorcode.get(error.errno or errno.EIO, "EIO")


def refusing_on_error(service: Service) -> Service:
    """Wrap a service, so that an OSError of its own becomes a refusal."""

    async def serve(stream: FrameStream, request: Request) -> None:
        try:
            await service(stream, request)
        except OSError as error:
            await refuse(stream, error_code(error), error.strerror or str(error))

    return serve
