"""The SDK's work that is more than one call on a Connection. It runs on the background loop."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping

from firecell._errors import FirecellError, SandboxNotFound
from firecell._models.contexts import ContextInfo, Language
from firecell._models.executions import Event, ExecutionRequest
from firecell._models.packages import InstallRequest
from firecell._models.parsing import build_request
from firecell._sdk import contexts
from firecell._sdk.connection import Connection


def install_request(requirements: Iterable[object], **options: object) -> InstallRequest:
    """Each may be a list of them."""
    listed = [text for one in requirements for text in (one if isinstance(one, list | tuple) else [one])]
    return build_request(InstallRequest, requirements=listed, **options)


def cell(
    code: str,
    timeout: float | None,
    atomic: bool,
    accept_loss: bool,
    mask: bool,
    language: Language | None,
    context: ContextInfo | str | None,
    env: Mapping[str, str] | None,
) -> ExecutionRequest:
    where = {"language": language, "context": contexts.reference(context), "env": env}
    return build_request(
        ExecutionRequest, code=code, timeout=timeout, atomic=atomic, accept_loss=accept_loss, mask=mask, **where
    )


async def joined(chunks: AsyncGenerator[bytes]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def destroy(connection: Connection) -> None:
    with contextlib.suppress(SandboxNotFound):
        await connection.destroy()


async def leave(connection: Connection, error: BaseException | None) -> None:
    """End a `with` block. A failure to destroy the sandbox must not hide the error that ended the block."""
    with contextlib.suppress(*([FirecellError] if error else [])):
        await destroy(connection)


async def next_event(events: AsyncGenerator[Event]) -> Event | None:
    return await anext(events, None)
