"""The agent's first reply on a relay lists what it serves."""

import asyncio
import json

import pytest

from firecell._agent.client import AgentClient
from firecell._agent.protocol import StatPath
from firecell._backends.registry import open_backend
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell_guest._wire import VERSION, FrameStream, Kind


async def first_reply(machine, service, **arguments):
    stream = FrameStream(*await asyncio.open_connection(sock=await machine.dial()))
    try:
        await stream.write_json(Kind.OPEN, {"version": VERSION, "service": service, **arguments})
        return json.loads((await stream.read(Kind.REPLY)).parts[0])
    finally:
        stream.close()


def test_each_relay_lists_the_services_and_its_own_calls_and_orders(backend):
    async def scenario(machine):
        place = {"epoch": "one", "received": 0}
        first = (await first_reply(machine, "relay", **place))["capabilities"]
        other = (await first_reply(machine, "context", id="c", language="python", cwd="/tmp", **place))["capabilities"]
        assert first == sorted(set(first))
        assert {"ping", "write", "start_command", "usage", "list_changes", "interrupt"} <= set(first) & set(other)
        assert (set(first) - set(other), set(other) - set(first)) == (
            {"forwards", "forget_mark", "forget_dispensable", "list_running"},
            {"environment", "remove"},
        )
        assert "error" not in await first_reply(machine, "usage")
        assert "dance" not in first
        with pytest.raises(ConnectionError):
            await first_reply(machine, "dance")
        # An agent that was not given root, or knows nothing of it, does not do the work as the user.
        await AgentClient(machine).call(StatPath())
        with pytest.raises(ConnectionError):
            await AgentClient(machine).call(StatPath(as_root=True))

    async def run():
        opened = await open_backend(backend, None)
        try:
            machine = await opened.start(MachineSpec.of(Limits()), "capable")
            try:
                await scenario(machine)
            finally:
                await machine.kill()
        finally:
            await opened.close()

    asyncio.run(run())
