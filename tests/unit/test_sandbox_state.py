"""A sandbox's table of states, its locks and the scope of its tasks, with no machine."""

import asyncio
import contextlib
import datetime
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import DiskFull, SandboxFailed
from firecell._accounting.capacity import Capacity
from firecell._config import Config
from firecell._kernels.context import ContextSet
from firecell._models.machines import MachineSpec
from firecell._models.network import Network
from firecell._models.sandboxes import Limits
from firecell._models.stored import StoredSandbox
from firecell._sandbox.locks import Locks
from firecell._sandbox.state import TRANSITIONS, State, StateMachine, Trigger
from firecell._sandbox.stored_state import StoredState
from firecell._snapshots.journal import Journal
from firecell._util.formats import LaterFormat, decode_versioned
from firecell._util.tasks import TaskScope


def stored_sandbox(**fields):
    now = datetime.datetime.now(datetime.UTC)
    return StoredSandbox(id="sb", kernel_id="k", shape=MachineSpec.of(Limits()), created_at=now, **fields)


@given(st.lists(st.tuples(st.sampled_from([Trigger.PAUSE, Trigger.RESTORE]), st.sampled_from(["ok", "fail", "end"]))))
def test_a_sandbox_is_paused_only_by_a_pause_that_succeeds_and_nothing_follows_its_end(operations):
    state, is_paused, has_ended = StateMachine(State.RUNNING), False, False
    for trigger, outcome in operations:
        is_illegal = is_paused and trigger is Trigger.PAUSE
        error = SandboxFailed if has_ended else RuntimeError if is_illegal else None
        error = error or {"ok": None, "fail": KeyError, "end": SandboxFailed}[outcome]
        with pytest.raises(error) if error else contextlib.nullcontext(), state.during(trigger):
            assert state.is_paused == is_paused
            if outcome == "fail":
                raise KeyError
            if has_ended := outcome == "end":
                state.end("the test says so")
        is_paused = is_paused if error else trigger is Trigger.PAUSE
        assert state.current is (State.ENDED if has_ended else State.PAUSED if is_paused else State.RUNNING)


def test_every_state_but_the_end_has_a_way_out():
    assert {source for source, _ in TRANSITIONS} == set(State) - {State.ENDED}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["cell", "atomic", "operation"]), st.integers(0, 3))))
def test_work_on_the_whole_sandbox_runs_alone_and_no_mix_of_work_deadlocks(plan):
    async def scenario():
        contexts = ContextSet(stored_sandbox(), None, lambda: None)
        by_name = {"a": contexts.main, "b": contexts.new("b", "python"), "c": contexts.new("c", "python")}
        locks, running, done = Locks(contexts.main), [], []

        async def work(number, name, kind, turns):
            async with contextlib.AsyncExitStack() as held:
                if kind == "operation":
                    await held.enter_async_context(locks.sandbox())
                else:
                    await held.enter_async_context(by_name[name].lock)
                    await held.enter_async_context(locks.instance(by_name[name], is_exclusive=kind == "atomic"))
                assert all(kind == other_kind == "cell" and name != other for other, other_kind in running)
                running.append((name, kind))
                for _ in range(turns):
                    await asyncio.sleep(0)
                running.remove((name, kind))
                done.append(("a" if kind == "operation" else name, number))

        await asyncio.wait_for(asyncio.gather(*(work(number, *one) for number, one in enumerate(plan))), 30)
        return done

    done = asyncio.run(scenario())
    for queue in "abc":
        numbers = [number for name, number in done if name == queue]
        assert numbers == sorted(numbers)


class FillingJournal(Journal):
    """Its disk turns out to be full, once the test lets the sync end."""

    def __init__(self):
        self.may_fail = asyncio.Event()

    def sandbox_changed(self, stored, machine):
        self.last = stored, machine

    async def synced(self):
        await self.may_fail.wait()
        raise DiskFull("no room")


@pytest.mark.parametrize("is_resume", [False, True])
@pytest.mark.parametrize(
    "amended", [{"ttl_s": 9000}, {"host_mask": "example.org"}, {"network": Network(allow=["example.org"])}]
)
def test_a_pause_or_resume_that_cannot_be_stored_takes_back_no_change_that_came_meanwhile(is_resume, amended):
    async def scenario():
        journal, config = FillingJournal(), Config()
        services = SimpleNamespace(journal=journal, capacity=Capacity(config.capacity), config=config)
        before = stored_sandbox(ttl_s=60, snapshot_id="cp" if is_resume else None)
        contexts = ContextSet(before, None, lambda: None)
        stored = StoredState(before, StateMachine(State.RUNNING), contexts, services, lambda *_: None)
        stored.change(None if is_resume else "machine")
        moving = stored.move("machine", snapshot_id=None) if is_resume else stored.move(None, snapshot_id="cp")
        task = asyncio.create_task(moving)
        await asyncio.sleep(0)
        stored.amend(**amended)
        journal.may_fail.set()
        with pytest.raises(DiskFull):
            await task
        return journal.last

    after, machine = asyncio.run(scenario())
    assert (after.snapshot_id, machine) == (("cp", None) if is_resume else (None, "machine"))
    assert {name: getattr(after, name) for name in amended} == amended
    if not is_resume:
        assert (after.expires_at - after.created_at).total_seconds() == pytest.approx(after.ttl_s, abs=30)


def test_a_scope_hears_of_a_failure_spares_its_other_tasks_and_ends_them_when_closed(caplog):
    async def fail(error):
        raise error

    async def scenario():
        failures = []
        scope = TaskScope("the test's work", failures.append, expected=(LookupError,))
        sleeper = scope.spawn(asyncio.sleep(60))
        await asyncio.wait([scope.spawn(fail(ValueError("news"))), scope.spawn(fail(KeyError("no news")))])
        assert (list(scope), [str(error) for error in failures]) == ([sleeper], ["news"])
        await scope.close()
        assert sleeper.cancelled()

    asyncio.run(scenario())
    assert [record.getMessage() for record in caplog.records] == ["the test's work failed"]


def test_a_later_format_is_named_even_if_it_does_not_fit_the_model():
    assert decode_versioned(b'{"format": 2}', dict[str, int], newest=2) == {"format": 2}
    with pytest.raises(LaterFormat, match="has format 3"):
        decode_versioned(json.dumps({"format": 3, "new": []}).encode(), dict[str, int], newest=2)
