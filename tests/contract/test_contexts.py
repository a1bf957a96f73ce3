"""Several kernels in one sandbox, variables for one cell, and Bash. test_polyglot.py has the other languages."""

import asyncio
import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import (
    AsyncSandbox,
    CapacityExceeded,
    ContextNotFound,
    InvalidRequest,
    LanguageUnavailable,
    Sandbox,
    SandboxFailed,
    VariablesNotCarried,
)
from firecell._sandbox import contexts
from firecell_guest._agent.languages.adapters import Bash
from support import file_exists, wait_for
from support.hooks import ObedientHook, executions, serving, write_config
from support.kernel import BASH
from support.restart import Site

UNTIL_GO = "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.01)\nos.remove('/tmp/go')\n"
GO = "open('/tmp/go', 'w').close()"


def printed(box, code, **where):
    run = box.run(code, **where)
    assert run.status == "ok", run.error
    return run.stdout.strip()


def begun(box, code, **where):
    """Return once the cell is running."""
    line = "echo begun" if where.get("language") else "print('begun', flush=True)"
    cell = box.submit(f"{line}\n{code}", **where).id
    wait_for(lambda: box.executions.output(cell))
    return cell


def add_kernelspec(box, spec):
    box.files.write(f".local/share/jupyter/kernels/{spec['language']}/kernel.json", json.dumps(spec))


@pytest.mark.on_firecracker
def test_contexts_have_their_own_variables_counts_and_folders_and_share_files(where):
    with Sandbox(**where, env={"REGION": "north"}) as box:
        box.run("x = 'first'")
        second, third = box.contexts.create(cwd="work/a"), box.contexts.create("python")
        assert [(one.id, one.language, one.cwd, one.is_default) for one in box.contexts.list()] == [
            ("python", "python", "/home/user", True),
            (second.id, "python", "/home/user/work/a", False),
            (third.id, "python", "/home/user", False),
        ]
        run = box.run("import os; x = 'second'; open('f', 'w').write(os.environ['REGION'])", context=second)
        assert (run.execution_count, [one.path for one in run.files], run.processes) == (1, ["work/a/f"], [])
        assert box.run("x", context=third.id).error.name == "NameError"
        assert printed(box, "print(x, open('work/a/f').read())", language="python") == "first north"

        table = box.run("import pandas as pd; pd.DataFrame({'n': range(500)})", context=second).results[0].table
        assert box.tables.page(table, offset=499).rows == [[499]]

        box.contexts.restart(second)
        run = box.run("import os; print('x' in dir(), os.getcwd(), os.environ['REGION'])", context=second)
        assert (run.stdout, run.execution_count, run.state_lost) == ("False /home/user/work/a north\n", 1, False)
        box.contexts.remove(second)
        assert [one.id for one in box.contexts.list()] == ["python", third.id]
        assert [one.context for one in box.executions.list()][:3] == ["python", second.id, third.id]
        kinds = [cell["cell_type"] for cell in json.loads(box.notebook())["cells"]]
        assert kinds == ["code", "markdown", "markdown", "code", "markdown", "markdown"]

        for missing in (second.id, "..", "r"):
            for act in (box.contexts.restart, box.contexts.interrupt, box.contexts.remove):
                with pytest.raises(ContextNotFound):
                    act(missing)
        with pytest.raises(ContextNotFound):
            box.run("1", context=second)
        with pytest.raises(InvalidRequest, match="only one"):
            box.run("1", context=third, language="python")
        with pytest.raises(InvalidRequest, match="restart it"):
            box.contexts.remove("python")
        with pytest.raises(InvalidRequest, match="cwd"):
            box.contexts.create(cwd="work/a/f")
        assert printed(box, "print(x)") == "first"


def test_a_cells_own_variables_last_for_that_cell(new_box):
    show = "import os; print(os.getenv('A'), os.getenv('B'))"
    with new_box(env={"A": "sandbox"}) as box:
        for context in (None, box.contexts.create()):
            assert printed(box, show, context=context, env={"A": "cell", "B": "é\n'"}) == "cell é\n'"
            assert box.run("import time; time.sleep(60)", context=context, env={"B": "1"}, timeout=0.1).error
            assert printed(box, show, context=context) == "sandbox None"


def test_cells_of_two_contexts_run_at_once_and_each_lists_what_changed_meanwhile(box):
    other = box.contexts.create()
    slow = begun(box, f"open('before', 'w').close()\n{UNTIL_GO}print('slow')", context=other)
    queued = box.submit("print('queued')", context=other).id
    wait_for(lambda: file_exists(box, "before"))
    quick = box.run("open('during', 'w').close(); print('quick')")
    assert [one.status for one in box.executions.list()] == ["running", "waiting", "ok"]
    box.run(GO)
    assert [one.path for one in quick.files] == ["during"]
    assert [one.path for one in box.executions.get(slow).files] == ["before", "during"]
    assert box.executions.get(queued).files == []
    assert [box.executions.output(one) for one in (slow, queued, quick.id)] == ["begun\nslow\n", "queued\n", "quick\n"]


