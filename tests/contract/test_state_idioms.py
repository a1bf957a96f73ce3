"""Seeded draws of everyday set-ups go through every operation on state, and must answer as in a kernel left alone.

Where an operation may lose an idiom, the next Execution must name it instead. FIRECELL_TEST_SEEDS=20 tries more seeds,
and FIRECELL_TEST_IDIOMS=NAME,NAME narrows each draw to those.
"""

import functools
import os
import random

import pytest

from firecell import VariablesNotCarried
from support.idioms import IDIOMS, answers_in, disturbing, probing

SEEDS = range(1, 1 + int(os.environ.get("FIRECELL_TEST_SEEDS", "1")))
CHOSEN = os.environ.get("FIRECELL_TEST_IDIOMS", "").replace(",", " ").split()
# As many as all the operations together can use.
PROBES = 9
CAPACITY_MB = 8192
# Ways for a cell to fail, by the name of the error.
FAILURES = {
    "NameError": "pritn(1)",
    "KeyboardInterrupt": "raise KeyboardInterrupt",
    "KernelDied": "__import__('os')._exit(1)",
}

pytestmark = [pytest.mark.timeout(600), pytest.mark.parametrize("seed", SEEDS)]


def of_kind(kind):
    return [one for one in IDIOMS if one.kind == kind]


def light(idioms):
    return [one for one in idioms if not one.is_heavy]


@pytest.fixture(scope="module")
def _bounded_memory(tmp_path_factory):
    (config := tmp_path_factory.mktemp("idioms") / "firecell.toml").write_text(f"capacity.memory_mb = {CAPACITY_MB}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRECELL_CONFIG", str(config))
        yield


@pytest.fixture
def check(new_box, _bounded_memory):
    def check(idioms, draw):
        idioms = [one for one in idioms if one.name in CHOSEN or not CHOSEN]
        draw.shuffle(idioms)
        idioms.sort(key=lambda one: one.is_last)
        with new_box() as alone:
            for one in idioms:
                set_up(alone, one)
            expected = [answers_in(alone.run(probing(idioms))) for _ in range(PROBES)]
        assert [answer for answers in expected for answer in answers.items() if "raised" in answer[1]] == []
        with new_box() as box:
            trial = Trial(box, new_box, idioms, expected, draw)
            trial.run()
        if trial.faults:
            pytest.fail("\n".join(dict.fromkeys(trial.faults)))

    return check


def set_up(box, idiom, atomic=False):
    run = box.run(idiom.setup, atomic=atomic)
    assert run.status == "ok", (idiom.name, run.error)


