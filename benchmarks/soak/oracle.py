"""Judge what one client saw. Each failure needs a fault that can cause it, at that time and in that sandbox."""

from soak.records import AGENT, DISK, GATEWAY, KERNEL, TEMPLATE

# A cut relay and a dropped client explain nothing: they must cost nothing.
_CAUSES = {
    "KernelDied": [KERNEL],
    "SandboxEnded": [AGENT],
    "GatewayRestarted": [GATEWAY],
    "DiskFull": [DISK],
    # A snapshot is read out of the kernel, and is loaded into a fork of the template.
    "SandboxFailed": [KERNEL, AGENT, TEMPLATE],
    "BackendUnavailable": [TEMPLATE],
    "no-answer": [GATEWAY],
    "sandbox-not-found": [AGENT],
    "execution-not-found": [DISK],
    "disk-full": [DISK],
    "sandbox-failed": [KERNEL, AGENT, TEMPLATE],
    "backend-unavailable": [TEMPLATE],
    "variables-not-carried": [KERNEL],
}


def judge(session, faults):
    """Return a line for each thing that went wrong."""
    faults = [one for one in faults if one.session in (None, session.number)]
    found = [
        f"no fault explains {one.code} for {one.request}: {one.detail}"
        for one in session.refusals
        if not _has_cause(_CAUSES.get(one.code, []), faults, one, session)
    ]
    for cell in session.cells:
        found += [f"cell {cell.number} {what}" for what in _judge_cell(cell, faults, session)]
    return [f"session {session.number} ({session.id}): {what}" for what in (*found, *_judge_state(session, faults))]


def is_true(answer, cell):
    return (answer.status, answer.error) == (("error", "ValueError") if cell.raises else ("ok", None))


def _has_cause(kinds, faults, span, session):
    def lasts_until(fault):
        # Until a cell has told of it, a kernel's death is still news.
        told = (one.ended for one in session.cells if one.began > fault.ended and one.answers)
        return {KERNEL: next(told, span.began), AGENT: span.began}.get(fault.kind, fault.ended)

    return any(one.kind in kinds and one.began <= span.ended and span.began <= lasts_until(one) for one in faults)


def _judge_cell(cell, faults, session):
    def has_cause(*kinds):
        return _has_cause(kinds, faults, cell, session)

    if not cell.answers:
        if not any(one.request == f"cell {cell.number}" and one.code != "no-answer" for one in session.refusals):
            yield "has no answer and no named failure"
        return
    answer, truth = cell.answers[0], cell.true_text()
    if any(one != answer for one in cell.answers) or cell.accepted_as not in (None, answer.id):
        yield f"has more than one answer: {[(one.id, one.status, one.error) for one in cell.answers]}"
    is_whole = is_true(answer, cell)
    if not (is_whole or has_cause(*_CAUSES.get(answer.error, []))):
        yield f"failed, and no fault explains it: {answer.status}, {answer.error}: {answer.message}"
    if cell.is_record_cut and not has_cause(DISK):
        yield "has a record that is cut, and no fault explains it"
    for name, text in {"stdout": answer.stdout, "streamed": cell.streamed, "recorded": cell.recorded}.items():
        may_be_short = not is_whole or (cell.is_record_cut and name != "stdout")
        if text is not None and not (truth.startswith(text) if may_be_short else text == truth):
            yield f"lost or doubled output: {name} has {len(text):,} characters, and it wrote {len(truth):,}"
    # An agent that dies just after the cell leaves its list of files unknown.
    if is_whole and (answer.stderr or (answer.truncated and not has_cause(AGENT)) or answer.value is None):
        yield f"lost or doubled output: stderr {answer.stderr!r}, truncated {answer.truncated}, value {answer.value}"
    if is_whole and cell.is_atomic and answer.rolled_back != cell.raises and not has_cause(AGENT, TEMPLATE):
        yield f"is atomic, and rolled_back is {answer.rolled_back}: {answer.message}"
    if answer.stdout and (count := session.audited.count(answer.id)) != 1:
        yield f"ran, and is in the audit trail {count} times"


def _judge_state(session, faults):
    """Check the marks: those in the file show which cells ran, and those in the variable what the kernel kept."""
    in_file, in_variable, undone = set(), set(), set()

    def judge_marks(marks, due, where):
        if marks != sorted(set(marks)):
            yield f"a cell ran twice or out of order: {where} has {marks}"
        if not due <= set(marks) or undone & set(marks):
            yield f"state was lost or not undone: {where} has {marks}, with {due} due and {undone} undone"

    for cell in session.cells:
        for answer in cell.answers[:1]:
            if answer.state_lost:
                in_variable.clear()
                if not any(one.kind in (KERNEL, AGENT) and one.began <= cell.ended for one in faults):
                    yield f"cell {cell.number} says that state was lost, and no fault explains it"
            if answer.value:
                yield from judge_marks(answer.value[0], in_file | {cell.number}, f"the file in cell {cell.number}")
                yield from judge_marks(answer.value[1], in_variable, f"the variable in cell {cell.number}")
            if answer.rolled_back:
                undone.add(cell.number)
            elif answer.stdout:
                in_file.add(cell.number)
                if is_true(answer, cell) and not answer.state_lost:
                    in_variable.add(cell.number)
    if session.ran is not None:
        yield from judge_marks(session.ran, in_file, "the file at the end")
