"""The agent's background tasks."""

import asyncio
import os
import signal
from types import SimpleNamespace

from firecell_guest._agent.commands.command import CommandProcess
from firecell_guest._agent.files import moving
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


def test_other_tasks_run_while_a_move_copies_a_large_file(tmp_path):
    (source := tmp_path / "source").write_bytes(content := bytes(range(256)) * 2**14)
    copy = tmp_path / "copy"

    async def sizes_seen():
        copying, sizes = start_task(moving._copy(str(source), str(copy))), set()
        while not copying.done():
            await asyncio.sleep(0)
            sizes.add(copy.stat().st_size)
        return sizes

    assert asyncio.run(sizes_seen()) - {0, len(content)}
    assert copy.read_bytes() == content


def test_a_command_that_is_still_in_the_agents_group_does_not_have_that_signalled(monkeypatch):
    signalled = []
    monkeypatch.setattr(os, "killpg", lambda group, _: signalled.append(group))
    monkeypatch.setattr(os, "getpgid", lambda _: os.getpgrp())
    just_forked = SimpleNamespace(leader=2**22 + 1, pid=2**22 + 1)
    CommandProcess.send_signal(just_forked, signal.SIGTERM)
    assert signalled == [just_forked.leader]
