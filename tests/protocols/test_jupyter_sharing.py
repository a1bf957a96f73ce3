"""An agent on /v1 and a person on the Jupyter API share one kernel, and each gets true answers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import stdout_of, wait_for
from support.jupyter import Client, contents, reply_of, text_of

SLEEP = "import time; time.sleep(600)"


@pytest.fixture
def agent(gateway):
    with gateway.sandbox(metadata={"name": "sales\nagent"}) as sandbox:
        yield sandbox


@pytest.fixture
def person(gateway, agent):
    with Client(gateway, agent.info().kernel_id) as client:
        yield client


@pytest.fixture
def queue(agent):
    """Send the agent's cell, and return its future once the gateway has it."""
    with ThreadPoolExecutor() as threads:

        def send(code, **options):
            before = len(agent.executions.list())
            future = threads.submit(agent.run, code, **options)
            wait_for(lambda: len(agent.executions.list()) > before)
            return future

        yield send
        agent.restart()


def test_each_sees_the_others_variables_and_the_person_sees_the_agents_output(agent, person):
    run = agent.run("import pandas as pd; x = 6; pd.DataFrame({'x': [x]})")
    assert text_of(person.run("y = 7; print(x)")) == "6\n"
    assert stdout_of(agent, "print(x * y)") == "42"
    assert run.results[0].table.rows == [[6]]
    (overheard,) = contents(person.finish(run.id, reply=None), "execute_result")
    assert sorted(overheard["data"]) == ["text/html", "text/plain"]
    assert "y" in str(agent.variables())
    person.run("pass")
    assert "firecell" not in str(person.seen)


def test_an_agent_reaches_a_persons_kernel_by_its_sandbox_id(gateway):
    model = gateway.http.post("/api/kernels").json()
    with Client(gateway, model["id"]) as person:
        person.run("x = 42")
    run = gateway.http.post(f"/v1/sandboxes/{model['sandbox_id']}/executions", json={"code": "print(x)"}).json()
    assert run["stdout"] == "42\n"
    gateway.http.delete(f"/api/kernels/{model['id']}")


def test_a_kernelspec_attaches_and_a_shutdown_spares_the_agents_sandbox(gateway, agent):
    agent.run("x = 42")
    spec = gateway.http.get("/api/kernelspecs").json()["kernelspecs"][agent.id]["spec"]
    assert spec["display_name"] == f"Attach to salesagent ({agent.id[:8]})"
    model = gateway.http.post("/api/kernels", json={"name": agent.id, "env": {"KERNEL_X": "1"}}).json()
    assert (model["id"], model["sandbox_id"]) == (agent.info().kernel_id, agent.id)
    assert gateway.http.delete(f"/api/kernels/{model['id']}").status_code == 204
    assert stdout_of(agent, "import os; print(x, os.getenv('KERNEL_X'))") == "42 None"


def test_an_agents_limit_begins_when_the_persons_cell_ends_however_that_ends(person, queue):
    first = person.submit("input(); open('persons', 'w').close(); print('person'); 1 / 0")
    person.until("input_request")
    waiting = queue("open('agents', 'w').close(); print('agent')", timeout=2)
    time.sleep(2.5)
    person.send("input_reply", {"value": ""}, "stdin")
    assert reply_of(person.finish(first))["ename"] == "ZeroDivisionError"
    run = waiting.result()
    assert (run.status, run.stdout, [file.path for file in run.files]) == ("ok", "agent\n", ["agents"])


def test_an_agents_timeout_spares_the_persons_waiting_cell(person, queue):
    overdue = queue(SLEEP, timeout=1)
    person.until("execute_input")
    cell = person.submit("print('mine')")
    assert overdue.result().status == "timeout"
    assert (text_of(person.finish(cell)), reply_of(person.finish(cell))["status"]) == ("mine\n", "ok")


def test_an_agents_cell_runs_between_a_persons_cells(person, queue):
    person.submit("order = ['first']; input()")
    last = person.submit("print(*order, 'last')")
    person.until("input_request")
    waiting = queue("order.append('agent')")
    person.send("input_reply", {"value": ""}, "stdin")
    assert (text_of(person.finish(last)), waiting.result().status) == ("first agent last\n", "ok")


