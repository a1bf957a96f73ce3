"""What a model reads of real cells, through the SDK and over HTTP."""

import json
import re

import pytest

from firecell import Sandbox
from firecell._mcp.outcomes import cell_reply
from support import TOKEN

TEXT = {"Accept": "text/plain"}
LOOP = "for name in ('north', 'south'):\n    print('sales in', name)\n    display(pd.DataFrame({name: [1]}))"


@pytest.fixture(scope="module")
def shared(gateway):
    with Sandbox(url=gateway.url, token=TOKEN) as box:
        box.files.write("mine.py", "def usd(frame):\n    return frame['usd']\n")
        assert box.run("import os, sys, mine, pandas as pd\ndf = pd.DataFrame({'eur': [1]})").status == "ok"
        yield box


def test_labels_stay_with_their_tables(shared):
    run = shared.run(LOOP)
    expected = ["sales in north", "| north", "sales in south", "| south"]
    assert re.findall(r"sales in \w+|\| [ns]\w+", run.to_text()) == expected
    assert shared.executions.get(run.id).order == run.order
    outputs = json.loads(shared.notebook())["cells"][-1]["outputs"]
    assert [one["output_type"] for one in outputs] == ["stream", "display_data"] * 2
    assert [one["printed_before"] for one in cell_reply(run, 8000).data["results"]] == expected[::2]


def test_stdout_and_stderr_keep_their_order(shared):
    run = shared.run("for n in range(300):\n    print(n, file=sys.stderr if n % 2 else sys.stdout)")
    assert [one.text for one in run.outputs()] == [f"{n}\n" for n in range(300)]
    run = shared.run("print(1); os.system('echo 2 >&2; sleep 0.2'); print(3)")
    assert run.to_text() == "stdout:\n1\n\nstderr:\n2\n\nstdout:\n3"


@pytest.mark.parametrize("mode", ["Plain", "Verbose", "Context"])
def test_a_traceback_has_the_users_frames_and_no_others(shared, mode):
    shared.run(f"%xmode {mode}")
    run = shared.run("total = 0\nmine.usd(df)")
    assert re.fullmatch(
        r"Error at line 2: KeyError: 'usd'\n *Cell In\[\d+\], line 2\n.* mine.usd\(df\)\n"
        r" *File ~/mine.py:2.*return frame\['usd'\]\n.*\[firecell: \d frames in pandas cut\]",
        run.to_text(),
        re.DOTALL,
    )
    assert "site-packages" in run.error.traceback
    assert "site-packages" not in run.to_text()


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("df['usd']", r"'usd'\nCell In\[\d+\], line 1\n----> 1 df\['usd'\]\n\[firecell: \d frames in pandas cut\]"),
        ("x = (1,\n2 3", r"was never closed\n  Cell In\[\d+\], line \d\n.*\n +\^"),
        ("sys.exit(2)", r"^Error at line 1: SystemExit: 2"),
        ("%nothing", r"^Error at line 1: UsageError: [^\n]*"),
        ("def f(): f()\nf()", r"\[firecell: [\d,]+ repeated frames cut\]"),
        ("e = OSError('a\\n\\nb'); e.add_note('noted'); raise e", r"OSError: a\n\nb\nCell.*\n.*raise e\nnoted"),
        ("try:\n    1 / 0\nfinally:\n    x = 1", r"line 2\n----> 2     1 / 0"),
        (
            "try:\n    df['usd']\nexcept KeyError:\n    1 / 0",
            r" 2     df\['usd'\]\n(.*\n)*KeyError: 'usd'\nWhile that was being handled:\nCell.*\n----> 4     1 / 0",
        ),
    ],
)
def test_a_mistake_is_told_in_few_words(shared, code, ending):
    text = shared.run(code).to_text()
    assert re.search(f"{ending}$", text), text
    assert len(text) < 400


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("for _ in tqdm(range(5), 'a<b'): pass", r"a<b: 100% 5/5 \[.*\]"),
        ("for n in tqdm(range(5)):\n    1 / (3 - n)", r"(?s:Error.*)\n\n60% 3/5 \[.*\] \(stopped early\)"),
        ("for _ in tqdm(range(2)):\n    for _ in tqdm(range(3), leave=False): pass", r"100% 2/2 \[.*\]"),
        ("from rich.progress import track\nfor _ in track(range(3)): pass", r"Working.* 100% [\d:]+"),
        ("bar = tqdm(total=4)\nfor _ in range(3): bar.update()", r" 75%.* 3/4 \[.*\]"),
        ("import ipywidgets\nw = ipywidgets.Label('old'); display(w); w.value = 'new'", r"Label\(value='new'\)"),
    ],
)
def test_a_widget_shows_its_last_state(shared, code, shown):
    shared.run("from tqdm.auto import tqdm")
    text = shared.run(code).to_text()
    assert re.fullmatch(shown, text), text


