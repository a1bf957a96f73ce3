"""The client of the operator's hooks, which are commands or URLs."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
from typing import TYPE_CHECKING, Literal

import msgspec

from firecell._config.hooks import Hook
from firecell._util import tracing

if TYPE_CHECKING:
    import httpx

MAX_ANSWER_BYTES = 2**16
_MAX_REASON_CHARS = 1000
_MAX_CALLS_AT_ONCE = 32

_log = logging.getLogger("firecell")


class HookAnswer(msgspec.Struct, forbid_unknown_fields=True):
    """A hook's answer. An unknown field is refused, since the hook may have meant it as a condition."""

    decision: Literal["allow", "deny", "hold"]
    reason: str | None = None


class _NoAnswer(Exception):
    """A hook's failure. The message is shown to the submitter, so it names no path or address."""


class HookClient:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_MAX_CALLS_AT_ONCE)
        self._client: httpx.AsyncClient | None = None

    async def ask(self, hook: Hook, name: str, question: bytes) -> HookAnswer:
        """Put a question to a hook. Whatever is not a clear answer in time is a deny."""
        try:
            async with self._slots, asyncio.timeout(hook.timeout_s):
                output = await (_run_command(hook, question) if hook.command else self._post(hook, question))
            answer = msgspec.json.decode(output, type=HookAnswer)
            return HookAnswer(answer.decision, answer.reason and answer.reason[:_MAX_REASON_CHARS])
        except TimeoutError:
            failure = f"did not answer within {hook.timeout_s:g} s"
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            failure = 'did not answer with JSON that has a "decision" of allow, deny or hold, and at most a "reason"'
        except _NoAnswer as error:
            failure = str(error)
        except Exception:
            _log.exception("the hook %s could not be asked", name)
            failure = "could not be asked"
        _log.warning("the hook %s %s", name, failure)
        return HookAnswer("deny", f"the hook {failure}")

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    async def _post(self, hook: Hook, question: bytes) -> bytes:
        import httpx

        if self._client is None:
            # With a transport of its own it takes no proxy from the environment, which would see the code. A kept
            # connection that the server closed at the wrong moment would deny a cell.
            transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
            self._client = httpx.AsyncClient(transport=transport, timeout=None)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", **tracing.headers()}
        if hook.token:
            headers["Authorization"] = f"Bearer {hook.token}"
        output = bytearray()
        try:
            async with self._client.stream("POST", str(hook.url), content=question, headers=headers) as response:
                if response.status_code != 200:
                    raise _NoAnswer(f"answered with HTTP status {response.status_code}")
                async for chunk in response.aiter_raw():
                    output += chunk
                    if len(output) > MAX_ANSWER_BYTES:
                        raise _too_long()
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise _NoAnswer(f"could not be reached ({type(error).__name__})") from None
        return bytes(output)


class _HookProtocol(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = bytearray()
        self.is_output_done = asyncio.Event()
        self.has_exited = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output += data
        if len(self.output) > MAX_ANSWER_BYTES:
            self.is_output_done.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.is_output_done.set()

    def process_exited(self) -> None:
        self.has_exited.set()


async def _run_command(hook: Hook, question: bytes) -> bytes:
    assert hook.command
    try:
        # What it writes to stderr may quote the code, which stays out of the log.
        process, protocol = await asyncio.get_running_loop().subprocess_exec(
            _HookProtocol, *hook.command, stderr=subprocess.DEVNULL, cwd=hook.cwd, start_new_session=True
        )
    except OSError as error:
        raise _NoAnswer(f"could not be started ({error.strerror})") from None
    try:
        stdin = process.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(question)
        stdin.close()
        await protocol.is_output_done.wait()
        if len(protocol.output) > MAX_ANSWER_BYTES:
            raise _too_long()
        await protocol.has_exited.wait()
    except BaseException:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.get_pid(), signal.SIGKILL)
        # Closing would reap it behind the loop's back.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(protocol.has_exited.wait(), 1)
        raise
    finally:
        process.close()
    if code := process.get_returncode():
        raise _NoAnswer(f"failed with exit code {code}")
    return bytes(protocol.output)


def _too_long() -> _NoAnswer:
    return _NoAnswer(f"answered with over {MAX_ANSWER_BYTES:,} bytes")
