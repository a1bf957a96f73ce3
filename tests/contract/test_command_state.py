"""What snapshots, restarts and a sandbox's end do to commands."""

from firecell import WatchEvent
from support import wait_for
from support.command import ECHO, read_until, result_of, started
from support.hooks import executions


def keeps_processes(box):
    return "processes" in box.info().abilities.keeps


def test_a_command_outlasts_its_kernel_and_a_checkpoint_and_goes_back_with_a_rollback(box):
    command, events = started(box, ECHO, stdin=True)
    box.restart()
    assert box.run("import os; os._exit(1)").status == "died"
    assert box.run("1").status == "ok"
    with box.files.watch() as watch:
        saved = box.checkpoint()
        if keeps_processes(box):
            assert watch.get(30).type == "overflow"
        box.commands.run("touch after")
        assert watch.get(30) == WatchEvent(type="create", path="after")
    command.write("later\n")
    assert read_until(events, "later\n") == "later\n"
    newer, its_events = started(box, ECHO, stdin=True)
    box.rollback(saved)
    assert (result_of(its_events).status, result_of(events).status) == (
        "lost",
        "detached" if keeps_processes(box) else "lost",
    )
    assert [one.id for one in box.commands.list()] == [command.id] * keeps_processes(box)
    if keeps_processes(box):
        command.close_stdin()
        assert command.wait().stdout == "ready\n"
    wait_for(lambda: {one.execution_id: one.status for one in executions(box)}[newer.id] == "died")


def test_a_pause_keeps_a_command_and_a_fork_does_where_snapshots_are_exact(box):
    command, events = started(box, ECHO, stdin=True)
    with box.fork(accept_loss=True)[0] as child:
        if keeps_processes(box):
            (copy := child.commands.get(command.id)).write("child\n")
            copy.close_stdin()
            assert copy.wait().stdout == "ready\nchild\n"
        else:
            assert child.commands.list() == []
    with box.files.watch() as watch:
        box.pause()
        assert {event.type for event in watch} <= {"overflow"}
    ending = result_of(events)
    assert (ending.status, ending.exit_code) == ("detached", None)
    assert box.info().state == "paused"
    command.write("woken\n")
    command.close_stdin()
    assert command.wait().stdout == "ready\nwoken\n"
    assert [one.status for one in executions(box)] == ["ok"]


def test_a_terminal_goes_on_through_a_checkpoint_and_a_pause(box):
    shell = box.commands.start(["bash", "--norc"], terminal=(24, 80), input="kept=7; echo $((6 * kept))\n", timeout=100)
    read_until(events := shell.follow(), "42")
    box.checkpoint()
    shell.write("echo $((7 * kept))\n")
    read_until(events, "49")
    box.pause()
    shell.resize(33, 44)
    shell.write("stty size; exit $kept\n")
    result = shell.wait()
    assert (result.exit_code, "33 44" in result.stdout) == (7, True)


def test_a_sandbox_is_not_idle_while_a_command_is_awaited(new_box):
    with new_box(pause_after=0.2) as box:
        assert box.commands.run("sleep 0.6; echo done").stdout == "done\n"
        wait_for(lambda: box.info().state == "paused")


def test_a_reader_and_the_trail_are_told_of_the_sandboxs_end(box):
    _, events = started(box, ECHO, stdin=True)
    box.close()
    ending = result_of(events)
    assert (ending.status, ending.exit_code) == ("lost", None)
    assert "destroyed" in ending.message
    assert [one.status for one in executions(box)] == ["died"]
