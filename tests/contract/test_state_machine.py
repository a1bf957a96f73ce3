"""Seeded runs of every operation on state, with kills of the gateway between and during them, against a model."""

import ast
import copy
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.restart import Site

SEED = int(os.environ.get("FIRECELL_TEST_SEED", "1"))
RUNS = int(os.environ.get("FIRECELL_TEST_RUNS", "5"))
MOST_SANDBOXES = 4
# A start of the gateway takes as long as many other steps.
STEPS_BETWEEN_KILLS = 9

READ = "(values, alias is values, {name: open(name).read() for name in __import__('os').listdir()})"
picks = st.integers(0, 11)
names = st.sampled_from("abc")


@dataclass
class State:
    values: list = field(default_factory=list)
    files: dict = field(default_factory=dict)


@dataclass
class Box:
    state: State
    is_paused: bool = False
    cells: list = field(default_factory=list)


class Sandboxes(RuleBasedStateMachine):
    def __init__(self, site, taken):
        super().__init__()
        self.site = site
        self.taken = taken
        self.boxes = {}
        self.checkpoints = {}
        self.clock = 0
        self.killed_at = 0

    def pick(self, number, step):
        self.taken[step] += 1
        self.clock += 1
        box = list(self.boxes)[number % len(self.boxes)]
        return box, self.boxes[box]

    def execute(self, box, code, **options):
        run = self.site.run(box, code, **options)
        self.boxes[box].is_paused = False
        self.boxes[box].cells.append((run["id"], run["status"]))
        assert not run["state_lost"]
        return run

    def read(self, box):
        values, is_shared, files = ast.literal_eval(self.execute(box, f"print({READ})")["stdout"])
        assert is_shared
        return State(values, files)

    def check(self, box):
        assert self.read(box) == self.boxes[box].state

    @initialize()
    def create(self):
        self.boxes[box := self.site.create()] = Box(State())
        self.execute(box, "alias = values = []")

    @rule(number=picks, name=names, fails=st.booleans(), atomic=st.booleans())
    def run(self, number, name, fails, atomic):
        box, model = self.pick(number, "run")
        code = f"values.append({self.clock}); open({name!r}, 'w').write('cell {self.clock}'); 1 / {int(not fails)}"
        assert self.execute(box, code, atomic=atomic)["status"] == ("error" if fails else "ok")
        if not (fails and atomic):
            model.state.values.append(self.clock)
            model.state.files[name] = f"cell {self.clock}"
        self.check(box)

    @rule(number=picks, name=names)
    def write(self, number, name):
        box, model = self.pick(number, "write")
        self.site.write(box, name, text := f"upload {self.clock}")
        model.state.files[name], model.is_paused = text, False

    @rule(number=picks)
    def checkpoint(self, number):
        box, model = self.pick(number, "checkpoint")
        model.is_paused = False
        self.checkpoints[self.site.ask("POST", f"sandboxes/{box}/checkpoints")["id"]] = box, copy.deepcopy(model.state)

    @precondition(lambda self: self.checkpoints)
    @rule(number=picks)
    def rollback(self, number):
        self.pick(0, "rollback")
        checkpoint, (box, state) = list(self.checkpoints.items())[number % len(self.checkpoints)]
        self.site.ask("POST", f"sandboxes/{box}/rollback", checkpoint=checkpoint)
        self.boxes[box].state = copy.deepcopy(state)
        self.check(box)

    @precondition(lambda self: len(self.boxes) < MOST_SANDBOXES)
    @rule(number=picks, count=st.integers(1, 2))
    def fork(self, number, count):
        box, model = self.pick(number, "fork")
        model.is_paused = False
        for child in self.site.ask("POST", f"sandboxes/{box}/fork", count=count):
            self.boxes[child["id"]] = Box(copy.deepcopy(model.state))

    @rule(number=picks)
    def pause(self, number):
        box, model = self.pick(number, "pause")
        self.site.ask("POST", f"sandboxes/{box}/pause")
        model.is_paused = True

    @rule(number=picks)
    def resume(self, number):
        box, model = self.pick(number, "resume")
        self.site.ask("POST", f"sandboxes/{box}/resume")
        model.is_paused = False

    @precondition(lambda self: self.clock - self.killed_at >= STEPS_BETWEEN_KILLS)
    @rule(
        number=picks,
        during=st.sampled_from(["executions", "pause", "rollback", "checkpoints", "fork", "resume"]),
        after_ms=st.sampled_from([40, 2, 10, 80, 160, 400]),
    )
    def kill(self, number, during, after_ms):
        """An answered request has happened. Any other has happened or not, and the model is then brought in line."""
        box, model = self.pick(number, "kill")
        self.killed_at = self.clock
        own = [(one, state) for one, (owner, state) in self.checkpoints.items() if owner == box]
        during = "pause" if during == "rollback" and not own else during
        bodies = {"executions": {"code": f"values.append({self.clock}); __import__('time').sleep(0.1)"}}
        bodies["rollback"] = {"checkpoint": own and own[0][0]}
        key = {"Idempotency-Key": str(self.clock)}
        with httpx.Client(headers=self.site.http.headers, trust_env=False) as http, ThreadPoolExecutor() as threads:
            url = f"{self.site.gateway.url}/v1/sandboxes/{box}/{during}"
            request = threads.submit(http.post, url, json=bodies.get(during, {}), headers=key, timeout=60)
            time.sleep(after_ms / 1000)
            self.site.stop()
        was_answered = request.exception() is None and bool(request.result().raise_for_status())
        self.site.start()

        children = set(self.site.states()) - set(self.boxes)
        checkpoints = {one["id"] for one in self.site.ask("GET", "checkpoints")} - set(self.checkpoints)
        for made, maker in ((children, "fork"), (checkpoints, "checkpoints")):
            assert (was_answered and during == maker) <= len(made) <= (during == maker)
        if was_answered:
            assert self.site.states()[box] == ("paused" if during == "pause" else "running")
        if during == "executions":
            retry = self.execute(box, bodies[during]["code"], key=key["Idempotency-Key"])
            if retry["status"] == "ok":
                model.state.values.append(self.clock)
            else:
                assert retry["error"]["name"] == "GatewayRestarted"
        elif during == "rollback":
            assert self.read(box) in ([own[0][1]] if was_answered else [own[0][1], model.state])
            self.site.ask("POST", f"sandboxes/{box}/rollback", **bodies[during])
            model.state = copy.deepcopy(own[0][1])
        self.check(box)
        for checkpoint in checkpoints:
            self.site.ask("POST", f"sandboxes/{box}/rollback", checkpoint=checkpoint)
            self.check(box)
            self.site.ask("DELETE", f"checkpoints/{checkpoint}")
        for child in children:
            assert ast.literal_eval(self.site.value(child, READ)) == (model.state.values, True, model.state.files)
            self.site.ask("DELETE", f"sandboxes/{child}")

    @invariant()
    def the_gateway_lists_what_the_model_has(self):
        assert self.site.states() == {box: "paused" if one.is_paused else "running" for box, one in self.boxes.items()}
        assert [one["id"] for one in self.site.ask("GET", "checkpoints")] == list(self.checkpoints)
        for box, model in self.boxes.items():
            records = self.site.ask("GET", f"sandboxes/{box}/executions")
            assert [(one["id"], one["status"]) for one in records] == model.cells

    def teardown(self):
        for box in self.boxes:
            self.check(box)
            self.site.ask("DELETE", f"sandboxes/{box}")
        for checkpoint in self.checkpoints:
            self.site.ask("DELETE", f"checkpoints/{checkpoint}")
        assert list(self.site.kept.glob("*/*")) == []


@pytest.mark.timeout(300 * RUNS)
@pytest.mark.slow_on_gvisor
def test_any_order_of_operations_and_kills_agrees_with_the_model(backend, tmp_path):
    taken = Counter()
    # Shrinking would take hours, and where a kill lands cannot be repeated.
    few = settings(
        max_examples=RUNS, stateful_step_count=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    with Site(tmp_path, backend) as site:
        site.start()
        run_state_machine_as_test(seed(SEED)(lambda: Sandboxes(site, taken)), settings=few)
    assert set(taken) == {"run", "write", "checkpoint", "rollback", "fork", "pause", "resume", "kill"}, taken