def test_a_repeated_warning_is_counted_where_it_came(shared):
    code = "import warnings\ndef fit():\n    warnings.simplefilter('always'); warnings.warn('slow\\n\\n    see')\n"
    text = shared.run(f"{code}with warnings.catch_warnings():\n    fit(); fit(); fit(); print('next'); fit()").to_text()
    assert re.fullmatch(
        r"stderr:\n\S+ UserWarning: slow\n\n    see\n  warn.*\n\[firecell: 2 repeats of an earlier UserWarning cut\]"
        r"\n\nstdout:\nnext\n\nstderr:\n\[firecell: 1 repeat of an earlier UserWarning cut\]",
        text,
    )


@pytest.mark.parametrize(
    ("code", "line", "running"),
    [
        ("earlier()", 1, ["1 earlier()", "3 [][0]"]),
        ("def f():\n    earlier()\ntry:\n    f()\nfinally:\n    x = 1", 2, ["4 f()", "2 earlier()", "3 [][0]"]),
        (
            "try:\n    int('x')\nexcept ValueError as e:\n    x = 1\n    raise OSError from e",
            5,
            ["2 int('x')", "5 raise"],
        ),
        ("try:\n    int('x')\nexcept ValueError as e:\n    raise e", 2, ["4 raise e", "2 int('x')"]),
        ("def f():\n    x = 0\n    return sum(1 / x for _ in 'a')\nf()", 3, ["4 f()", "3 return sum", "3 return sum"]),
    ],
)
def test_each_arrow_is_at_the_line_that_the_error_passed_through(shared, code, line, running):
    shared.run("def earlier():\n    try:\n        [][0]\n    finally:\n        x = 1")
    run = shared.run(code)
    assert run.error.line == line
    for text in (run.to_text(), run.error.traceback):
        arrows = [" ".join(found.split()) for found in re.findall(r"-> (.*)", text)]
        assert [arrow[: len(start)] for arrow, start in zip(arrows, running, strict=True)] == running
        assert re.findall(r"Cell In\[\d+\], line (\d+)", text) == [start.split()[0] for start in running]


def test_a_member_of_a_group_keeps_its_own_line(shared):
    code = "try:\n    df['usd']\nexcept KeyError as e:\n    caught = e\nraise ExceptionGroup('one', [caught])"
    assert re.findall(r"Cell In\[\d+\], line (\d)", shared.run(code).to_text()) == ["5", "2"]


def test_a_widget_of_a_dead_kernel_is_not_passed_off_as_current(box):
    run = box.run("import ipywidgets, os, time\ndisplay(ipywidgets.Label('old')); time.sleep(0.3); os._exit(1)")
    assert run.to_text().endswith("its last state is not known]")


def test_a_missing_language_tells_the_model_and_the_operator_what_each_can_do(shared):
    run = shared.run("1", language="ts")
    assert "Use Python instead" in run.to_text()
    assert "image build" in run.error.message
    assert "image build" not in run.to_text() + json.dumps(cell_reply(run, 8000).data)


def test_http_serves_the_same_text(gateway, shared):
    path = f"/v1/sandboxes/{shared.id}/executions"
    reply = gateway.http.post(f"{path}?max_chars=300", json={"code": "print('<é>' * 500); 1 / 0"}, headers=TEXT)
    run = shared.executions.get(reply.headers["Execution-Id"])
    assert (reply.status_code, reply.headers["Execution-Status"], reply.text) == (200, "error", run.to_text(300))
    assert reply.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert (reply.headers["X-Content-Type-Options"], reply.headers["Content-Disposition"]) == ("nosniff", "attachment")
    one = f"{path}/{run.id}"
    assert gateway.http.get(one, headers={"Accept": "application/json;q=0.5, text/plain"}).text == run.to_text()
    assert gateway.http.get(one, headers={"Accept": "application/json, text/plain, */*"}).json()["id"] == run.id
    assert gateway.http.get(f"{one}?max_chars=0", headers=TEXT).content == b""
    assert gateway.http.get(f"{one}?max_chars=-1", headers=TEXT).status_code == 400
    assert gateway.http.get(f"{path}/none", headers=TEXT).json()["code"] == "execution-not-found"
    count = len(shared.executions.list())
    assert "Accept" in gateway.http.post(f"{path}?max_chars=9", json={"code": "1"}).json()["detail"]
    assert len(shared.executions.list()) == count
    operation = gateway.http.get("/openapi.json").json()["paths"]["/v1/sandboxes/{id}/executions"]["post"]
    assert "text/plain; charset=utf-8" in operation["responses"]["200"]["content"]
    assert "max_chars" in [parameter["name"] for parameter in operation["parameters"]]


def test_an_unfinished_cell_has_no_text_yet(gateway, shared):
    code = "while not os.path.exists('go'): pass\n'done'"
    headers = TEXT | {"Prefer": "respond-async"}
    place = gateway.http.post(f"/v1/sandboxes/{shared.id}/executions", json={"code": code}, headers=headers)
    waiting = gateway.http.get(place.headers["Location"], headers=TEXT)
    shared.files.write("go", "")
    assert (place.status_code, waiting.status_code, waiting.json()["id"]) == (202, 202, place.json()["id"])
    assert gateway.http.get(f"{place.headers['Location']}?wait=true", headers=TEXT).text == "'done'"
