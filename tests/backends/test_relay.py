"""The relay between the host and a real agent, on a connection that breaks."""

import asyncio
import datetime
import json
import random
import socket

from firecell._agent.messages import shell_request
from firecell._agent.streams import open_stream
from firecell._backends.registry import open_backend
from firecell._manager.manager import Manager
from firecell._manager.recovery import adopt
from firecell._models.executions import ExecutionRequest
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell._models.stored import StoredSandbox
from firecell_guest._wire import Kind
from firecell_guest._wire.relay import RelayLink


def test_a_relay_that_keeps_breaking_loses_and_doubles_nothing(backend):
    async def scenario():
        opened = await open_backend(backend, None)
        machine = await opened.start(shape := MachineSpec.of(Limits()), "cut")
        dial, streams = machine.dial, []

        async def remembering_dial():
            streams.append(await dial())
            return streams[-1]

        machine.dial = remembering_dial
        manager = Manager(opened)
        facts = StoredSandbox(id="cut", kernel_id="cut", shape=shape, created_at=datetime.datetime.now(datetime.UTC))
        await adopt(manager, facts, machine, [])
        sandbox = manager.get(facts.id)
        try:
            await sandbox._lifecycle.instance.main.relay.await_kernel()
            code = "import time\nfor n in range(3000): print(n, 'x' * 200, flush=True); time.sleep(0.0003)"
            running = asyncio.ensure_future(sandbox.executions.run(ExecutionRequest(code=code)))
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
    async def run_exchange(machine, epoch):
        inbox = asyncio.Queue()
        link = RelayLink(inbox.put_nowait)
        stream, opened = await open_stream(machine, "relay", epoch=epoch, received=0)
        assert json.loads(bytes(opened.value)) == 0
        carrying = asyncio.create_task(link.run(stream, 0))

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
        machine = await opened.start(MachineSpec.of(Limits()), "channels")
        try:
            return [await run_exchange(machine, epoch) for epoch in ("first", "second")]
        finally:
            await machine.kill()
            await opened.close()

    assert asyncio.run(scenario()) == [("name? ", "ipython", "'first'"), ("name? ", "ipython", "'second'")]
