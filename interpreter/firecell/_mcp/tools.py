"""The tools. Each one's docstring and fields are what a model reads of it."""

import asyncio
import base64
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from mcp import types
from msgspec import Meta, Struct

from firecell._errors import CapacityExceeded, CheckpointNotFound, InvalidRequest, SandboxFailed
from firecell._kernels.output import Output
from firecell._mcp import file_reading, outcomes
from firecell._mcp.replies import ToolReply
from firecell._models.commands import CommandResult, DroppedEvent, OutputEvent, StartEvent
from firecell._models.contexts import Language
from firecell._models.sandboxes import CheckpointName
from firecell._models.text.advice import advised
from firecell._models.text.fitting import fit_text, notice
from firecell._models.text.notices import loss_list
from firecell._sdk.loop import background_loop
from firecell._sdk.sandbox import AsyncSandbox

Outcome = TypeVar("Outcome")

MAX_CHECKPOINTS = 20
_STOP_AGAIN_S = 2.0

_log = logging.getLogger(__name__)

_Path = Annotated[str, Meta(description="Absolute, or relative to /home/user, which is the working folder.")]
_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Timeout = Annotated[_Seconds | None, Meta(description="Seconds until it is stopped. The usual default is 300.")]


class ToolCall(NamedTuple):
    box: AsyncSandbox
    max_chars: int
    cancelled: asyncio.Future[None]

    async def unless_cancelled(self, work: Awaitable[Outcome], stop: Callable[[], Awaitable[None]]) -> Outcome:
        """Await `work`. If the client cancels the call, keep calling `stop` until the work has ended."""
        running = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [running, self.cancelled]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            # The first stop can arrive before the work does, and code can catch it.
            while not running.done():
                await stop()
                await asyncio.wait([running], timeout=_STOP_AGAIN_S)
            return running.result()
        finally:
            running.cancel()


class Tool(Struct, kw_only=True, forbid_unknown_fields=True):
    title: ClassVar[str]
    is_read_only: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False

    async def run(self, call: ToolCall) -> ToolReply:
        raise NotImplementedError


class RunCode(Tool, kw_only=True):
    """Run code as a cell of a Jupyter notebook. Variables, imports and files are kept from call to call.

    The answer has what it printed, the value of its last expression, any error with its line, and the files that it
    changed. End with a DataFrame to see it as a table. A matplotlib chart comes back as a picture, with its numbers.
    Long output is cut, so print only what you need.
    """

    title = "Run code"
    runs_code = True

    code: str
    language: Annotated[
        Language, Meta(description="Each has its own variables. Only some sandboxes have any but python.")
    ] = "python"
    timeout: _Timeout = None

    async def run(self, call: ToolCall) -> ToolReply:
        running = call.box.run(self.code, language=self.language, timeout=self.timeout)
        execution = await call.unless_cancelled(running, call.box.interrupt)
        if (error := execution.error) and not error.traceback and advised(error.name, error.message) != error.message:
            _log.warning("a cell failed: %s", error.message)
        return await asyncio.to_thread(outcomes.cell_reply, execution, call.max_chars)


class RunCommand(Tool, kw_only=True):
    """Run a bash command in the sandbox, and get its exit code and output.

    Each call has a new shell in /home/user, with no stdin. It shares files with run_code, but not variables.
    """

    title = "Run a command"
    runs_code = True

    command: str
    timeout: _Timeout = None

    async def run(self, call: ToolCall) -> ToolReply:
        started: str | None = None
        shown = Output(emit=lambda *_: None)

        async def follow() -> CommandResult:
            nonlocal started
            async for event in call.box.commands.stream(self.command, timeout=self.timeout):
                if isinstance(event, StartEvent):
                    started = event.command.id
                elif isinstance(event, OutputEvent):
                    shown.write(event.stream, event.text)
                    while shown.fold_some():  # noqa: ASYNC110
                        await asyncio.sleep(0)
                elif isinstance(event, DroppedEvent):
                    shown.write("stdout", f"\n{notice(f'{event.size:,} bytes of output dropped')}\n")
                    shown.note_loss()
                else:
                    return event.result
            raise SandboxFailed("the command's output stopped before its end")

        async def stop() -> None:
            # Before its start, it may be held for approval, which an interrupt withdraws.
            await ((await call.box.commands.get(started)).kill() if started else call.box.interrupt())

        result = await call.unless_cancelled(follow(), stop)
        return await asyncio.to_thread(outcomes.command_reply, result, shown, call.max_chars)


