"""The soak itself. In each round clients work while faults strike, and then all must be as it was at the start."""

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

from soak import census, oracle
from soak.client import Client
from soak.ground import POOL, wait_for
from soak.story import CLIENT, DISK, GATEWAY, OWN_FAULTS, TEMPLATE, Fault

_CLIENTS = 6
_SETTLE_S = 30


class Soak:
    def __init__(self, ground, seed):
        self.faults = []
        self.lives = []
        self.counts = Counter()
        self.wrongs = []
        self._ground = ground
        self._seed = seed
        self._rng = random.Random(seed)
        self._numbers = itertools.count()
        self._audit_read_to = 0
        self._at_rest = None
        self._bare = self._census()

    def begin(self):
        self._ground.start()
        self._turn_pool_over()
        self._at_rest = wait_for(self._steady_census, "the gateway to come to rest")
        self.counts.update(f"at rest: {kind.split()[0]}" for kind in self._at_rest.elements())

    def run_round(self, creates, cells, gateway_kills):
        """At least so many, and each kind of fault."""
        self.lives, earlier, is_over = [], len(self.faults), threading.Event()

        def work():
            while not is_over.is_set():
                self.lives.append(Client(self._ground, self.faults, self._seed, next(self._numbers)).live())

        def has_had_enough():
            made = [life for life in self.lives if life.id]
            has_met_all = set(OWN_FAULTS) <= {one.kind for one in self.faults[earlier:]}
            answered = sum(bool(cell.answers) for life in made for cell in life.cells)
            return has_met_all and len(made) >= creates and answered >= cells

        with ThreadPoolExecutor(_CLIENTS) as threads:
            clients = [threads.submit(work) for _ in range(_CLIENTS)]
            try:
                self._strike(creates, gateway_kills)
                while not (has_had_enough() or any(one.done() for one in clients)):
                    self._let_lives_end(1)
            finally:
                is_over.set()
        for one in clients:
            one.result()
        self._judge_round()
        self._require(self._at_rest, "after a round", self._turn_pool_over)

    def end(self):
        self._ground.stop(signal.SIGTERM)
        self._require(self._bare, "after the gateway's stop")
        if "Traceback" in (log := self._ground.log.read_text()):
            self.wrongs.append(f"the gateway's log has: {log[log.index('Traceback') :][:4000]}")
        self.counts.update(f"fault: {one.kind}" for one in self.faults)

    def _strike(self, creates, gateway_kills):
        """A gateway's end hides what it has leaked, so the last one of a round meets every other fault."""
        first, last = [GATEWAY] * gateway_kills + [TEMPLATE, DISK] * (gateway_kills > 1), [TEMPLATE, DISK]
        for kinds in (first, last):
            self._rng.shuffle(kinds)
        stretch = max(1, creates // (len(first) + len(last) + 3))
        for kind in (*first, *last):
            self._let_lives_end(stretch)
            time.sleep(self._rng.uniform(0, 0.05))
            self.faults.append(fault := Fault(kind))
            {GATEWAY: self._kill_gateway, TEMPLATE: self._kill_template, DISK: self._fill_disk}[kind](stretch)
            fault.ended = time.monotonic()

    def _kill_gateway(self, _):
        self._ground.stop(signal.SIGKILL)
        self._ground.start()

    def _kill_template(self, _):
        (template := wait_for(self._ground.template, "a template")).kill()
        wait_for(lambda: self._ground.template() not in (None, template), "a new template")
        self._ground.note_runs()
        self._ask("DELETE", f"/v1/sandboxes/{self._ask('POST', '/v1/sandboxes', {'limits': {'processes': 99}})['id']}")

    def _fill_disk(self, stretch):
        with self._ground.filling() as fill:
            self._let_lives_end(max(stretch, _CLIENTS), fill)

    def _let_lives_end(self, count, meanwhile=lambda: None):
        for goal in range(len(self.lives) + 1, len(self.lives) + count + 1):
            wait_for(lambda: meanwhile() or len(self.lives) >= goal, "a client to finish")  # noqa: B023

    def _judge_round(self):
        audited = self._read_audit()
        for life in self.lives:
            life.audited = audited[life.id]
            self.wrongs += oracle.judge(life, self.faults)
            self.counts.update(creates=bool(life.id), cells=len(life.cells))
            self.counts.update(f"refusal: {one.code}" for one in life.refusals)
            self.counts.update(f"cell: {_outcome(cell)}" for cell in life.cells)
        # A create goes on for a moment after its client has gone, and a retry may not see it yet.
        dropped = {str(one.life) for one in self.faults if one.kind == CLIENT}
        for one in self._ask("GET", "/v1/sandboxes"):
            if one["metadata"].get("life") not in dropped or one["id"] in {life.id for life in self.lives}:
                self.wrongs.append(f"a sandbox is left: {one['id']}, {one['metadata']}")
            self._ask("DELETE", f"/v1/sandboxes/{one['id']}")

    def _read_audit(self):
        found = defaultdict(list)
        while entries := self._ask("GET", f"/v1/audit?limit=1000&after={self._audit_read_to}")["entries"]:
            self._audit_read_to = entries[-1]["number"]
            for entry in entries:
                found[entry["sandbox_id"]].append(entry["execution_id"] or "")
        return found

    def _turn_pool_over(self):
        """A spare keeps the warden of a dead template alive."""
        for _ in range(POOL + 1):
            self._ask("DELETE", f"/v1/sandboxes/{self._ask('POST', '/v1/sandboxes', {})['id']}")
        wait_for(lambda: self._ask("GET", "/healthz")["pool"] == POOL, "a full pool")

    def _steady_census(self):
        first = self._census()
        time.sleep(0.2)
        return first if first == self._census() else None

    def _require(self, expected, when, nudge=lambda: None):
        nudge()
        deadline = time.monotonic() + _SETTLE_S
        while (left := census.differences(expected, self._census())) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.wrongs += [f"{when}, {what}" for what in left]

    def _census(self):
        if self._ground.gateway:
            self._ground.reap_orphans()
        self._ground.note_runs()
        return census.count(self._ground.data_dir, self._ground.run_names, psutil.Process().children(recursive=True))

    def _ask(self, method, path, body=None):
        with contextlib.closing(Client(self._ground, [], self._seed, -1)) as client:
            return json.loads(client.fetch(path, method, path, body) or "null")


def _outcome(cell):
    if not cell.answers:
        return "refused"
    return "true answer" if oracle.is_true(cell.answers[0], cell) else cell.answers[0].error
