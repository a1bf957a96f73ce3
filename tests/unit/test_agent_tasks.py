"""The agent's background tasks."""

import asyncio

from firecell_guest._agent.tasks import start_task


def test_a_task_that_fails_is_reported_and_one_that_is_cancelled_is_not(capsys):
    async def forward():
        raise ValueError("no such channel")

    async def scenario():
        failing, cancelled = start_task(forward()), start_task(asyncio.sleep(60))
        await asyncio.wait([failing])
        cancelled.cancel()
        await asyncio.wait([cancelled])

    asyncio.run(scenario())
    first, *_, last = capsys.readouterr().err.splitlines()
    assert (first, last) == ("a task of the agent failed:", "ValueError: no such channel")