class ReadFile(Tool, kw_only=True):
    """Read a file in the sandbox: text comes as text, and a picture as a picture. For a folder, list its entries.

    A long file comes in parts, and each says which offset gives the next.
    """

    title = "Read a file"
    is_read_only = True

    path: _Path
    offset: Annotated[
        int, Meta(ge=0, description="The characters to skip; bytes with base64; entries of a folder.")
    ] = 0
    encoding: Annotated[Literal["text", "base64"], Meta(description="base64 gives any file's exact bytes.")] = "text"

    async def run(self, call: ToolCall) -> ToolReply:
        work = file_reading.read(call.box._driver, self.path, self.offset, self.encoding == "base64", call.max_chars)
        return await background_loop().wait_async(work)


class WriteFile(Tool, kw_only=True):
    """Create or replace a file in the sandbox. Missing folders are made."""

    title = "Write a file"

    path: _Path
    content: str
    encoding: Annotated[Literal["text", "base64"], Meta(description="text is saved as UTF-8.")] = "text"

    async def run(self, call: ToolCall) -> ToolReply:
        content = self.content.encode()
        if self.encoding == "base64":
            try:
                content = base64.b64decode(b"".join(content.split()), validate=True)
            except ValueError as error:
                raise InvalidRequest(f"`content` is not base64: {error}") from None
        await call.box.files.write(self.path, content)
        return ToolReply(fit_text(f"Wrote {len(content):,} bytes to {self.path}.", call.max_chars))


class TakeCheckpoint(Tool, kw_only=True):
    """Save the sandbox's variables and files under a name, so that rollback can return to them.

    Use it after slow set-up, or before a step that may go wrong. An earlier checkpoint of the name is replaced.
    """

    title = "Save a checkpoint"

    name: CheckpointName = "checkpoint"
    accept_loss: Annotated[bool, Meta(description="Not needed: it is saved whatever the variables are.")] = False

    async def run(self, call: ToolCall) -> ToolReply:
        earlier = await call.box.checkpoints.list()
        if len(earlier) >= MAX_CHECKPOINTS and all(one.name != self.name for one in earlier):
            raise CapacityExceeded(f"{MAX_CHECKPOINTS} checkpoints are kept already; give the name of one to replace")
        saved = await call.box.checkpoint(self.name, accept_loss=self.accept_loss)
        for one in earlier:
            if one.name == self.name:
                await call.box.checkpoints.delete(one)
        return ToolReply(
            _with_losses(
                f"Saved the checkpoint {self.name!r}.",
                "A rollback may lose, and will then say so",
                saved.losses,
                call.max_chars,
            )
        )


class RollBack(Tool, kw_only=True):
    """Return the sandbox's variables and files to a checkpoint. All that was done to them since is undone.

    The checkpoint is kept, and can be returned to again. The answer names anything that did not come back, such as a
    background process.
    """

    title = "Roll back"

    name: Annotated[CheckpointName | None, Meta(description="The checkpoint's name. The default is the newest.")] = None

    async def run(self, call: ToolCall) -> ToolReply:
        known = await call.box.checkpoints.list()
        if not (fitting := [one for one in known if self.name in (None, one.name)]):
            names = ", ".join(repr(one.name) for one in known) or "none"
            raise CheckpointNotFound(f"there is no such checkpoint; those that were saved are: {names}")
        await call.box.rollback(saved := fitting[-1])
        text = _with_losses(f"Rolled back to {saved.name!r}.", "Lost", (await call.box.info()).losses, call.max_chars)
        return ToolReply(text, loss=f"the sandbox was rolled back to {saved.name!r}")


TOOLS: dict[str, type[Tool]] = {
    "run_code": RunCode,
    "run_command": RunCommand,
    "read_file": ReadFile,
    "write_file": WriteFile,
    "checkpoint": TakeCheckpoint,
    "rollback": RollBack,
}


def describe_tool(name: str, has_network: bool) -> types.Tool:
    tool = TOOLS[name]
    _, definitions = msgspec.json.schema_components([tool])
    schema = {key: value for key, value in definitions[tool.__name__].items() if key not in ("title", "description")}
    for field in schema["properties"].values():
        # Some models' APIs refuse a property that has no type.
        field.update({"type": "string"} if "enum" in field else {})
    paragraphs = inspect.cleandoc(tool.__doc__ or "").split("\n\n")
    return types.Tool(
        name=name,
        title=tool.title,
        description="\n\n".join(paragraph.replace("\n", " ") for paragraph in paragraphs),
        input_schema=schema,
        annotations=types.ToolAnnotations(
            read_only_hint=tool.is_read_only, open_world_hint=has_network and tool.runs_code
        ),
    )


def _with_losses(text: str, label: str, losses: list[str], max_chars: int) -> str:
    listed = f" {label}: {loss_list(losses, max_chars // 2)}." if losses else ""
    return fit_text(text + listed, max_chars)
