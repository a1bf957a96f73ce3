"""What a kernel displays runs no script in JupyterLab's page, unless --trust-output allows it."""

import contextlib
from types import SimpleNamespace

import nbformat
import pytest
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect, sync_playwright

from support import Gateway
from support.browser import CHROMIUM, LAB_TOKEN, NO_NETWORK, TIMEOUT_MS, Lab, Notebook
from support.jupyter import Client
from support.kernel import install

PRELUDE = """
import comm, ipywidgets as w
from IPython.display import *
mark = lambda name: f"top.marks.add(`{name}`)"
img = lambda name: f"<img src=x onerror={mark(name)}>"
raw = lambda bundle: display(bundle, raw=True)
def shown(widget): display(widget); return widget
def twice(first, second):
    kernel = get_ipython().kernel
    content = '{"metadata": {}, "data": %s, "data": %s}' % (first, second)
    kernel.session.send(kernel.iopub_socket, "display_data", content.encode(), kernel.get_parent())
"""
# Each sets the mark of its name, if it is trusted.
ATTEMPTS = {
    "javascript": "display(Javascript(mark(name)))",
    "script": "display(HTML(f'<script>{mark(name)}</script>'))",
    "handler": "display(HTML(img(name)))",
    "lines": "raw({'text/html': ['calm', img(name)]})",
    "update": "display(HTML('calm'), display_id=True).update(HTML(img(name)))",
    "frame": "raw({'text/html': f'<iframe srcdoc=\"{img(name)}\"></iframe>'})",
    "link": "display(HTML(f'<a href=\"javascript:{mark(name)}\" onmouseover={mark(name)}>touch</a>'))",
    "markdown": "display(Markdown(f'<div>{img(name)}</div>'))",
    "formula": "display(Markdown(f'![touch](http://127.0.0.1:1/$\"onerror={mark(name)}//$)'))",
    "duplicate": """twice('{"text/plain": "calm"}', '{"text/\\\\u0068tml": "%s"}' % img(name))""",
    "page": "get_ipython().payload_manager.write_payload(dict(source='page', data={'text/html': img(name)}))",
    "widget": "display(w.HTML(img(name)))",
    "widget-update": "shown(w.HTMLMath()).value = img(name)",
    "widget-list": "shown(w.HTML()).comm.send({'method': 'update', 'state': {'value': [img(name)]}})",
    "widget-view": "display(w.Text(img(name), _view_name='HTMLView'))",
    "widget-link": "w.jsdlink((w.Text(img(name)), 'value'), (shown(w.HTML()), 'value'))",
    "widget-output": "shown(w.Output()).append_display_data(Javascript(mark(name)))",
}
ORDINARY = """
import pandas as pd, matplotlib.pyplot as plt
table = pd.DataFrame({'eur': [3, 5]}, ['North', 'South'])
display(table, table.style.highlight_max(color='gold'))
display(Markdown('**Bold** and $a_1 * b_2 * c$'), Markdown('A [link](https://example.com) and $x_1 * y_1 * z < 2$'))
bar = w.HTML()
display(w.HBox([w.HTML('<b>Rows</b>'), w.IntProgress(60), bar]), w.IntSlider(4, description='a<b'))
bar.value = '3/5 [00:01&lt;00:02]'
display(HTML('<p id=drawn></p><script>drawn.textContent = `drawn from ${origin} ${document.baseURI}`</script>'))
table.plot.barh(figsize=(4, 1)); plt.show()
"""
SETTLED = """() => [...document.querySelectorAll('.jp-OutputArea img')].every(one => one.complete)"""


@pytest.fixture(scope="module")
def trusting_gateway(backend, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("trusting"), f"--backend={backend}", "--pool=1", "--trust-output") as running:
        yield running


