"""`firecell approval`: see and decide what hooks have held on a running gateway."""

import argparse
import json
from collections.abc import Iterator

from firecell._cli.formatting import effects, json_line, quoted, visible
from firecell._cli.terminal import note
from firecell._models.audit import Approval, ApprovalInfo
from firecell._sdk.audit import Approvals

_PREVIEW_CHARS = 60


def main(arguments: argparse.Namespace) -> int:
    approvals = Approvals(arguments.url, ca_file=arguments.ca_file)
    if arguments.action == "list":
        waiting = approvals.list()
        for one in waiting:
            print(json_line(one) if arguments.json else _row(one))
        if not (waiting or arguments.json):
            note("Nothing is waiting.")
    elif arguments.action == "show":
        approval = approvals.get(arguments.id)
        print(json_line(approval) if arguments.json else "\n".join(_lines(approval)))
    elif arguments.action == "allow":
        approvals.allow(arguments.id, arguments.reason)
        print(json_line({"allowed": arguments.id}) if arguments.json else f"Allowed {arguments.id}")
    else:
        approvals.deny(arguments.id, arguments.reason)
        print(json_line({"denied": arguments.id}) if arguments.json else f"Denied {arguments.id}")
    return 0


def _row(one: ApprovalInfo) -> str:
    start = one.preview if len(one.preview) <= _PREVIEW_CHARS else f"{one.preview[:_PREVIEW_CHARS]}..."
    return visible(f"{one.id}  {one.tenant}  {one.sandbox_id}  {one.stage} {one.kind}  {start}")


def _lines(approval: Approval) -> Iterator[str]:
    question, submission = approval.question, approval.question.submission
    caller = f", sent by {question.caller.key} ({question.caller.protocol})" if question.caller else ""
    yield visible(f"{approval.id}: {question.stage} a {submission.kind} in {question.sandbox_id}")
    yield visible(f"tenant {question.tenant}{caller}; denied at {approval.expires_at:%Y-%m-%dT%H:%M:%SZ}")
    if approval.reason:
        yield f"held because: {visible(approval.reason)}"
    if question.env:
        yield visible(f"the sandbox's env sets: {', '.join(question.env)}")
    if submission.details:
        yield f"details: {json.dumps(submission.details)}"
    texts = {"code": submission.code}
    if execution := question.execution:
        texts |= {"stdout": execution.stdout, "stderr": execution.stderr}
        for number, result in enumerate(execution.results, 1):
            texts[f"result {number} ({', '.join(result.mime)}; --json has all of it)"] = result.text or " "
        if error := execution.error:
            texts["error"] = f"{error.name}: {error.message}\n{error.traceback}"
    for name, text in texts.items():
        if text:
            yield from (f"{visible(name)}:", *quoted(text))
    if execution and (lines := effects(execution.files, execution.processes, execution.network)):
        yield from ("effects:", *lines)
