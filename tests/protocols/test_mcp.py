"""`firecell mcp` on stdio, with the official client."""

import base64
import json
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import MCPError

from firecell import Axes, Axis, CellError, Chart, Column, Execution, FileChange, Result, Series, Table, Usage
from firecell._mcp.outcomes import DATA_FACTOR, cell_reply
from support import FIRECELL, TOKEN, wait_for
from support.kernel import BASH
from support.mcp import connected, has_begun, manuals_entry, sandboxes_of_mcp

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(scope="module")
def model(backend):
    with connected({**manuals_entry(0), "env": {"FIRECELL_BACKEND": backend}}) as client:
        yield client


def on_gateway(gateway):
    return manuals_entry(1, **{"http://127.0.0.1:8888": gateway.url, "YOUR-KEY": TOKEN})


def test_the_manuals_lines_start_a_server(model, gateway):
    assert model.said("run_code", code="6 * 7") == "42"
    assert model.client.protocol_version == "2026-07-28"
    before = sandboxes_of_mcp(gateway)
    with connected(on_gateway(gateway), mode="legacy") as remote:
        assert sandboxes_of_mcp(gateway) == before
        remote.said("checkpoint")
        (sandbox,) = {*sandboxes_of_mcp(gateway)} - {*before}
        assert len(gateway.http.get(f"/v1/checkpoints?sandbox={sandbox}").json()) == 1
    wait_for(lambda: not gateway.http.get(f"/v1/checkpoints?sandbox={sandbox}").json())
    assert sandboxes_of_mcp(gateway) == before


def test_the_tools_are_described(model):
    tools = {tool.name: tool for tool in model.portal.call(model.client.list_tools).tools}
    assert list(tools) == ["run_code", "run_command", "read_file", "write_file", "checkpoint", "rollback"]
    schema = tools["run_code"].input_schema
    assert (list(schema["properties"]), schema["required"]) == (["code", "language", "timeout"], ["code"])
    assert all(tool.description and "$ref" not in json.dumps(tool.input_schema) for tool in tools.values())
    assert [name for name, tool in tools.items() if tool.annotations.read_only_hint] == ["read_file"]
    assert "cannot reach the internet" in model.client.instructions


def test_a_chart_is_a_picture_with_its_numbers(model):
    code = "import matplotlib.pyplot as plt\nplt.bar(['North', 'South'], [3.5, 4])\nplt.savefig('bars.png')"
    answer = model.call("run_code", code=code)
    text, image = answer.content
    assert "North = 3.5" in text.text
    assert (image.mime_type, base64.b64decode(image.data)[:8]) == ("image/png", PNG)
    (series,) = answer.structured_content["results"][0]["chart"]["axes"][0]["series"]
    assert (series["x"], series["y"], answer.structured_content["truncated"]) == (["North", "South"], [3.5, 4], False)
    assert model.call("read_file", path="bars.png").content[1].mime_type == "image/png"


def test_much_output_is_cut_and_says_so(model):
    code = """if True:
        import pandas as pd, matplotlib.pyplot as plt
        from IPython.display import display
        print("\\x01é" * 200_000)
        display({"image/png": "bm90IGEgcGljdHVyZSwgdGhvdWdoIGl0IGlzIGxvbmcgZW5vdWdo"}, raw=True)
        display(pd.DataFrame({f"c{n}": range(10**6, 10**6 + 500) for n in range(40)}))
        plt.plot([n / 7 for n in range(1500)]); plt.show()
    """
    answer = model.call("run_code", code=code)
    text, _ = answer.content
    data = answer.structured_content
    assert len(text.text) <= 8000
    assert "1 pictures are not sent" in text.text
    assert len(json.dumps(data, ensure_ascii=False, separators=(",", ":"))) <= 32_000
    _, table, chart = data["results"]
    assert (data["truncated"], table["truncated"], table["table"]["total_rows"]) == (True, True, 500)
    (line,) = chart["chart"]["axes"][0]["series"]
    assert (1 < len(line["x"]) < 1500, line["total_points"]) == (True, 1500)
    assert line["y"] == pytest.approx([x / 7 for x in line["x"]])


def test_failures_are_errors_that_a_model_can_read(model):
    assert model.said("run_code", code="x = 1\n1 / 0", is_error=True).startswith("Error at line 2: ZeroDivisionError")
    assert model.said("run_code", code="while True: pass", timeout=0.2, is_error=True).startswith("Timeout")
    assert "cobol" in model.said("run_code", code="1", language="cobol", is_error=True)
    assert "unknown field `script`" in model.said("run_code", script="1", is_error=True)
    assert "absent.txt" in model.said("read_file", path="absent.txt", is_error=True)
    assert "not base64" in model.said("write_file", path="a", content="é", encoding="base64", is_error=True)
    assert model.said("run_code", code="x", timeout=None, language=None) == "1"
    with pytest.raises(MCPError, match="there is no tool 'python'"):
        model.call("python", code="1")


