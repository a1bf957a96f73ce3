"""Routes for Connect's calls, with their deadlines and their ways to fail."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TypeVar

from firecell._errors import FirecellError, InvalidRequest
from firecell._models.parsing import parse_request
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b import connect
from firecell_gateway._e2b.accounts import Account
from firecell_gateway._e2b.handlers import NOT_FOUND, kept_alive, sandbox_for_traffic
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Route

Model = TypeVar("Model")
Replies = AsyncGenerator[object]

_KEEPALIVE_S = 50


class DeadlineExceeded(FirecellError):
    code = "deadline-exceeded"
    status = 504


class Aborted(FirecellError):
    """The error for a stream that cannot go on, though its sandbox may."""

    code = "stream-aborted"
    status = 409


def unary(path: str, model: type[Model], answer: Callable[[Account, Model], Awaitable[object]]) -> Route:
    async def action(call: Call) -> object:
        account = Account(sandbox_for_traffic(call), _user_of(call))
        async with _deadline(call):
            return await answer(account, call.request) or {}

    action.__name__ = f"e2b_{answer.__name__}"
    return Route("POST", path, "", action, request=model, audience=Audience.SANDBOX_TOKEN)


def stream(path: str, answer: Callable[[Account, Call], Replies], keepalive: object = None) -> Route:
    async def action(call: Call) -> None:
        sandbox = sandbox_for_traffic(call)
        call.response.set_header("Content-Type", connect.STREAM_TYPE)
        error = None
        try:
            account = Account(sandbox, _user_of(call))
            async with _deadline(call), contextlib.aclosing(answer(account, call)) as replies:
                await _send_all(call, replies, keepalive)
        except FirecellError as failure:
            call.response.problem_code = failure.code
            error = _error_for(sandbox, failure)
        await call.response.send(connect.last_frame(error))

    action.__name__ = f"e2b_{answer.__name__}"
    return Route("POST", path, "", action, request=bytes, audience=Audience.SANDBOX_TOKEN)


async def messages(call: Call, model: type[Model]) -> AsyncGenerator[Model]:
    if not call.header("Content-Type").startswith(connect.STREAM_TYPE):
        raise InvalidRequest(f"a stream's body is {connect.STREAM_TYPE}")
    reader = connect.FrameReader()
    async for chunk in call.body:
        for message in reader.feed(chunk):
            yield parse_request(message, model)
            await asyncio.sleep(0)
    reader.end()


async def only_message(call: Call, model: type[Model]) -> Model:
    async with contextlib.aclosing(messages(call, model)) as sent:
        first, second = await anext(sent, None), await anext(sent, None)
    if first is None or second is not None:
        raise InvalidRequest("this call takes exactly one message")
    return first


def timeout_s(call: Call) -> float | None:
    return (_number_in(call, "Connect-Timeout-Ms") / 1000) or None


def _error_for(sandbox: LiveSandbox, failure: FirecellError) -> dict[str, str]:
    if sandbox.end_reason:
        cause = f"the sandbox was killed or reached its end of life ({sandbox.end_reason})"
    elif sandbox.is_paused:
        cause = f"it was paused ({failure})"
    else:
        return connect.error_of(failure.status, failure.code, str(failure))
    return connect.error_of(502, failure.code, f"{NOT_FOUND}: {cause}")


async def _send_all(call: Call, replies: Replies, keepalive: object) -> None:
    """Send the replies with keepalives between them. None may come before the first reply."""
    every_s = _number_in(call, "Keepalive-Ping-Interval") or _KEEPALIVE_S
    await call.response.send(connect.frame(await anext(replies)))
    async with kept_alive(call.response, connect.frame(keepalive or {}), every_s) as send:
        async for reply in replies:
            await send(connect.frame(reply))


@contextlib.asynccontextmanager
async def _deadline(call: Call) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds := timeout_s(call)) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise DeadlineExceeded(f"the call ran past its limit of {seconds:g} s") from None


def _number_in(call: Call, header: str) -> int:
    text = call.header(header) or "0"
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise InvalidRequest(f"the header `{header}` must be a whole number of up to 10 digits")
    return int(text)


def _user_of(call: Call) -> str | None:
    scheme, _, encoded = call.header("Authorization").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(encoded, validate=True).decode().partition(":")[0]
        except ValueError:
            raise InvalidRequest("the user in `Authorization` is not UTF-8 in base64") from None
    return None