def test_a_widgets_callback_has_a_turn_of_its_own(person, queue):
    code = "import comm, time\ndef slow(_): print('slow', flush=True); time.sleep(2); open('slow', 'w').close()\n"
    person.run(code + "comm.create_comm(comm_id='c', target_name='t').on_msg(slow)")
    person.send("comm_msg", {"comm_id": "c", "data": {}})
    person.until_text("slow")
    run = queue("print('agent')", timeout=1.5).result()
    assert (run.status, run.stdout, run.files) == ("ok", "agent\n", [])


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (go.wait(), speak())).start()",
        "task = asyncio.create_task(asyncio.to_thread(go.wait)); task.add_done_callback(lambda _: speak())",
    ],
    ids=["thread", "task"],
)
def test_a_persons_background_output_is_not_the_agents(agent, person, start):
    person.run(
        "import asyncio, threading; go, done = threading.Event(), threading.Event()\n"
        f"def speak(): print('person', flush=True); display('shown'); done.set()\n{start}"
    )
    run = agent.run("go.set(); await asyncio.to_thread(done.wait); print('agent')")
    assert (run.stdout, run.results) == ("agent\n", [])
    person.until_text("person")


def test_a_persons_thread_pool_works_for_the_agent(agent, person):
    person.run("from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1); pool.submit(int)")
    assert stdout_of(agent, "pool.submit(print, 'agent').result()") == "agent"


def test_a_client_cannot_answer_for_the_agents_cell_by_taking_its_id(agent, person, queue):
    running = queue("import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('agent')")
    cell = person.submit("print('person')", msg_id=person.until("execute_input")["parent_header"]["msg_id"])
    person.ask("kernel_info", channel="control")
    person.seen.clear()
    agent.files.write("go", b"")
    assert (running.result().stdout, text_of(person.finish(cell))) == ("agent\n", "person\n")


def test_the_agent_can_interrupt_and_restart_a_persons_cell(agent, person):
    cell = person.start(SLEEP)
    agent.interrupt()
    assert reply_of(person.finish(cell))["ename"] == "KeyboardInterrupt"
    cell = person.start(SLEEP)
    agent.restart()
    assert reply_of(person.finish(cell))["ename"] == "KernelRestarted"
    person.until("status", execution_state="restarting")
    assert not agent.run("1").state_lost


def test_a_persons_interrupt_restart_and_crash_are_told_to_the_agent(gateway, agent, person, queue):
    kernel = f"/api/kernels/{agent.info().kernel_id}"
    running = queue(SLEEP)
    person.until("execute_input")
    gateway.http.post(f"{kernel}/interrupt")
    assert running.result().status == "interrupted"
    gateway.http.post(f"{kernel}/restart")
    assert [agent.run("1").state_lost for _ in range(2)] == [True, False]
    person.run("import os; os._exit(1)")
    run = agent.run("1")
    assert (run.status, run.state_lost) == ("ok", True)


def test_a_persons_notebook_gets_only_what_a_stock_kernel_shows(agent, person):
    code = "import matplotlib.pyplot as plt, pandas as pd; display(pd.DataFrame({'a': [1]}))\n"
    messages = person.run(code + "plt.plot([1]); plt.savefig('saved.png'); plt.close(); plt.plot([2]); plt.show()")
    shown = [sorted(one["data"]) for one in contents(messages, "display_data")]
    assert shown == [["text/html", "text/plain"], ["image/png", "text/plain"]]
    assert agent.run("pass").results == []


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("inspect_request", {"code": "odd", "cursor_pos": 3}),
        ("execute_request", {"code": "get_ipython().events.register('post_run_cell', cancel)"}),
    ],
    ids=["inspection", "hook"],
)
def test_a_request_that_breaks_ipykernels_handler_still_gives_up_its_turn(agent, person, kind, content):
    person.run(
        "import asyncio\ndef cancel(*_): raise asyncio.CancelledError\nclass Odd: __repr__ = cancel\nodd = Odd()"
    )
    person.finish(person.send(kind, content), reply=None)
    assert "odd" in str(agent.variables())
