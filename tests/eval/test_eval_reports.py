"""The HTML report in a real browser, and JUnit XML for any text."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from firecell._eval.output_folder import OutputFolder
from firecell._eval.reports import page as report_page
from firecell._eval.reports.junit import write_junit
from firecell._eval.results import TaskResult
from support import wait_for
from support.eval import Evaluation, cell, on, save

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-background-networking", "--disable-component-update"]

MARKUP = (
    "\"'></pre></td></style></details><script>fetch('URL/script'); document.title = 'ran'</script>"
    "<img src='URL/img' onerror=\"document.title = 'ran'\"><link rel=stylesheet href='URL/css'>"
    "<iframe src='URL/frame'></iframe><meta http-equiv=refresh content='0; URL/away'>![a](URL/markdown)"
)
SVG = (
    "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9' onload=\"fetch('URL/svg-load')\">"
    "<script>fetch('URL/svg-script')</script><image href='URL/svg-image'/><style>@import 'URL/svg-css';</style></svg>"
)
SHOW = """
import sys, matplotlib.pyplot as plt, pandas as pd
print(evil); print(evil, file=sys.stderr)
for mime in ('text/html', 'text/markdown', 'text/latex', 'text/plain', 'application/json', 'application/javascript'):
    display({mime: evil}, raw=True)
display({'image/svg+xml': svg}, {'image/png': 'AAAA" onerror="alert()'}, {evil: evil}, raw=True)
display(pd.DataFrame({evil: [evil]}), pd.DataFrame({evil: [evil]}).style)
plt.plot([1, 2]);
"""


class Listener(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response_only(204)
        self.end_headers()


@pytest.fixture
def listener():
    with ThreadingHTTPServer(("127.0.0.1", 0), Listener) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_no_output_can_run_script_or_load_anything_in_the_report(gateway, listener, tmp_path):
    evil, svg = (text.replace("URL", f"http://127.0.0.1:{listener.server_port}") for text in (MARKUP, SVG))
    stored = [
        {"output_type": "stream", "name": "stdout", "text": evil},
        {"output_type": "display_data", "data": {"image/png": evil}},
    ]
    save(
        tmp_path / "n.ipynb",
        {"cell_type": "markdown", "source": f"# {evil}\n{evil}", "metadata": {}},
        SHOW,
        cell("display(1)", outputs=stored),
        f"raise type(evil, (Exception,), {{}})(evil)  # {evil}",
    )
    task = {"id": evil, "notebook": "n.ipynb", "parameters": {"evil": evil, "svg": svg}}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    html = (Evaluation(tmp_path, "tasks.jsonl", "--compare", env=on(gateway)).out / "report.html").read_text()
    (tmp_path / "alone.html").write_text(html)
    (tmp_path / "injected.html").write_text(html.replace("<main>", f"<main>{evil.partition('<meta')[0]}"))
    (tmp_path / "unguarded.html").write_text(evil.partition("<meta")[0])

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        # Each defence must hold alone: the escaping without the policy, and the policy against markup that got in.
        for name, without_policy in (("injected", False), ("alone", True), ("alone", False)):
            page = browser.new_page(bypass_csp=without_policy)
            page.goto((tmp_path / f"{name}.html").as_uri(), wait_until="networkidle")
            assert (page.title(), listener.asked) == ("firecell eval", [])
        assert (
            page.locator(
                "script, iframe, link, a:not([href^='#']), object, svg, body meta, [onerror], [onload]"
            ).count()
            == 0
        )
        assert page.locator(".name").text_content() == page.locator(".output").first.text_content() == evil
        assert page.locator(".diff .stored").first.is_visible()
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert (widths[0], max(widths) > 300) == (9, True)
        assert page.evaluate("getComputedStyle(document.querySelector('summary')).display") == "grid"

        page.goto((tmp_path / "unguarded.html").as_uri(), wait_until="commit")
        wait_for(lambda: "/img" in listener.asked and page.title() == "ran")


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_index_leads_to_the_failing_cell_with_both_outputs_side_by_side(gateway, tmp_path):
    imports = "import matplotlib.pyplot as plt, pandas as pd, plotly.graph_objects as go"
    shown = ["plt.bar(['a'], [x]);", "pd.DataFrame({'v': [0] * 149 + [x]})", "go.Figure(go.Bar(y=[1, x]))", "print(x)"]
    save(tmp_path / "n.ipynb", imports, *["print('a\\n' * 30)"] * 5, *shown)
    first = Evaluation(tmp_path, "n.ipynb", "-px=1", env=on(gateway), out="first")
    shutil.copy(first.out / first.results["n.ipynb"]["executed"], tmp_path / "n.ipynb")
    run = Evaluation(tmp_path, "n.ipynb", "-px=2", "--compare", env=on(gateway))

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        page = browser.new_page()
        page.goto((run.out / "report.html").as_uri())
        picture, table, chart, text = page.locator(".cell.failed").all()
        assert picture.bounding_box()["y"] > page.viewport_size["height"]
        page.locator("nav").get_by_text("n.ipynb").click()
        assert 0 <= picture.bounding_box()["y"] < 50
        for box, parts in ((picture, "img"), (table, ".marked"), (chart, "img"), (text, ".stored, .new")):
            left, right, *_ = (one.bounding_box() for one in box.locator(".sides, .diff").first.locator(parts).all())
            assert (left["y"], left["x"] + left["width"] <= right["x"]) == (right["y"], True)
        assert (
            table.locator(".marked").all_text_contents() == text.locator(".diff pre").all_text_contents() == ["1", "2"]
        )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return OutputFolder(tmp_path_factory.mktemp("reports"))


@settings(max_examples=60)
@given(st.text(st.characters(exclude_categories=()) | st.sampled_from('\0\x1b\ufffe\ud800<&"]>')))
def test_junit_is_valid_for_any_text(store, text):
    text = f"<]]>{text}"
    write_junit(store, [TaskResult(id=text, notebook=text, status="failed", message=text, warnings=[text])])
    case = ElementTree.parse(store.path / "junit.xml").find("*/testcase")
    assert {case.get("name")[:4], case.find("failure").get("message")[:4], case.find("failure").text[:4]} == {"<]]>"}


def test_a_full_report_still_shows_the_failure_and_says_what_is_left_out(store, monkeypatch):
    flood = [{"output_type": "stream", "name": "stdout", "text": "x" * 11_000}] * 1000
    failed = {"status": "failed", "message": "the cause"}
    save(
        store.path / "n.ipynb",
        cell("flood", metadata={"firecell": {"status": "passed"}}, outputs=flood),
        cell("culprit", metadata={"firecell": failed}),
    )
    monkeypatch.setattr(report_page, "MAX_SHOWN_BYTES", 2**20)
    report_page.write_page(store, [TaskResult(id="n", notebook="n", status="failed", executed="n.ipynb")] * 2)
    html = (store.path / "report.html").read_text()
    assert [html.count(words) for words in ("culprit", "The rest is only in", "The report is full")] == [1, 1, 1]
    assert len(html) < 9 * 2**20
