"""The host against a door that breaks, and against an agent that lies."""

import asyncio
import contextlib
import datetime
import json
import random
import select
import socket
import types
import uuid

import pytest
import zmq

from firecell import FirecellError, RequestTooLarge, SandboxFailed
from firecell._backends import open_backend
from firecell._backends.base import Shape
from firecell._backends.door import open_stream
from firecell._config import Config
from firecell._config.audit import AuditConfig
from firecell._core import relay
from firecell._core.files import Files, list_changes
from firecell._core.journal import SandboxFacts
from firecell._core.kernel import Kernel
from firecell._core.manager import Manager
from firecell._core.messages import shell_request
from firecell._models.executions import ExecutionRequest
from firecell._models.files import all_entries
from firecell._models.sandboxes import Limits
from firecell._oversight.overseer import Overseer
from firecell._oversight.services import Oversight
from firecell_guest._agent.kernels.channels import Channels
from firecell_guest._agent.kernels.spawn import ipc_endpoints
from firecell_guest._kernel.app import PORTS
from firecell_guest._wire import Frame, Kind, encode
from firecell_guest._wire.link import Link


def test_a_relay_that_keeps_breaking_loses_and_doubles_nothing(backend):
    async def scenario():
        opened = await open_backend(backend, None)
        machine = await opened.start(shape := Shape.of(Limits()), "cut")
        dial, streams = machine.dial, []

        async def remembering_dial():
            streams.append(await dial())
            return streams[-1]

        machine.dial = remembering_dial
        manager = Manager(opened)
        facts = SandboxFacts(id="cut", kernel_id="cut", shape=shape, created_at=datetime.datetime.now(datetime.UTC))
        sandbox = await manager.adopt(facts, machine)
        try:
            await sandbox._kernel.wait_until_ready()
            code = "import time\nfor n in range(3000): print(n, 'x' * 200, flush=True); time.sleep(0.0003)"
            running = asyncio.ensure_future(sandbox.run(ExecutionRequest(code=code)))
            pauses = random.Random(1)
            while not (await asyncio.wait([running], timeout=pauses.uniform(0.05, 0.15)))[0]:
                for stream in streams:
                    if stream.fileno() >= 0:
                        stream.shutdown(socket.SHUT_RDWR)
            return running.result(), len(streams)
        finally:
            await manager.close()

    run, stream_count = asyncio.run(scenario())
    assert stream_count > 5
    assert (run.status, run.stdout) == ("ok", "".join(f"{n} {'x' * 200}\n" for n in range(3000)))


def test_the_agent_carries_all_four_channels_and_starts_over_in_a_new_epoch(backend):
    async def converse(machine, epoch):
        inbox = asyncio.Queue()
        link = Link(inbox.put_nowait)
        stream, opened = await open_stream(machine, "relay", epoch=epoch, received=0)
        assert json.loads(bytes(opened.value)) == 0
        carrying = asyncio.create_task(link.carry(stream, 0))

        def send(channel, kind, content):
            link.send(Kind.MESSAGE, [channel, *shell_request("test", kind, content)[1:]])

        async def content_of(channel, kind):
            while True:
                frame = await inbox.get()
                if frame.parts[0] == channel and json.loads(frame.parts[1])["msg_type"] == kind:
                    return json.loads(frame.parts[4])

        link.send(Kind.CALL, [b'{"id": 1, "name": "await_kernel"}'])
        while (await inbox.get()).kind is not Kind.REPLY:
            pass
        send(b"shell", "execute_request", {"code": "input('name? ')", "allow_stdin": True})
        prompt = (await content_of(b"stdin", "input_request"))["prompt"]
        send(b"control", "kernel_info_request", {})
        implementation = (await content_of(b"control", "kernel_info_reply"))["implementation"]
        send(b"stdin", "input_reply", {"value": epoch})
        answer = (await content_of(b"iopub", "execute_result"))["data"]["text/plain"]
        carrying.cancel()
        stream.close()
        return prompt, implementation, answer

    async def scenario():
        opened = await open_backend(backend, None)
        machine = await opened.start(Shape.of(Limits()), "channels")
        try:
            return [await converse(machine, epoch) for epoch in ("first", "second")]
        finally:
            await machine.kill()
            await opened.close()

    assert asyncio.run(scenario()) == [("name? ", "ipython", "'first'"), ("name? ", "ipython", "'second'")]


class ScriptedMachine:
    """Its agent answers each stream with the same bytes, then goes silent."""

    def __init__(self, *script):
        self.meter = types.SimpleNamespace(memory_kills=lambda: 0)
        self._script = b"".join(encode(piece) if isinstance(piece, Frame) else piece for piece in script)
        self.far_ends = []

    async def dial(self):
        ours, theirs = socket.socketpair()
        theirs.sendall(self._script)
        self.far_ends.append(theirs)
        return ours

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self.far_ends:
            end.close()


