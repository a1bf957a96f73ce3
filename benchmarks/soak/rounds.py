"""The soak itself. In each round clients work while faults are injected, and then nothing may have leaked."""

import contextlib
import itertools
import json
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil

from soak import inventory, oracle
from soak.client import Client
from soak.records import CLIENT, DISK, GATEWAY, OWN_FAULTS, TEMPLATE, Fault
from soak.testbed import POOL, wait_for

_CLIENTS = 6
_SETTLE_S = 30


class Soak:
    def __init__(self, testbed, seed):
        self.faults = []
        self.sessions = []
        self.counts = Counter()
        self.violations = []
        self._testbed = testbed
        self._seed = seed
        self._rng = random.Random(seed)
        self._numbers = itertools.count()
        self._audit_read_to = 0
        self._at_rest = None
        self._before_start = self._inventory()

    def begin(self):
        self._testbed.start()
        self._refresh_pool()
        self._at_rest = wait_for(self._steady_inventory, "the gateway to come to rest")
        self.counts.update(f"at rest: {kind.split()[0]}" for kind in self._at_rest.elements())

    def run_round(self, creates, cells, gateway_kills):
        """Run until there have been so many creates and cells, and each kind of fault."""
        self.sessions, earlier, is_over = [], len(self.faults), threading.Event()

        def work():
            while not is_over.is_set():
                self.sessions.append(Client(self._testbed, self.faults, self._seed, next(self._numbers)).run())

        def has_had_enough():
            made = [session for session in self.sessions if session.id]
            has_met_all = set(OWN_FAULTS) <= {one.kind for one in self.faults[earlier:]}
            answered = sum(bool(cell.answers) for session in made for cell in session.cells)
            return has_met_all and len(made) >= creates and answered >= cells

        with ThreadPoolExecutor(_CLIENTS) as threads:
            clients = [threads.submit(work) for _ in range(_CLIENTS)]
            try:
                self._inject_faults(creates, gateway_kills)
                while not (has_had_enough() or any(one.done() for one in clients)):
                    self._wait_for_sessions(1)
            finally:
                is_over.set()
        for one in clients:
            one.result()
        self._judge_round()
        self._require(self._at_rest, "after a round", self._refresh_pool)

    def end(self):
        self._testbed.stop(signal.SIGTERM)
        self._require(self._before_start, "after the gateway's stop")
        if "Traceback" in (log := self._testbed.log.read_text()):
            self.violations.append(f"the gateway's log has: {log[log.index('Traceback') :][:4000]}")
        self.counts.update(f"fault: {one.kind}" for one in self.faults)

    def _inject_faults(self, creates, gateway_kills):
        """Inject the shared faults. A kill hides a gateway's leaks, so the round's last gateway meets the others."""
        first, last = [GATEWAY] * gateway_kills + [TEMPLATE, DISK] * (gateway_kills > 1), [TEMPLATE, DISK]
        for kinds in (first, last):
            self._rng.shuffle(kinds)
        stretch = max(1, creates // (len(first) + len(last) + 3))
        for kind in (*first, *last):
            self._wait_for_sessions(stretch)
            time.sleep(self._rng.uniform(0, 0.05))
            self.faults.append(fault := Fault(kind))
            {GATEWAY: self._kill_gateway, TEMPLATE: self._kill_template, DISK: self._fill_disk}[kind](stretch)
            fault.ended = time.monotonic()

    def _kill_gateway(self, _):
        self._testbed.stop(signal.SIGKILL)
        self._testbed.start()

    def _kill_template(self, _):
        (template := wait_for(self._testbed.template, "a template")).kill()
        wait_for(lambda: self._testbed.template() not in (None, template), "a new template")
        self._testbed.note_runs()
        self._ask("DELETE", f"/v1/sandboxes/{self._ask('POST', '/v1/sandboxes', {'limits': {'processes': 99}})['id']}")

    def _fill_disk(self, stretch):
        with self._testbed.filling() as fill:
            self._wait_for_sessions(max(stretch, _CLIENTS), fill)

    def _wait_for_sessions(self, count, meanwhile=lambda: None):
        for goal in range(len(self.sessions) + 1, len(self.sessions) + count + 1):
            wait_for(lambda: meanwhile() or len(self.sessions) >= goal, "a client to finish")  # noqa: B023

    def _judge_round(self):
        audited = self._read_audit()
        for session in self.sessions:
            session.audited = audited[session.id]
            self.violations += oracle.judge(session, self.faults)
            self.counts.update(creates=bool(session.id), cells=len(session.cells))
            self.counts.update(f"refusal: {one.code}" for one in session.refusals)
            self.counts.update(f"cell: {_outcome(cell)}" for cell in session.cells)
        # A create goes on for a moment after its client has gone, and a retry may not see it yet.
        dropped = {str(one.session) for one in self.faults if one.kind == CLIENT}
        for one in self._ask("GET", "/v1/sandboxes"):
            if one["metadata"].get("session") not in dropped or one["id"] in {session.id for session in self.sessions}:
                self.violations.append(f"a sandbox is left: {one['id']}, {one['metadata']}")
            self._ask("DELETE", f"/v1/sandboxes/{one['id']}")

    def _read_audit(self):
        found = defaultdict(list)
        while entries := self._ask("GET", f"/v1/audit?limit=1000&after={self._audit_read_to}")["entries"]:
            self._audit_read_to = entries[-1]["number"]
            for entry in entries:
                found[entry["sandbox_id"]].append(entry["execution_id"] or "")
        return found

    def _refresh_pool(self):
        """Replace the pool's sandboxes, since a spare keeps the supervisor of a dead template alive."""
        for _ in range(POOL + 1):
            self._ask("DELETE", f"/v1/sandboxes/{self._ask('POST', '/v1/sandboxes', {})['id']}")
        wait_for(lambda: self._ask("GET", "/healthz")["pool"] == POOL, "a full pool")

    def _steady_inventory(self):
        first = self._inventory()
        time.sleep(0.2)
        return first if first == self._inventory() else None

    def _require(self, expected, when, nudge=lambda: None):
        nudge()
        deadline = time.monotonic() + _SETTLE_S
        while (left := inventory.differences(expected, self._inventory())) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.violations += [f"{when}, {what}" for what in left]

    def _inventory(self):
        if self._testbed.gateway:
            self._testbed.reap_orphans()
        self._testbed.note_runs()
        return inventory.count(
            self._testbed.data_dir, self._testbed.run_names, psutil.Process().children(recursive=True)
        )

    def _ask(self, method, path, body=None):
        with contextlib.closing(Client(self._testbed, [], self._seed, -1)) as client:
            return json.loads(client.fetch(path, method, path, body) or "null")


def _outcome(cell):
    if not cell.answers:
        return "refused"
    return "true answer" if oracle.is_true(cell.answers[0], cell) else cell.answers[0].error
