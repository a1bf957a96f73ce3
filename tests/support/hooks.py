"""Servers on loopback that stand in for an operator's hook, or for a collector of spans."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(answer):
    """Yield the URL of a server. `answer` takes each POST's headers and body, and returns a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = answer(self.headers, self.rfile.read(int(self.headers["Content-Length"])))
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


class ObedientHook:
    """A hook that does what the code says, such as `before:deny` or `after:hold`, and otherwise allows."""

    def __init__(self):
        self.questions = []
        self.headers = None

    def __call__(self, headers, body):
        self.questions.append(question := json.loads(body))
        self.headers = headers
        order = re.search(f"{question['stage']}:(\\w+)", question["submission"]["code"])
        return 200, json.dumps({"decision": order[1] if order else "allow", "reason": "as told"}).encode()

    def last(self, stage):
        return [one for one in self.questions if one["stage"] == stage][-1]


def write_config(folder, text):
    (path := folder / "firecell.toml").write_text(text)
    return path


def executions(box):
    return [entry for entry in box.audit() if entry.event == "execution"]