def reply(number=0, **fields):
    return Frame(Kind.REPLY, [json.dumps(fields).encode()], number)


def changes_reported(machine):
    async def scenario():
        kernel = Kernel(machine, Shape.of(Limits()))
        try:
            return await list_changes(kernel.relay)
        finally:
            kernel.relay.fail("the test is over")
            await asyncio.sleep(0.01)

    with machine:
        return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ([b"GET / HTTP/1.1\r\n\r\n"], "unknown frame kind"),
        ([reply(value=99)], "cannot be acknowledged"),
        ([reply(value=0), b"\x06" + bytes(10) + b"\xff" * 4], "past the limits"),
        ([reply(value=0), reply(7, id=1)], "frame 1 was due"),
        ([reply(value=0), Frame(Kind.EVENT, [b"[" * 50_000], 1)], "unreadable"),
        ([reply(value=0), Frame(Kind.CALL, [b"{}"], 1)], "out of place"),
        ([reply(value=0), reply(1, id=1, value="nonsense")], "unreadable"),
        ([reply(value=0)], "did not answer"),
    ],
)
def test_an_agent_that_breaks_the_protocol_fails_its_sandbox(monkeypatch, script, complaint):
    monkeypatch.setattr(relay, "ANSWER_S", 1.0)
    with pytest.raises(SandboxFailed, match=complaint):
        changes_reported(ScriptedMachine(*script))


def test_reported_paths_that_leave_the_home_are_dropped():
    files = [{"path": path, "change": "created", "size": 1} for path in ("../up", "/root", "a/./b", "", "fine.csv")]
    found = changes_reported(
        ScriptedMachine(reply(value=0), reply(1, id=1, value={"files": files, "truncated": False}))
    )
    assert ([change.path for change in found.files], found.truncated) == (["fine.csv"], True)


def files_of(machine):
    facts = SandboxFacts(id="sb", kernel_id="", shape=Shape.of(Limits()), created_at=datetime.datetime.now())
    overseer = Overseer(Oversight(Config(audit=AuditConfig(enabled=False)), None), lambda: facts)
    return Files(lambda _: contextlib.nullcontext(machine), 1, overseer)


def entry(path):
    return {"path": path, "type": "file", "size": 1, "modified_s": 0}


@pytest.mark.parametrize("path", ["../up", "a/../../up", "/root", "a//b", "", "a\0"])
@pytest.mark.parametrize("folder", ["", "inner"])
def test_a_listing_with_a_path_that_leaves_its_folder_is_refused(folder, path):
    with (
        ScriptedMachine(reply(value={"entries": [entry(path)], "more": False})) as machine,
        pytest.raises(FirecellError, match="unsafe"),
    ):
        asyncio.run(all_entries(files_of(machine).list, folder, recursive=True))


def test_a_listing_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("firecell._models.files.MAX_ENTRIES", 500)
    with (
        ScriptedMachine(reply(value={"entries": [entry("a")] * 100, "more": True})) as machine,
        pytest.raises(RequestTooLarge),
    ):
        asyncio.run(all_entries(files_of(machine).list, "", recursive=True))


@pytest.mark.parametrize("ending", [reply(), Frame(Kind.DATA, [b"too much"])], ids=["short", "long"])
def test_a_download_of_the_wrong_size_is_an_error(ending):
    async def scenario(machine):
        async with files_of(machine).read("file") as (_, chunks):
            return [chunk async for chunk in chunks]

    with ScriptedMachine(reply(value=4), Frame(Kind.DATA, [b"ab"]), ending) as machine, pytest.raises(SandboxFailed):
        asyncio.run(scenario(machine))


def test_a_kernel_that_missed_the_agents_subscription_is_woken_and_sees_it_once():
    async def scenario():
        address = f"@firecell-test-{uuid.uuid4().hex}"
        with zmq.Context() as context, context.socket(zmq.XPUB) as iopub:
            iopub.bind(f"ipc://{address}-{PORTS['iopub']}")
            with contextlib.closing(Channels(context, ipc_endpoints(address), b"key", 1)) as channels:
                # As a send does, this takes the subscription in and leaves the descriptor silent.
                assert iopub.poll(30_000)
                iopub.get(zmq.EVENTS)
                assert select.select([iopub.fileno()], [], [], 0)[0] == []
                channels.subscribe_again()
                assert select.select([iopub.fileno()], [], [], 30)[0]
                assert (iopub.recv(), iopub.poll(100)) == (b"\x01", 0)

    asyncio.run(scenario())
