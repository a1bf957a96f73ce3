"""The example notebook and the agent's loop, run as a user would."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import nbformat

from support import REPOSITORY, TOKEN, firecell

DATA = REPOSITORY / "notebooks/tour.data"


def test_the_results_notebook_runs(backend, tmp_path):
    notebook = REPOSITORY / "notebooks/results.ipynb"
    done = firecell("run", notebook, "--json", f"--backend={backend}", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    nests, seasons, clutches, progress, chart = map(json.loads, done.stdout.splitlines())
    table = nests["results"][0]["table"]
    assert (table["total_rows"], table["rows"][0]) == (344, ["Adelie", 2007, "2007-11-11", True, 3750])
    assert seasons["results"][0]["table"]["columns"][2]["levels"] == ["first_egg", "min"]
    assert sum(birds for *_, birds in clutches["results"][0]["table"]["rows"]) == 344
    assert (progress["stdout"], progress["results"][0]["text"]) == (
        "200 of 200 samples",
        "A Gentoo weighs **5076 g** on average.",
    )
    assert len(chart["results"][0]["chart"]["axes"][0]["series"]) == 3


def test_the_branches_notebook_runs(gateway, tmp_path):
    environment = {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN, "HOME": str(tmp_path)}
    environment["PATH"] = os.path.dirname(sys.executable)
    command = ["jupyter", "execute", REPOSITORY / "examples/branches.ipynb", f"--output={tmp_path / 'run.ipynb'}"]
    subprocess.run(command, env=environment, check=True)
    outputs = [one for cell in nbformat.read(tmp_path / "run.ipynb", 4).cells for one in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "All -0.24\nAdelie 0.39\n" in printed
    assert "AttributeError rolled back: True\n95% of resampled means lie between 41" in printed
    assert printed.endswith("island (168, 5)\nbill (342, 5)\nchance (344, 4)\ntrunk (344, 5)\n")
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1


class ScriptedModel(BaseHTTPRequestHandler):
    """It makes two mistakes and one good call, and then answers with all that it was told."""

    CALLS = (
        "not json",
        json.dumps({"code": "import pandas as pd\nbirds = pd.read_csv('penguins.csv')\nbirds['island']"}),
        json.dumps({"code": "birds['Island'].value_counts()"}),
    )

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        told = [message["content"] for message in messages if message["role"] == "tool"]
        calls = [{"id": "1", "function": {"name": "python", "arguments": one}} for one in self.CALLS[len(told) :][:1]]
        message = {"role": "assistant", "content": json.dumps(told), "tool_calls": calls}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


def test_the_agent_loop_tells_a_model_its_errors_and_tables(gateway):
    with HTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        environment = {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN, "MODEL_NAME": "scripted"}
        environment["MODEL_URL"] = f"http://127.0.0.1:{model.server_port}"
        command = [sys.executable, REPOSITORY / "examples/agent_loop.py", DATA / "penguins.csv", "Which island?"]
        try:
            malformed, failed, counted = json.loads(subprocess.check_output(command, env=environment))
        finally:
            model.shutdown()
    assert malformed.startswith("The arguments must be")
    assert failed.startswith("Error at line 3: KeyError: 'island'")
    assert "| Biscoe | 168 |" in counted