def test_an_interrupt_a_restart_or_a_death_is_of_one_context_alone(box):
    other = box.contexts.create()
    start = "import os, psutil, subprocess; child = subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    child = printed(box, f"{start}; print(child)", context=other)
    steady, stopped = begun(box, UNTIL_GO, context=other), begun(box, "while True: pass")
    box.contexts.interrupt("python")
    assert box.executions.get(stopped).status == "interrupted"
    box.restart()
    box.run(GO)
    assert (box.executions.get(steady).status, box.executions.get(steady).state_lost) == ("ok", False)
    assert printed(box, "print(psutil.Process(child).status())", context=other) == "sleeping"

    stopped = begun(box, "while True: pass", context=other)
    box.interrupt()
    assert box.executions.get(stopped).status == "interrupted"

    box.run(start)
    box.contexts.restart(other)
    wait_for(lambda: printed(box, f"print(psutil.pid_exists({child}))") == "False")
    died = box.run("import os; os._exit(3)", context=other)
    assert (died.status, died.state_lost, "code 3" in died.error.message) == ("died", True, True)
    run = box.run("print(psutil.Process(child).status())")
    assert (run.stdout, run.state_lost) == ("sleeping\n", False)

    running, waiting = begun(box, "while True: pass", context=other), box.submit("open('ran', 'w')", context=other).id
    box.contexts.remove(other)
    assert [box.executions.get(one).error.name for one in (running, waiting)] == ["ContextRemoved", "ContextNotFound"]
    assert not file_exists(box, "ran")


def test_snapshots_keep_the_contexts_and_their_variables(box):
    kept = box.contexts.create(cwd="/tmp")
    box.run("import os; x = [1]", context=kept)
    saved = box.checkpoint()
    failed = box.run("x.append(2); open('f', 'w'); 1 / 0", context=kept, atomic=True)
    assert (failed.rolled_back, failed.state_lost) == (True, False)
    assert printed(box, "print(x, os.path.exists('f'))", context=kept) == "[1] False"

    later = box.contexts.create()
    box.contexts.remove(kept)
    box.rollback(saved)
    assert [one.id for one in box.contexts.list()] == ["python", kept.id]
    with pytest.raises(ContextNotFound):
        box.run("1", context=later)

    cell = begun(box, f"{UNTIL_GO.replace('/tmp', '/home/user')}x.append(3)", context=kept)
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(box.pause)
        box.files.write("go", "")
        assert pausing.result().state == "paused"
    assert box.executions.get(cell).status == "ok"
    with box.fork()[0] as child:
        draw = "import random; print(x, os.getcwd(), random.random())"
        mine, its = (printed(one, draw, context=kept).rpartition(" ") for one in (box, child))
    assert mine[0] == its[0] == "[1, 3] /tmp"
    assert mine[2] != its[2]
    box.checkpoints.delete(saved)


def test_the_number_of_contexts_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(contexts, "MAX_CONTEXTS", 3)

    async def main():
        async with AsyncSandbox(backend=backend) as box:
            made = await asyncio.gather(*(box.contexts.create() for _ in range(3)), return_exceptions=True)
            assert [type(one) for one in made].count(CapacityExceeded) == 1
            await box.contexts.remove((await box.contexts.list())[1])
            assert (await box.run("print(1)", context=await box.contexts.create())).stdout == "1\n"

    asyncio.run(main())


def test_a_context_for_which_no_processes_are_left_is_refused_and_the_sandbox_lives_on(new_box):
    hog = "import subprocess; children = []\nwhile True: children.append(subprocess.Popen(['sleep', '600']))"
    with new_box(limits={"processes": 4}) as box:
        # First the fork fails, and then one of the new kernel's threads.
        for code in (hog, "for child in children: child.kill(); child.wait()"):
            box.run(code)
            with pytest.raises(SandboxFailed, match="the context has no kernel"):
                [box.contexts.create() for _ in range(8)]
        assert int(printed(box, "print(len(children))")) > 0


def test_a_missing_or_broken_kernel_is_explained_and_costs_nothing(box):
    box.run("x = 1")
    run = box.run("1", language="ts")
    assert (run.status, run.error.name, "`polyglot`" in run.error.message) == ("error", "LanguageUnavailable", True)
    with pytest.raises(LanguageUnavailable, match="polyglot"):
        box.contexts.create("js")
    add_kernelspec(box, {"argv": ["sh", "-c", "echo no such module >&2"], "language": "typescript"})
    with pytest.raises(SandboxFailed, match="no such module"):
        box.contexts.create("ts")
    assert [one.id for one in box.contexts.list()] == ["python"]
    run = box.run("1", language="ts")
    assert (run.status, "no such module" in run.error.message) == ("died", True)
    assert printed(box, "print(x)") == "1"