class Trial:
    """One sandbox that goes through every operation. A state is how often each idiom that is left has been probed."""

    def __init__(self, box, new_box, idioms, expected, draw):
        self.box, self.new_box, self.idioms, self.expected, self.draw = box, new_box, idioms, expected, draw
        self.state = dict.fromkeys(idioms, 0)
        self.faults = []
        self.is_exact = "processes" in box.info().abilities.keeps
        # The kinds that may be lost, where the kernel is rebuilt and where it is undone.
        self.lost_if_stored = set() if self.is_exact else {"in_place", "running"}
        is_forkable = not any(one.kind == "unforkable" for one in idioms)
        self.lost_if_undone = self.lost_if_stored - {"in_place"} if is_forkable else self.lost_if_stored

    def run(self):
        atomic = self.draw.sample(self.idioms, min(2, len(self.idioms)))
        for one in self.idioms:
            set_up(self.box, one, atomic=one in atomic)
        operations = [self.fail_a_cell, self.keep_a_cell, self.roll_back, self.pause, self.fork]
        self.draw.shuffle(operations)
        for operation in operations:
            operation()
            for one in self.idioms:
                if one.kind == "running" and one not in self.state:
                    set_up(self.box, one)
                    self.state[one] = 0
        # It is last, since what it loses is gone for good.
        if not self.is_exact:
            self.resume_from_the_stored_copy()

    def fail_a_cell(self):
        name, code = self.draw.choice(list(FAILURES.items()))
        run = self.box.run(disturbing(self.state) + code, atomic=True)
        assert (run.error.name, run.rolled_back) == (name, True), run.error
        self.state = self.compare(f"an atomic cell with {name}", self.box, self.state, self.lost_if_undone, told=[run])

    def keep_a_cell(self):
        self.state = self.compare("an atomic cell that succeeds", self.box, self.state, atomic=True)
        self.state = self.compare("the cell after an atomic one", self.box, self.state)

    def roll_back(self):
        first = self.box.checkpoint(), self.state
        self.state = self.compare("a checkpoint", self.box, self.state)
        second = self.box.checkpoint(), self.state
        for number, (checkpoint, state) in enumerate([first, second, first], start=1):
            self.disturb(self.box, self.state)
            self.box.rollback(checkpoint)
            self.state = self.compare(f"rollback {number}", self.box, state, self.lost_if_undone)
        self.copy("a new sandbox", functools.partial(self.new_box, checkpoint=second[0]), second[1])
        for checkpoint, _ in (first, second):
            self.box.checkpoints.delete(checkpoint)

    def pause(self):
        self.box.pause()
        self.box.resume()
        self.state = self.compare("a pause", self.box, self.state)

    def resume_from_the_stored_copy(self):
        self.box.pause(accept_loss=True)
        self.new_box(limits={"memory_mb": CAPACITY_MB}).close()
        assert not self.box.info().is_frozen
        self.state = self.compare("a resume from the stored copy", self.box, self.state, self.lost_if_stored)

    def fork(self):
        self.copy("a fork", lambda accept_loss: self.box.fork(accept_loss=accept_loss)[0], self.state)

    def copy(self, what, make, state):
        try:
            child, was_refused = make(accept_loss=False), False
        except VariablesNotCarried:
            child, was_refused = make(accept_loss=True), True
        with child:
            assert bool(child.info().losses) == was_refused, (what, child.info().losses)
            self.disturb(child, self.compare(what, child, state, self.lost_if_stored), is_checked=False)
        self.state = self.compare(f"the parent of {what}", self.box, self.state)

    def disturb(self, box, state, is_checked=True):
        """Disturb every idiom, and check that each probe notices, as it must for a rollback to prove anything."""
        run = box.run(disturbing(state))
        if run.status != "ok":
            self.faults.append(f"a disturbance failed: {run.error.name}: {run.error.message}")
        elif is_checked:
            answers = answers_in(box.run(probing(state)))
            same = [one.name for one, count in state.items() if answers[one.name] == self.expected[count][one.name]]
            self.faults += [f"{name}: its disturbance changes nothing" for name in same]

    def compare(self, after, box, state, may_lose=(), told=(), atomic=False):
        """Probe all that was not named as lost, and return the state after that, without what was lost or is wrong."""
        told = [*told, box.run("pass")] if may_lose else list(told)
        named = [loss for run in told for loss in run.losses]
        # The remains of one that is gone may be named again.
        losable = [one for one in self.idioms if one.kind in may_lose or one not in state]
        left = [one for one in state if one not in losable or not any(map(one.is_named_in, named))]
        run = box.run(probing(left), atomic=atomic)
        unexpected = [loss for loss in named if not any(one.is_named_in(loss) for one in losable)] + run.losses
        self.faults += [f"after {after}, this must not be lost: {loss}" for loss in unexpected]
        if any(one.state_lost for one in (*told, run)) != bool(named or run.losses):
            self.faults.append(f"after {after}, `state_lost` does not agree with the losses {named}")
        answers, right = answers_in(run), {}
        for one in left:
            if (answer := answers[one.name]) == (expected := self.expected[state[one]][one.name]):
                right[one] = state[one] + 1
            else:
                self.faults.append(f"{one.name}: after {after}, it gives {answer!r:.200}, and not {expected!r:.200}")
        return right


@pytest.mark.process_only
@pytest.mark.on_newest_python
def test_what_can_be_carried_is_never_refused_or_lost(check, seed):
    check(of_kind("carried"), random.Random(seed))


@pytest.mark.process_only
@pytest.mark.on_newest_python
def test_all_is_exact_within_a_sandbox_and_a_copy_names_what_it_lacks(check, seed):
    draw = random.Random(seed)
    check(of_kind("in_place") + draw.sample(light(of_kind("carried")), 10), draw)


@pytest.mark.process_only
def test_a_kernel_that_cannot_be_forked_names_what_an_undo_loses(check, seed):
    draw = random.Random(seed)
    check(of_kind("unforkable") + draw.sample(of_kind("in_place"), 3) + draw.sample(light(of_kind("carried")), 5), draw)


@pytest.mark.on_firecracker
@pytest.mark.lengthy
def test_threads_and_processes_run_on_or_are_named(check, backend, seed):
    draw, others = random.Random(seed), light(of_kind("carried") + of_kind("in_place"))
    # The other tests leave gVisor out, so it draws more here. Firecracker is emulated in CI.
    more = of_kind("unforkable") + draw.sample(others, 32) if backend == "gvisor" else draw.sample(others, 8)
    check(of_kind("running") + more, draw)
