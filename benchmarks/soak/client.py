"""A client that takes one sandbox from create to delete, retries what got no answer, and records it all."""

import ast
import contextlib
import http.client
import json
import random
import threading
import time

import psutil
from rows.servers import TOKEN

from soak import tap
from soak.records import AGENT, CLIENT, KERNEL, OWN_FAULTS, RELAY, Answer, Cell, Fault, Refusal, Session
from soak.testbed import PORT, TIMEOUT_S

_CUT_NOTICE = "\n[firecell: the record of this cell's output is cut here, for lack of room]\n"
_STREAM, _ASYNC = {"Accept": "application/x-ndjson"}, {"Prefer": "respond-async"}
# Lines, their width and the rest after each. The last two are larger than a socket's buffer.
_SIZES, _SIZE_WEIGHTS = [(1, 10, 0), (8, 100, 0.004), (60, 5000, 0), (2, 250_000, 0)], [60, 32, 4, 4]
_MOST_TRIES = 20


class Refused(Exception):
    pass


class _Dropped(Exception):
    pass


class Client:
    def __init__(self, testbed, faults, seed, number):
        """Plan the requests and the client's own fault, from the seed and its number."""
        self.session = Session(number)
        self._testbed = testbed
        self._faults = faults
        self._rng = random.Random(f"{seed} {number}")
        self._connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=TIMEOUT_S)
        self._drop_after_s = None
        self._opened_at = 0
        self._path = ""
        self._steps = [self._plan_step() for _ in range(self._rng.randint(3, 7))]
        self._fault_rng = random.Random(self._rng.random())

    def run(self):
        session, rng = self.session, self._rng
        # Every other session has a fault of its own, and the kinds take turns.
        kind = OWN_FAULTS[session.number // 2 % len(OWN_FAULTS)] if session.number % 2 else None
        victim = rng.randrange(len(self._steps))
        with contextlib.closing(self._connection), contextlib.suppress(Refused):
            self._create(is_dropped=kind == CLIENT and rng.random() < 0.3)
            for place, (cells, mode, snapshot) in enumerate(self._steps):
                with self._injecting(kind if place == victim else None):
                    self._run(cells, mode)
                if session.refusals and session.refusals[-1].code == "sandbox-not-found":
                    break
                with contextlib.suppress(Refused):
                    self._take(snapshot)
            self._finish()
        return session

    def fetch(self, request, method, path, body=None, headers=()):
        return self._retry(request, lambda: self._send(method, path, body, headers).read())

    def close(self):
        self._connection.close()

    def _plan_step(self):
        rng = self._rng
        mode = rng.choices(["wait", "stream", "queue"], [5, 4, 1])[0]
        cells = []
        for _ in range(3 if mode == "queue" else 1):
            lines, width, rest_s = rng.choices(_SIZES, _SIZE_WEIGHTS)[0]
            is_atomic = rng.random() < 0.03
            raises = rng.random() < (0.5 if is_atomic else 0.1)
            cells.append({"lines": lines, "width": width, "rest_s": rest_s, "raises": raises, "is_atomic": is_atomic})
        return cells, mode, rng.choices([None, "pause", "checkpoints"], [96, 2, 2])[0]

    def _create(self, is_dropped):
        tag = {"session": str(self.session.number)}
        tries = 0

        def attempt():
            nonlocal tries
            # A create that got no answer has happened in full or not at all.
            if (tries := tries + 1) > 1:
                for one in json.load(self._send("GET", "/v1/sandboxes")):
                    if one["metadata"] == tag:
                        return one
            return json.load(self._send("POST", "/v1/sandboxes", {"metadata": tag, "ttl": 3600}))

        with self._injecting(CLIENT if is_dropped else None):
            self.session.id = self._retry("create", attempt)["id"]
        self._path = f"/v1/sandboxes/{self.session.id}"

    def _run(self, plans, mode):
        cells = [
            Cell(session=self.session.number, number=len(self.session.cells) + n, **one) for n, one in enumerate(plans)
        ]
        self.session.cells += cells
        for cell in cells:
            cell.began = time.monotonic()
            with contextlib.suppress(Refused):
                if mode == "queue":
                    cell.accepted_as = json.loads(self._post(cell, _ASYNC))["id"]
        for cell in cells:
            with contextlib.suppress(Refused):
                if mode == "stream":
                    self._stream(cell)
                elif mode == "wait":
                    cell.answers.append(_answer(json.loads(self._post(cell))))
                elif cell.accepted_as:
                    path = f"{self._path}/executions/{cell.accepted_as}?wait=true"
                    cell.answers.append(_answer(json.loads(self.fetch(f"cell {cell.number}", "GET", path))))
            cell.ended = time.monotonic()

    def _post(self, cell, headers=()):
        return self._retry(f"cell {cell.number}", lambda: self._send_cell(cell, headers).read())

    def _send_cell(self, cell, headers):
        body = {"code": cell.code(), "atomic": cell.is_atomic}
        key = {"Idempotency-Key": f"cell-{cell.number}"}
        return self._send("POST", f"{self._path}/executions", body, key | dict(headers))

    def _stream(self, cell):
        cell.streamed, received, execution_id = "", 0, None

        def attempt():
            nonlocal received, execution_id
            if received:
                response = self._send("GET", f"{self._path}/executions/{execution_id}/events?skip={received}")
            else:
                execution_id = (response := self._send_cell(cell, _STREAM)).headers["Execution-Id"]
            while (line := response.readline()).endswith(b"\n"):
                if (event := json.loads(line))["type"] == "end":
                    cell.answers.append(_answer(event["execution"]))
                    return self._finish_reading(response)
                if event.get("text") == _CUT_NOTICE:
                    cell.is_record_cut = True
                else:
                    cell.streamed += event.get("text", "")
                    cell.accepted_as, received = execution_id, received + 1
                self._drop_if_due(is_midway=True)
            raise ConnectionResetError("the stream has no end event")

        self._retry(f"cell {cell.number}", attempt)

    def _finish_reading(self, response):
        try:
            response.read()
        except (OSError, http.client.HTTPException):
            self._connection.close()

    def _take(self, snapshot):
        """Pause or checkpoint, if the plan says so. The next cell resumes a paused sandbox."""
        if snapshot:
            self.fetch(snapshot, "POST", f"{self._path}/{snapshot}", {})

    def _finish(self):
        session = self.session
        for cell in session.cells:
            if cell.answers and self._rng.random() < 0.3:
                self._ask_again(cell)
        with contextlib.suppress(Refused):
            if any(answer.stdout and not answer.rolled_back for cell in session.cells for answer in cell.answers):
                session.ran = list(map(int, self.fetch("marks", "GET", f"{self._path}/files/ran").split()))
        for one in json.loads(self.fetch("list", "GET", f"/v1/checkpoints?sandbox={session.id}")):
            self._delete(f"/v1/checkpoints/{one['id']}")
        self._delete(self._path)

    def _ask_again(self, cell):
        """Repeat a cell's request. A record lost to a full disk shows only now, so date a refusal from the cell."""
        try:
            cell.answers.append(_answer(json.loads(self._post(cell))))
            path = f"{self._path}/executions/{cell.answers[0].id}/output"
            cell.recorded, notice, _ = self.fetch(f"cell {cell.number}", "GET", path).decode().partition(_CUT_NOTICE)
            cell.is_record_cut |= bool(notice)
        except Refused:
            self.session.refusals[-1].began = cell.began

    def _delete(self, path):
        earlier = len(self.session.refusals)
        try:
            self.fetch("delete", "DELETE", path)
        except Refused:
            # The try that got no answer has done it.
            if len(self.session.refusals) > earlier + 1 and self.session.refusals[-1].code.endswith("-not-found"):
                self.session.refusals.pop()

    def _retry(self, request, attempt):
        for _ in range(_MOST_TRIES):
            self._testbed.is_up.wait(TIMEOUT_S)
            began = time.monotonic()
            try:
                return attempt()
            except _Dropped:
                self._connection.close()
            except Refused as refusal:
                self.session.refusals.append(Refusal(request, *refusal.args, began, time.monotonic()))
                raise
            except (OSError, http.client.HTTPException) as error:
                # A kept connection may have died with a gateway since it was last used.
                began, is_hung = self._opened_at, isinstance(error, TimeoutError)
                code = "hung" if is_hung else "no-answer"
                self.session.refusals.append(Refusal(request, code, repr(error), began, time.monotonic()))
                self._connection.close()
                if is_hung:
                    break
        raise Refused

    def _send(self, method, path, body=None, headers=()):
        if self._connection.sock is None:
            self._opened_at = time.monotonic()
        payload = None if body is None else json.dumps(body).encode()
        self._connection.request(method, path, payload, {"Authorization": f"Bearer {TOKEN}", **dict(headers)})
        self._drop_if_due(is_midway="Accept" not in headers)
        if (response := self._connection.getresponse()).status >= 400:
            problem = json.load(response)
            raise Refused(problem["code"], problem["detail"])
        return response

    def _drop_if_due(self, is_midway):
        if is_midway and self._drop_after_s is not None:
            time.sleep(self._drop_after_s)
            self._drop_after_s = None
            self._note(Fault(CLIENT, self.session.number))
            raise _Dropped

    @contextlib.contextmanager
    def _injecting(self, kind):
        delay_s, is_over = self._fault_rng.expovariate(1 / 0.015), threading.Event()
        with contextlib.ExitStack() as stack:
            work = None
            if kind == CLIENT:
                self._drop_after_s = delay_s
            elif kind == RELAY and (agent_socket := self._testbed.agent_socket_of(self.session.id)):
                with contextlib.suppress(OSError):
                    ends = stack.enter_context(tap.tapped(self._testbed.gateway.pid, agent_socket, self._testbed.disk))
                    work = threading.Thread(target=self._cut, args=(*ends, is_over))
            elif kind in (KERNEL, AGENT):
                work = threading.Timer(delay_s, self._kill, [kind])
            if work:
                work.start()
                stack.callback(work.join)
            stack.callback(is_over.set)
            yield

    def _cut(self, gateway, agent, is_over):
        with gateway, agent, contextlib.suppress(ConnectionError):
            if tap.carry_and_cut(gateway, agent, self._fault_rng, lambda: not is_over.is_set()):
                self._note(Fault(RELAY, self.session.number))

    def _kill(self, kind):
        with contextlib.suppress(psutil.NoSuchProcess):
            if agent := self._testbed.agent_of(self.session.id):
                for victim in [agent] if kind == AGENT else agent.children()[:1]:
                    fault = Fault(kind, self.session.number)
                    victim.kill()
                    self._note(fault)

    def _note(self, fault):
        fault.ended = time.monotonic()
        self._faults.append(fault)


def _answer(execution):
    error, results = execution["error"] or {}, execution["results"]
    shown = [error["message"].partition("\n")[0]] if error.get("name") == "ValueError" else []
    shown += [one["mime"]["text/plain"] for one in results]
    return Answer(
        error=error.get("name"),
        message=error.get("message", ""),
        value=ast.literal_eval(shown[0]) if len(shown) == 1 else None,
        **{name: execution[name] for name in ("id", "status", "stdout", "stderr")},
        **{name: execution[name] for name in ("truncated", "state_lost", "rolled_back")},
    )
