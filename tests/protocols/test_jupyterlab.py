"""Stock clients on a gateway: JupyterLab in Chromium, and nbclient on jupyter_server's gateway client."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from support import REPOSITORY, TOKEN, stdout_of, wait_for
from support.browser import CHROMIUM, LAB_TOKEN, NO_NETWORK, TIMEOUT_MS, Lab, Notebook
from support.jupyter import Client, text_of


@pytest.fixture(scope="module")
def lab(gateway, tmp_path_factory):
    running = Lab(gateway, tmp_path_factory.mktemp("lab"))
    yield running
    running.stop()


@pytest.fixture(scope="module")
def page(lab):
    if not CHROMIUM:
        pytest.skip("JupyterLab is driven through Chromium, which is not on PATH")
    kernelspec = {"name": "python3", "display_name": "Python 3"}
    blank = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernelspec})
    nbformat.write(blank, lab.root / "analysis.ipynb")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK)
        opened = browser.new_page(viewport={"width": 1000, "height": 760})
        opened.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        opened.on("dialog", lambda leaving: leaving.accept())
        opened.goto(f"{lab.url}/lab/tree/analysis.ipynb?token={LAB_TOKEN}")
        yield opened
        browser.close()


@pytest.fixture
def notebook(page):
    """One page serves all the tests, because JupyterLab takes long to load."""
    return Notebook(page).clear()


def test_cells_show_text_tables_and_charts_and_save_nothing_of_ours(lab, notebook):
    expect(notebook.run("import socket; print(socket.gethostname())")).to_contain_text(re.compile("sb[0-9a-f]{20}"))
    table = notebook.run("import pandas as pd; sales = pd.DataFrame({'eur': [3, 5]}, ['North', 'South']); sales")
    expect(table.locator("table")).to_contain_text("South")
    expect(notebook.run("sales.plot.bar();").locator("img")).to_be_visible()
    notebook.command("docmanager:save")
    saved = lab.root / "analysis.ipynb"
    wait_for(lambda: "image/png" in saved.read_text())
    assert "vnd.firecell" not in saved.read_text()


def test_completion_and_inspection(notebook):
    expect(notebook.run("zebra_one, zebra_two = 'stripes', 2; print('set')")).to_contain_text("set")
    editor = notebook.panel.locator(".cm-content").last
    editor.fill("zebra_")
    editor.press("Tab")
    expect(notebook.page.locator(".jp-Completer:visible")).to_contain_text("zebra_two")
    editor.press("Escape")
    editor.fill("zebra_one")
    editor.press("Shift+Tab")
    expect(notebook.page.locator(".jp-Tooltip")).to_contain_text("stripes")
    editor.press("Escape")


def test_a_slider_runs_its_callback(notebook):
    output = notebook.run("from ipywidgets import interact\ninteract(lambda n=4: print('square', n * n), n=(0, 9));")
    expect(output).to_contain_text("square 16")
    output.locator(".noUi-handle").press("ArrowRight")
    expect(output).to_contain_text("square 25")
    expect(output).not_to_contain_text("square 16")


def test_binary_widgets_upload_and_the_connection_survives_what_it_cannot_take(notebook):
    image = notebook.run("import ipywidgets; ipywidgets.Image(value=bytes(range(256)))")
    expect(image).to_contain_text("binary data is left out")
    expect(notebook.run("display({'text/html': 'x' * 11 * 2**20}, raw=True)")).to_contain_text("at most 10 MiB")
    output = notebook.run("upload = ipywidgets.FileUpload(); upload")
    with notebook.page.expect_file_chooser() as choosing:
        output.get_by_role("button", name="Upload").click()
    choosing.value.set_files({"name": "all.bin", "mimeType": "application/octet-stream", "buffer": bytes(range(256))})
    expect(output).to_contain_text("Upload (1)")
    expect(notebook.run("print(upload.value[0].content == bytes(range(256)))")).to_contain_text("True")


def test_a_prompt_works_again_after_an_interrupt(notebook):
    first = notebook.run("input('first?')")
    expect(first.locator(".jp-Stdin-input")).to_be_visible()
    notebook.interrupt(first)
    second = notebook.run("print(input('second?').upper())")
    second.locator(".jp-Stdin-input").fill("yes")
    second.locator(".jp-Stdin-input").press("Enter")
    expect(second).to_contain_text("YES")


def test_endless_output_is_cut_and_can_be_interrupted(notebook):
    # Each line overwrites the last, because JupyterLab would take long to draw even the part that passes.
    output = notebook.run("while True: print(('x' * 999 + '\\r') * 50_000, end='')")
    expect(output).to_contain_text("output is cut here")
    notebook.interrupt(output)
    expect(notebook.run("print(6 * 7)")).to_contain_text("42")


def test_a_restart_gives_a_new_kernel_with_no_crash_dialog(notebook):
    expect(notebook.run("x = 1; print('sleeping', flush=True); import time; time.sleep(600)")).to_contain_text("sleep")
    with notebook.page.expect_response(re.compile("/restart")):
        notebook.command("notebook:restart-kernel")
        notebook.dialog.get_by_role("button", name="Confirm Kernel Restart").click()
    notebook.wait_until_idle()
    expect(notebook.run("x")).to_contain_text("NameError")
    expect(notebook.dialog).to_have_count(0)


def test_a_crash_shows_its_cause_and_the_dialog(notebook):
    output = notebook.run("import os; os._exit(7)")
    expect(notebook.dialog).to_contain_text("appears to have died")
    notebook.dialog.get_by_role("button").click()
    expect(output).to_contain_text("exited with code 7")
    notebook.wait_until_idle()
    expect(notebook.run("print(6 * 7)")).to_contain_text("42")


def test_a_reload_during_output_keeps_the_cell_running_and_widgets_return(gateway, lab, notebook):
    expect(notebook.run("import ipywidgets; ipywidgets.IntSlider()").locator(".noUi-handle")).to_be_visible()
    code = "import os, time\nwhile not os.path.exists('stop'): print('tick', flush=True); time.sleep(0.2)"
    expect(notebook.run(f"{code}\nend = 'whole'")).to_contain_text("tick")
    notebook.page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
    notebook.page.reload()
    expect(notebook.panel.locator(".jp-CodeCell")).to_have_count(3)
    kernel = lab.http.get("/api/sessions").json()[0]["kernel"]
    gateway.http.put(f"/v1/sandboxes/{kernel['sandbox_id']}/files/stop", content=b"")
    notebook.wait_until_idle()
    expect(notebook.run("print(end)")).to_contain_text("whole")
    expect(notebook.panel.locator(".noUi-handle")).to_be_visible()


def test_a_person_attaches_to_an_agents_sandbox_from_the_kernel_picker(gateway, lab, notebook):
    with gateway.sandbox(metadata={"name": "sales agent"}) as agent:
        agent.run("import pandas as pd; sales = pd.Series([3.5, 5, 4.2, 2], ['North', 'South', 'East', 'West'])")
        notebook.page.evaluate("window.jupyterapp.serviceManager.kernelspecs.refreshSpecs()")
        notebook.command("notebook:change-kernel")
        notebook.dialog.locator("select").select_option(label=f"Attach to sales agent ({agent.id[:8]})")
        notebook.dialog.get_by_role("button", name="Select").click()
        wait_for(lambda: gateway.http.get(f"/api/kernels/{agent.info().kernel_id}").json()["connections"])
        notebook.wait_until_idle()
        expect(notebook.run("best = sales.idxmax()  # the agent made `sales`\nbest")).to_contain_text("South")
        assert stdout_of(agent, "print(best)") == "South"
        chart = notebook.run(
            "from ipywidgets import interact\n\n@interact(top=(1, 4))\ndef show(top=3):\n"
            "    sales.nlargest(top).plot.barh(figsize=(6, 2), title='Sales')"
        )
        expect(chart.locator("img")).to_be_visible()
        notebook.page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
        assert nbformat.read(lab.root / "analysis.ipynb", 4).metadata.kernelspec.name == "python3"
        if os.environ.get("UPDATE_SCREENSHOT"):
            notebook.command("application:toggle-left-area")
            notebook.wait_until_idle()
            notebook.page.wait_for_timeout(1000)
            notebook.page.screenshot(path=REPOSITORY / "docs/clients/jupyterlab.png")
        notebook.command("notebook:create-console")
        console = notebook.page.locator(".jp-ConsolePanel")
        console.locator(".jp-CodeConsole-banner", has_text="IPython").click(button="right")
        notebook.page.get_by_text("Show All Kernel Activity").click()
        notebook.dialog.get_by_role("button", name="Show All Activity").click()
        expect(notebook.dialog).to_have_count(0)
        agent.run("print('as it', 'runs')")
        expect(console).to_contain_text("as it runs")
        notebook.page.evaluate("[...window.jupyterapp.shell.widgets()].find(one => one.console).dispose()")
        notebook.panel.locator(".cm-content").last.click()
        with notebook.page.expect_response(lambda response: response.request.method == "DELETE"):
            notebook.command("notebook:shutdown-kernel")
        assert stdout_of(agent, "print(best)") == "South"
    notebook.page.evaluate(
        "window.jupyterapp.shell.currentWidget.sessionContext.changeKernel({name: 'python3'}).then(() => {})"
    )


def test_the_stock_client_misses_nothing_when_it_reconnects(lab):
    kernel_id = lab.http.post("/api/kernels", json={"name": "python3"}).json()["id"]
    with Client(lab, kernel_id, token=LAB_TOKEN) as client:
        cell = client.submit("import time\nfor n in range(1, 31): print(n, flush=True); time.sleep(0.08)")
        client.until_text("10\n")
        # The gateway hangs up on this, and the server between comes back after a second or two.
        client.socket.send("not a message")
        assert text_of(client.finish(cell)).split() == [str(number) for number in range(1, 31)]
    assert "Lost connection to Gateway" in lab.log.read_text()
    lab.http.delete(f"/api/kernels/{kernel_id}")


def test_a_browser_that_returns_is_not_ousted_by_its_own_dead_connection(lab):
    kernel_id = lab.http.post("/api/kernels", json={"name": "python3"}).json()["id"]
    with Client(lab, kernel_id, token=LAB_TOKEN) as dead:
        cell = dead.submit("import time\ninput()\nfor n in range(40): print(n, flush=True); time.sleep(0.1)")
        dead.until("input_request")
        with Client(lab, kernel_id, token=LAB_TOKEN, session=dead.session) as returned:
            returned.send("input_reply", {"value": ""}, "stdin")
            assert text_of(returned.finish(cell)).split() == [str(number) for number in range(40)]
    lab.http.delete(f"/api/kernels/{kernel_id}")


def test_a_stopping_jupyter_server_ends_only_the_kernels_that_it_started(gateway, tmp_path):
    with gateway.sandbox() as agent:
        lab = Lab(gateway, tmp_path)
        try:
            own, visited = (lab.http.post("/api/kernels", json={"name": name}).json() for name in ("python3", agent.id))
            assert {one["id"] for one in lab.http.get("/api/kernels").json()} == {own["id"], visited["id"]}
            assert lab.http.get("/kernelspecs/python3/logo-svg.svg").text.startswith("<svg")
            assert lab.http.post("/api/kernels", json={"name": "julia"}).status_code == 404
        finally:
            lab.stop()
        assert "there is no kernelspec 'julia'" in lab.log.read_text()
        assert gateway.http.get(f"/api/kernels/{own['id']}").status_code == 404
        assert (visited["sandbox_id"], agent.run("1").status) == (agent.id, "ok")


NBCLIENT = """
import functools, json, os, sys, nbclient, nbformat, websocket
from jupyter_server.gateway.managers import GatewayKernelManager
header = ["Authorization: token " + os.environ["JUPYTER_GATEWAY_AUTH_TOKEN"]]
websocket.create_connection = functools.partial(websocket.create_connection, header=header)
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in sys.argv[1:]])
nbclient.execute(notebook, kernel_name="python3", kernel_manager_class=GatewayKernelManager, allow_errors=True)
print(json.dumps([cell.outputs for cell in notebook.cells]))
"""


def test_nbclient_runs_a_notebook_once_its_websocket_is_given_the_token(gateway):
    environment = {**os.environ, "JUPYTER_GATEWAY_URL": gateway.url, "JUPYTER_GATEWAY_AUTH_TOKEN": TOKEN}
    command = [sys.executable, "-c", NBCLIENT, "import os; print(os.getcwd())", "1 / 0", "6 * 7"]
    (printed,), (error,), (value,) = json.loads(subprocess.check_output(command, env=environment, timeout=100))
    assert (printed["text"], error["ename"]) == ("/home/user\n", "ZeroDivisionError")
    assert value["data"] == {"text/plain": "42"}