@pytest.mark.process_only
def test_hooks_audit_and_masking_hold_in_a_context_and_it_outlives_its_gateway(backend, tmp_path):
    hook = ObedientHook()
    with serving(hook) as url, Site(tmp_path, backend) as site:
        tables = f"[[hooks.before]]\nurl = '{url}'\n[masking]\npatterns = ['hunter[0-9]']"
        site.start(config := f"--config={write_config(tmp_path, tables)}")
        box = site.create()
        context = site.ask("POST", f"sandboxes/{box}/contexts", 201)["id"]
        site.ask("POST", f"sandboxes/{box}/contexts", 201)
        assert site.run(box, "x = 1 # before:deny", context=context)["denied"] == "before"
        run = site.run(box, "import os; print(os.getenv('KEY'))", context=context, env={"KEY": "hunter2"}, mask=True)
        assert (run["status"], "hunter" in run["stdout"]) == ("ok", False)
        details = {"context": context, "language": "python", "env": ["KEY"]}
        assert hook.last("before")["submission"]["details"] == details

        cell = site.begin(box, f"y = 2\n{UNTIL_GO}print('end')", context=context)
        waiting = site.submit(box, "print(y, 'x' in dir())", context=context)
        listed = site.ask("GET", f"sandboxes/{box}/contexts")
        paused = site.create()
        used, unused = (site.ask("POST", f"sandboxes/{paused}/contexts", 201)["id"] for _ in range(2))
        site.run(paused, "z = 3", context=used)
        site.ask("POST", f"sandboxes/{paused}/pause")
        site.restart(config)
        assert site.ask("GET", f"sandboxes/{box}/contexts") == listed
        site.run(box, GO)
        assert [site.outcome(box, one)["stdout"] for one in (cell, waiting)] == ["begun\nend\n", "2 False\n"]

        assert site.run(paused, "print(z)", context=used)["stdout"] == "3\n"
        assert site.run(paused, "print(4)", context=unused)["stdout"] == "4\n"
        with Sandbox.connect(box, site.gateway.url, "test-token") as handle:
            assert [(one.status, one.details) for one in executions(handle)][1] == ("ok", details)
            handle.close()


# The other backends' default image has no bash_kernel.
@pytest.mark.process_only
def test_bash_keeps_its_state_and_tells_the_truth(new_box):
    with new_box(env={"A": "sandbox"}) as box:
        add_kernelspec(box, BASH)

        def bash(code, **options):
            return box.run(code, language="bash", **options)

        run = bash("\ufeffx=5\r\ncat > f <<E\r\n\té!\r\nE\r\ncat; cat f")
        assert (run.status, run.stdout, run.execution_count) == ("ok", "\té!\n", 1)
        assert [one.path for one in run.files] == ["f"]
        assert [(one.id, one.is_default) for one in box.contexts.list()] == [("python", True), ("bash", True)]
        assert bash("printenv A B", env={"A": "it's", "B": "$(b)"}).stdout == "it's\n$(b)\n"
        run = bash("printenv A B")
        assert (run.stdout, run.execution_count, run.error.name) == ("sandbox\n", 3, "ExitStatus")
        assert run.error.message.endswith("code 1.")
        assert bash("PS1='$ ' PROMPT_COMMAND=:; exec >/tmp/log 2>&1; (exit 4)").error.message.endswith("code 4.")
        assert "unexpected EOF" in bash("echo 'open").stdout

        cell = begun(box, "while :; do :; done; x=6", language="bash")
        box.contexts.interrupt("bash")
        assert box.executions.get(cell).status == "interrupted"
        assert bash("echo $x").stdout == "5\n"

        other = box.contexts.create()
        box.run("lines = (n for n in 'ab'); y = 1", context=other)
        named = rf"all variables of the context `bash` .*the variable `lines` of the context `{other.id}`"
        with pytest.raises(VariablesNotCarried, match=named):
            box.fork()
        run = box.run("x=7", language="bash", atomic=True)
        assert (run.error.name, "`accept_loss`" in run.error.message) == ("VariablesNotCarried", True)
        assert box.pause().lost_variables == ["bash:*", f"{other.id}:lines"]
        assert bash("echo $x").stdout == "5\n"
        with box.fork(accept_loss=True)[0] as child:
            run = child.run("print(y)", context=other)
            assert (run.stdout, len(run.losses), bool(re.match(named, "; ".join(run.losses)))) == ("1\n", 2, True)
            run = child.run('echo "[$x]"', language="bash")
            assert (run.stdout, run.state_lost, run.execution_count) == ("[]\n", True, 1)

        run = bash("echo bye; exit 3")
        assert (run.status, run.stdout.split()[0], run.state_lost, run.files) == ("died", "bye", True, [])
        assert run.error.message.startswith("The shell exited with code 3.")


def test_any_text_reaches_bash_as_it_is():
    luck = random.Random(7)
    texts = ["".join(luck.choices("a1f'\"\\$`!\n\t\r é😀%x;#(", k=luck.randint(0, 12))) for _ in range(200)]
    script = "\n".join(f"{Bash().set_variables({'V': text})}; printf '%s\\0' \"$V\"" for text in texts)
    assert (
        subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]
        == texts
    )
