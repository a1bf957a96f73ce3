"""The host against an agent that lies or breaks the protocol."""

import asyncio
import contextlib
import datetime
import json
import select
import socket
import types
import uuid

import pytest
import zmq

from firecell import FirecellError, RequestTooLarge, SandboxFailed
from firecell._agent import relay
from firecell._agent.client import AgentClient
from firecell._audit.auditor import Auditor
from firecell._audit.services import AuditServices
from firecell._config import Config
from firecell._config.audit import AuditConfig
from firecell._egress.proxy import EgressProxy, SharedEgress
from firecell._kernels.instance import Instance
from firecell._models.files import all_entries
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell._models.stored import StoredSandbox
from firecell._sandbox.files import FileService
from firecell_guest._agent.kernels.channels import Channels
from firecell_guest._agent.kernels.spawn import ipc_endpoints
from firecell_guest._kernel.app import PORTS
from firecell_guest._wire import Frame, Kind, encode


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
        instance = Instance(machine, MachineSpec.of(Limits()))
        try:
            return await instance.main.relay.list_changes()
        finally:
            await instance.disconnect()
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
    monkeypatch.setattr(relay, "AGENT_TIMEOUT_S", 1.0)
    with pytest.raises(SandboxFailed, match=complaint):
        changes_reported(ScriptedMachine(*script))


def test_reported_paths_that_leave_the_home_are_dropped():
    files = [{"path": path, "change": "created", "size": 1} for path in ("../up", "/root", "a/./b", "", "fine.csv")]
    found = changes_reported(
        ScriptedMachine(reply(value=0), reply(1, id=1, value={"files": files, "truncated": False}))
    )
    assert ([change.path for change in found.files], found.truncated) == (["fine.csv"], True)


def test_an_agent_that_announces_connections_which_it_does_not_serve_fills_no_log(caplog):
    async def scenario(machine):
        instance = Instance(machine, spec := MachineSpec.of(Limits()))
        stored = StoredSandbox(id="sb", kernel_id="", shape=spec, created_at=datetime.datetime.now())
        proxy = EgressProxy(instance, lambda: stored, SharedEgress(Config()))
        await instance.main.relay.await_kernel()
        proxy.on_connection_waiting()
        await asyncio.wait([proxy._accepting])
        await instance.disconnect()
        await asyncio.sleep(0.01)

    with ScriptedMachine(reply(value=0, capabilities=["relay"]), reply(1, id=1)) as machine:
        asyncio.run(scenario(machine))
    assert (len(machine.far_ends), caplog.records) == (1, [])


def files_of(machine):
    stored = StoredSandbox(id="sb", kernel_id="", shape=MachineSpec.of(Limits()), created_at=datetime.datetime.now())
    auditor = Auditor(AuditServices(Config(audit=AuditConfig(enabled=False)), None), lambda: stored)
    return FileService(lambda _: contextlib.nullcontext(types.SimpleNamespace(agent=AgentClient(machine))), 1, auditor)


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