@pytest.fixture(scope="module")
def page(trusting_gateway, tmp_path_factory):
    """JupyterLab with two installed kernels. Their gateway trusts output, so each kernelspec decides."""
    if not CHROMIUM:
        pytest.skip("JupyterLab is driven through Chromium, which is not on PATH")
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_DATA_DIR", str(home / ".local/share/jupyter"))
        patch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
        install("guarded", url=trusting_gateway.url)
        install("trusted", url=trusting_gateway.url, trust_output=True)
    lab = Lab(SimpleNamespace(url=""), home)
    try:
        for name in ("guarded", "trusted"):
            metadata = {"kernelspec": {"name": name, "display_name": name}}
            blank = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=metadata)
            nbformat.write(blank, lab.root / f"{name}.ipynb")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK)
            opened = browser.new_page(viewport={"width": 1100, "height": 1500})
            opened.set_default_timeout(TIMEOUT_MS)
            expect.set_options(timeout=TIMEOUT_MS)
            opened.goto(f"{lab.url}/lab/tree/guarded.ipynb?token={LAB_TOKEN}")
            Notebook(opened).wait_until_idle()
            yield opened
            browser.close()
    finally:
        lab.stop()


def test_ordinary_output_looks_as_it_should(page):
    output = Notebook(page).clear().run(f"{PRELUDE}{ORDINARY}")
    expect(output.locator("table.dataframe")).to_contain_text("South")
    expect(output.locator("td[id^=T_]").last).to_have_css("background-color", "rgb(255, 215, 0)")
    expect(output.locator("strong")).to_have_text("Bold")
    expect(output.get_by_role("link")).to_have_attribute("href", "https://example.com")
    expect(output.locator("mjx-container")).to_have_count(2)
    expect(output.locator(".widget-html-content")).to_have_text(["Rows", "3/5 [00:01<00:02]"])
    expect(output.locator(".noUi-handle")).to_be_visible()
    expect(output.locator("img")).to_be_visible()
    drawn = output.frame_locator("iframe").locator("#drawn")
    expect(drawn).to_contain_text("drawn from null")
    assert LAB_TOKEN not in drawn.text_content()


@pytest.mark.parametrize("kernel", ["guarded", "trusted"])
def test_output_reaches_the_page_only_if_it_is_trusted(page, kernel):
    path = f"{kernel}.ipynb"
    # A notebook behind another still counts as visible.
    page.evaluate(
        "path => { const one = jupyterapp.shell.currentWidget; one.context.path === path || one.dispose() }", path
    )
    page.evaluate("path => { window.jupyterapp.commands.execute('docmanager:open', {path}) }", path)
    page.wait_for_function("path => window.jupyterapp.shell.currentWidget?.context?.path === path", arg=path)
    page.evaluate("window.marks = new Set()")
    notebook = Notebook(page).clear()
    attempts = "".join(f"name = {name!r}; {code}\n" for name, code in ATTEMPTS.items())
    output = notebook.run(f"{PRELUDE}{attempts}display(w.Label('the ' + 'end'))")
    expect(output).to_contain_text("the end")
    notebook.wait_until_idle()
    if kernel == "trusted":
        output.get_by_text("touch").dispatch_event("mouseover")
        page.wait_for_function(SETTLED)
        # The assertion below names those that are missing.
        with contextlib.suppress(BrowserTimeout):
            page.wait_for_function(f"marks.size >= {len(ATTEMPTS)}")
    else:
        expect(output).to_contain_text("'application/javascript' output is left out")
        for frame in page.frames:
            frame.wait_for_load_state()
        page.wait_for_function(SETTLED)
        for frame in page.frames:
            for link in frame.get_by_role("link", name="touch").all():
                link.dispatch_event("mouseover")
                link.dispatch_event("click")
    assert set(page.evaluate("[...marks]")) == (set(ATTEMPTS) if kernel == "trusted" else set())


def test_a_gateway_guards_its_jupyter_clients_and_leaves_v1_alone(gateway, trusting_gateway):
    code = "display({'application/javascript': 'run()'}, raw=True)"
    for server, expected in [(gateway, "text/plain"), (trusting_gateway, "application/javascript")]:
        with server.sandbox() as box, Client(server, box.info().kernel_id) as client:
            (shown,) = [one for one in client.run(code) if one["header"]["msg_type"] == "display_data"]
            assert list(shown["content"]["data"]) == [expected]
            assert box.run(code).results[0].mime == {"application/javascript": "run()"}
