"""The core on a real machine: its teardown when a step fails or lingers, and the typed client against a real agent."""

import asyncio
from unittest import mock

import pytest

from firecell import InvalidRequest
from firecell._agent import protocol
from firecell._backends.registry import open_backend
from firecell._manager.manager import Manager
from firecell._models.executions import ExecutionRequest
from firecell._models.sandboxes import SandboxRequest


def with_sandbox(backend, scenario):
    async def run():
        manager = Manager(await open_backend(backend, None))
        try:
            sandbox = await manager.create(SandboxRequest())
            await sandbox.executions.run(ExecutionRequest(code="x = 1"))
            return await scenario(sandbox, sandbox._lifecycle.instance)
        finally:
            await manager.close()

    return asyncio.run(run())


async def is_alive(machine):
    try:
        (await machine.dial()).close()
    except OSError:
        return False
    return True


def test_a_teardown_kills_the_machine_and_takes_every_other_step_though_one_fails(backend):
    async def scenario(sandbox, instance):
        assert await is_alive(instance.machine)
        with mock.patch.object(sandbox._egress, "close", side_effect=KeyError), pytest.raises(KeyError):
            await sandbox.destroy()
        return await is_alive(instance.machine), sandbox.executions.all()

    assert with_sandbox(backend, scenario) == (False, [])


def test_a_destroyed_sandbox_runs_no_code_while_a_job_lingers_and_its_cell_still_has_its_usage(backend):
    async def scenario(sandbox, instance):
        code = "import time\nstart = time.process_time()\nwhile time.process_time() < start + 0.3: pass\n"
        code += "print(1, flush=True)\nwhile True: pass"
        _, events = sandbox.executions.stream(ExecutionRequest(code=code))
        await anext(events)
        # As a slow hook does.
        sandbox._jobs.start((hook := asyncio.Event()).wait())
        destroying = asyncio.create_task(sandbox.destroy())
        try:
            async with asyncio.timeout(30):
                while await is_alive(instance.machine):
                    await asyncio.sleep(0.01)
            assert not destroying.done()
        finally:
            hook.set()
        await destroying
        return [event async for event in events][-1].execution

    run = with_sandbox(backend, scenario)
    assert (run.status, run.error.name, run.usage.cpu_ms > 100) == ("died", "SandboxEnded", True)


class FromALaterRelease(protocol.AgentRequest[None], tag="from_a_later_release"):
    pass


def test_the_agent_serves_every_request_and_one_that_it_lacks_is_refused_by_name(backend):
    async def scenario(sandbox, instance):
        with pytest.raises(InvalidRequest, match="lacks `from_a_later_release`"):
            await instance.agent.call(FromALaterRelease())
        assert (await sandbox.executions.run(ExecutionRequest(code="print(x)"))).stdout == "1\n"
        return instance.agent._capabilities

    listed = with_sandbox(backend, scenario)
    kinds = [one for one in vars(protocol).values() if isinstance(one, type) and issubclass(one, protocol.AgentRequest)]
    services = {one.__struct_config__.tag for one in kinds} - {"AgentRequest", "RequestAsAccount", "FileRequest"}
    # Only a microVM has a clock of its own.
    assert services - listed == (set() if backend == "firecracker" else {"clock"})
    assert listed > protocol.BASELINE_SERVICES
