"""A short run of the soak, and proof that its oracle notices each thing that it is there for."""

import copy
import importlib
import subprocess
import sys
import types

import msgspec
import psutil
import pytest

from support import REPOSITORY

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def soak():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REPOSITORY / "benchmarks")
        parts = {name: importlib.import_module(f"soak.{name}") for name in ("inventory", "oracle", "records")}
    return types.SimpleNamespace(**parts)


@pytest.fixture(scope="module")
def run(soak, tmp_path_factory):
    kept = tmp_path_factory.mktemp("soak")
    command = [sys.executable, REPOSITORY / "benchmarks/faults.py", "--creates=16", "--cells=80", f"--keep={kept}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    stored = tuple[list[soak.records.Session], list[soak.records.Fault]]
    return msgspec.msgpack.decode((kept / "round-1.msgpack").read_bytes(), type=stored)


def test_every_kind_of_fault_leaves_true_answers_and_nothing_behind(soak, run):
    sessions, faults = run
    assert {one.kind for one in faults} == {*soak.records.OWN_FAULTS, *soak.records.SHARED_FAULTS}
    assert sum(len(session.cells) for session in sessions) >= 80


def _both(cell, **changes):
    cell.answers = [msgspec.structs.replace(one, **changes) for one in cell.answers]


CORRUPTIONS = {
    "no answer": lambda session, cell: cell.answers.clear(),
    "more than one answer": lambda session, cell: cell.answers.append(msgspec.structs.replace(cell.answers[0], id="b")),
    "failed, and no fault": lambda session, cell: _both(cell, status="died", error="KernelDied"),
    "output: stdout": lambda session, cell: _both(cell, stdout=cell.true_text()[:-1]),
    "output: streamed": lambda session, cell: setattr(cell, "streamed", cell.true_text() * 2),
    "truncated True": lambda session, cell: _both(cell, truncated=True),
    "says that state was lost": lambda session, cell: _both(cell, state_lost=True),
    "ran twice": lambda session, cell: session.ran.append(session.ran[-1]),
    "state was lost or not undone": lambda session, cell: session.ran.remove(cell.number),
    "audit trail 0 times": lambda session, cell: session.audited.clear(),
}


@pytest.mark.parametrize("complaint", CORRUPTIONS)
def test_the_oracle_notices(soak, run, complaint):
    sessions, faults = run
    # Those with an even number bring no fault on themselves.
    session, cell = next(
        (session, cell)
        for session in copy.deepcopy(sorted(sessions, key=lambda one: one.number))
        for cell in session.cells
        if session.number % 2 == 0 and session.ran and not (cell.is_atomic or cell.raises)
        if cell.answers and cell.answers[0].value
        if all(one.code == "no-answer" for one in session.refusals if one.request == f"cell {cell.number}")
    )
    assert soak.oracle.judge(session, faults) == []
    CORRUPTIONS[complaint](session, cell)
    assert complaint in "\n".join(soak.oracle.judge(session, faults))


def test_the_oracle_takes_no_other_sandboxes_fault_or_one_from_another_time_for_a_cause(soak):
    records = soak.records
    session = records.Session(
        1, refusals=[records.Refusal("pause", code, "", 5, 6) for code in ("sandbox-failed", "disk-full")]
    )
    near = [records.Fault(records.AGENT, 1, 4, 4.1), records.Fault(records.DISK, None, 1, 5.5)]
    far = [
        records.Fault(records.AGENT, 2, 4, 4.1),
        records.Fault(records.AGENT, 1, 7, 7.1),
        records.Fault(records.DISK, None, 1, 4),
    ]
    assert [len(soak.oracle.judge(session, faults)) for faults in (near, far)] == [0, 2]


def test_the_inventory_notices_a_process_its_descriptors_and_mounts_and_a_file(soak, tmp_path):
    before = soak.inventory.count(tmp_path, [], [])
    with (tmp_path / "stray").open("w") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as cat:
        found = soak.inventory.differences(before, soak.inventory.count(tmp_path, [], [psutil.Process(cat.pid)]))
    assert {line.split()[0] for line in found} == {"process", "descriptor", "mount", "file"}