def test_commands_share_files_with_cells(model):
    model.said("write_file", path="in/a.txt", content="héllo\n")
    answer = model.call("run_command", command="cat in/a.txt; cp in/a.txt in/b.txt; echo oops >&2; exit 3")
    assert answer.is_error
    assert answer.content[0].text.startswith("Exit code 3\n\nstdout:\nhéllo\n\nstderr:\noops")
    assert (answer.structured_content["exit_code"], answer.structured_content["stdout"]) == (3, "héllo\n")
    assert model.said("read_file", path="in") == "in/a.txt (7 bytes)\nin/b.txt (7 bytes)"
    assert model.said("run_command", command="sleep 100", timeout=0.2, is_error=True).startswith("Status timeout")


def test_a_commands_text_is_in_order_and_has_the_last_state_of_a_progress_bar(model):
    answer = model.call("run_command", command=r"echo a; sleep .3; printf '1%%\r99%%\n' >&2; sleep .3; echo c")
    assert answer.content[0].text == "Exit code 0\n\nstdout:\na\n\nstderr:\n99%\n\nstdout:\nc"
    assert answer.structured_content["stderr"] == "1%\r99%\n"


def test_files_outside_the_home_are_read_written_and_listed(model):
    model.said("write_file", path="/mnt/data/in.txt", content="text")
    assert "/workspace/out.txt" in model.said(
        "run_command", command="tee /tmp/a > /workspace/out.txt < /mnt/data/in.txt"
    )
    assert model.said("read_file", path="/tmp/a") == "text"
    assert model.said("read_file", path="/workspace") == "/workspace/out.txt (4 bytes)"


def whole_file(model, path, **arguments):
    parts, offset = [], 0
    while found := re.fullmatch(
        r"(.*)\n\[firecell: the file goes on; read it with offset (\d+)\]",
        text := model.said("read_file", path=path, offset=offset, **arguments),
        re.DOTALL,
    ):
        assert len(text) <= 8000
        parts.append(found[1])
        offset = int(found[2])
    return [*parts, text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_long_file_is_read_whole_in_parts(model, encoding):
    text = "".join(f"{n} é😀\r\n" for n in range(2500))
    content = text.encode(encoding)
    model.said("write_file", path="long.txt", content=base64.encodebytes(content).decode(), encoding="base64")
    assert "".join(whole_file(model, "long.txt")) == text
    assert b"".join(map(base64.b64decode, whole_file(model, "long.txt", encoding="base64"))) == content


def test_a_file_that_is_not_text_is_not_poured_out(model):
    model.said("run_code", code="open('zeros', 'wb').truncate(50_000_000); open('empty', 'w').close()")
    assert "not text" in model.said("read_file", path="zeros", is_error=True)
    assert model.said("read_file", path="empty") == "[firecell: the file is empty]"
    model.said("run_command", command="rm zeros")


def test_a_rollback_restores_variables_and_files(model):
    assert "none" in model.said("rollback", is_error=True)
    for value in (1, 2):
        model.said("run_code", code=f"kept = {value}; open('kept', 'w').write('{value}')")
        model.said("checkpoint", name="before")
    model.said("run_code", code="kept = 3; open('kept', 'w').write('3')")
    assert model.said("rollback", name="other", is_error=True).endswith("are: 'before'")
    model.said("rollback")
    assert (model.said("run_code", code="kept"), model.said("read_file", path="kept")) == ("2", "2")


@pytest.mark.process_only
def test_a_model_is_told_just_what_a_rollback_has_lost(model):
    model.said("run_code", code="import subprocess; lazy = (n for n in [7]); subprocess.Popen(['sleep', '100']).pid")
    assert "`lazy`" in model.said("checkpoint", name="before")
    assert model.said("rollback") == "Rolled back to 'before'. Lost: the process `sleep 100`."
    assert model.said("run_code", code="next(lazy)") == "Lost: the process `sleep 100`. Other variables are kept.\n\n7"


@pytest.mark.process_only
def test_a_cell_can_be_in_another_language(model, backend):
    model.said("write_file", path=".local/share/jupyter/kernels/bash/kernel.json", content=json.dumps(BASH))
    model.said("run_code", code="greeting=hello", language="bash")
    assert model.said("run_code", code="echo $greeting", language="bash") == "stdout:\nhello"


@pytest.fixture(scope="module")
def remote(gateway):
    with connected(on_gateway(gateway)) as client:
        yield client


def cancel_once_begun(remote, gateway, tool, **arguments):
    remote.said("run_command", command="rm -f begun")
    (sandbox,) = sandboxes_of_mcp(gateway)
    running = remote.begin(tool, **arguments)
    wait_for(lambda: has_begun(gateway, sandbox))
    waiting = remote.begin("write_file", path="never", content="")
    # Its answer shows that the server has the call before it.
    remote.said("run_code", is_error=True)
    waiting.cancel()
    remote.said("run_code", is_error=True)
    running.cancel()


def test_cancelling_interrupts_a_cell_and_drops_a_waiting_call(remote, gateway):
    code = "import time\ntry:\n    open('begun', 'w').close(); time.sleep(200)\nexcept KeyboardInterrupt: heard = True"
    cancel_once_begun(remote, gateway, "run_code", code=code)
    assert remote.said("run_code", code="import os; heard, os.path.exists('never')") == "(True, False)"


def test_cancelling_kills_a_command(remote, gateway):
    cancel_once_begun(remote, gateway, "run_command", command="echo $$ > pid; touch begun; exec sleep 200")
    assert "No such process" in remote.said("run_command", command="kill -0 $(cat pid)", is_error=True)


def test_a_kernel_that_died_in_a_cancelled_call_is_reported(remote, gateway):
    code = "import os, time\ntry:\n    open('begun', 'w').close(); time.sleep(200)\nfinally: os._exit(1)"
    cancel_once_begun(remote, gateway, "run_code", code=code)
    assert "earlier variables are gone" in remote.said("read_file", path="begun")


def test_a_sandbox_that_has_ended_is_reported_before_another_is_used(remote, gateway):
    remote.said("run_code", code="earlier = 1")
    (sandbox,) = sandboxes_of_mcp(gateway)
    gateway.http.patch(f"/v1/sandboxes/{sandbox}", json={"ttl": 0.01})
    wait_for(lambda: not sandboxes_of_mcp(gateway))
    told = remote.said("run_code", code="later = 1", is_error=True)
    assert (told.startswith("This call was not run. The sandbox is gone"), "ttl" in told) == (True, True)
    assert remote.said("run_code", code="'earlier' in dir(), 'later' in dir()") == "(False, False)"

    remote.said("run_command", command="rm -f begun")
    (sandbox,) = sandboxes_of_mcp(gateway)
    running = remote.begin("run_code", code="import time; open('begun', 'w').close(); time.sleep(200)")
    wait_for(lambda: has_begun(gateway, sandbox))
    gateway.http.delete(f"/v1/sandboxes/{sandbox}")
    answer = running.result()
    assert (answer.is_error, "The sandbox is gone" in answer.content[0].text) == (True, True)
    assert sandboxes_of_mcp(gateway) == []


def test_a_signal_ends_the_sandbox_though_stdin_is_open(gateway):
    before = sandboxes_of_mcp(gateway)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "run_code", "arguments": {"code": "while True: pass"}}},
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*FIRECELL, "mcp"], env=on_gateway(gateway)["env"], text=True, **pipes) as server:
        print(*(json.dumps({"jsonrpc": "2.0", **one}) for one in messages), sep="\n", file=server.stdin, flush=True)
        wait_for(lambda: sandboxes_of_mcp(gateway) != before)
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")
    assert sandboxes_of_mcp(gateway) == before


_TEXTS = st.builds(lambda text, times: text * times, st.text(max_size=5), st.sampled_from([1, 50, 5000]))
_SIZES = st.sampled_from([0, 3, 400])


@st.composite
def _results(draw):
    size, text = draw(_SIZES), draw(_TEXTS)
    counts = {"total_rows": size, "total_columns": 1, "index_columns": 0, "truncated": False}
    table = Table(columns=[Column(name=text, type="string")], rows=[[text[:50]]] * size, **counts)
    series = Series(type=draw(st.sampled_from(["line", "bar"])), label=None, x=[0.1] * size, y=[0.2] * size)
    axis = Axis(label=text, scale="linear")
    chart = Chart(title=None, axes=[Axes(title=None, x=axis, y=axis, series=[series])])
    kind, fields = draw(st.sampled_from([("text", {}), ("table", {"table": table}), ("chart", {"chart": chart})]))
    return Result(kind=kind, text=text, mime={}, **fields)


@settings(max_examples=60)
@given(_TEXTS, _TEXTS, st.lists(_results(), max_size=25), _SIZES, st.sampled_from([500, 2000, 8000]))
def test_any_answer_is_within_its_budget(printed, message, results, files, max_chars):
    execution = Execution(
        id="1",
        execution_count=1,
        status="error",
        stdout=printed,
        stderr=message,
        truncated=False,
        state_lost=False,
        error=CellError(name=printed, message=message, traceback=message),
        results=results,
        files=[FileChange(path=printed[:4000], change="created", size=1)] * files,
        usage=Usage(wall_ms=1, cpu_ms=1, peak_memory_bytes=1),
    )
    reply = cell_reply(execution, max_chars)
    assert len(reply.text) <= max_chars
    assert len(json.dumps(reply.data, ensure_ascii=False, separators=(",", ":"))) <= max_chars * DATA_FACTOR
    assert reply.data["truncated"] or (reply.data["stdout"], len(reply.data["results"])) == (printed, len(results))
