"""`firecell eval`: its options, its progress and its summary."""

import argparse
import contextlib
import json
import os
import sys
from collections import Counter
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from firecell._cli.formatting import json_line
from firecell._cli.terminal import note, printable
from firecell._errors import InvalidRequest
from firecell._eval.batch import EvalBatch, blank_result
from firecell._eval.checkpoints import CheckpointLedger
from firecell._eval.discovery import find_tasks, is_task_list
from firecell._eval.fingerprints import Fingerprints
from firecell._eval.inputs import paths_of
from firecell._eval.output_folder import REPORT, OutputFolder, StateFolder
from firecell._eval.private_gateway import GatewayAddress, private_gateway
from firecell._eval.reports.junit import write_junit
from firecell._eval.reports.page import write_page
from firecell._eval.results import TaskResult
from firecell._eval.resuming import ResumePoints
from firecell._eval.sandboxes import KEPT_S, RunSandboxes
from firecell._eval.tasks import Task, TaskSettings, check_keys
from firecell._util.signals import treat_termination_as_ctrl_c

_COLOURS = {"passed": "green", "failed": "red", "error": "yellow"}
_SHOWN_CHARS = 300


def main(arguments: argparse.Namespace) -> int:
    tasks = find_tasks(arguments.paths, _settings(arguments), arguments.out)
    task_lists = list(filter(is_task_list, arguments.paths))
    store = OutputFolder(arguments.out)
    inputs = {*task_lists, *(path for task in tasks for path in paths_of(task))}
    store.check_inputs_are_safe(inputs, (task.name for task in tasks))
    url = None if arguments.backend else os.environ.get("FIRECELL_URL")
    backend = arguments.backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    treat_termination_as_ctrl_c()
    state = StateFolder(store.folder, url)
    with store, contextlib.ExitStack() as held:
        held.callback(state.tidy)
        needs_own = not url and (arguments.keep_failed or arguments.resume_failed)
        own = held.enter_context(private_gateway(arguments.backend, state.gateway)) if needs_own else None
        sandboxes = RunSandboxes(arguments.backend, *(own or ()))
        batch = EvalBatch(
            tasks,
            store,
            sandboxes,
            Fingerprints(f"{backend} {url or ''}", sandboxes),
            CheckpointLedger(sandboxes, state.ledger if url or own else None),
            ResumePoints(state.resume_points),
            task_lists=task_lists,
            fresh=arguments.fresh,
            keep_failed=arguments.keep_failed,
            resume_failed=arguments.resume_failed,
        )
        store.begin_results()
        try:
            _run_with_progress(batch, len(tasks), arguments.jobs or _cores())
        finally:
            _write_reports(store, batch, tasks)
            if arguments.json:
                for task in tasks:
                    if verdict := batch.verdicts.get(task.name):
                        print(json_line(verdict))
            _summarise(store, batch, len(tasks), sys.stderr if arguments.json else sys.stdout)
        if any(verdict.kept for verdict in batch.verdicts.values()):
            _offer_kept(own)
    return 0 if all(verdict.status == "passed" for verdict in batch.verdicts.values()) else 1


def _settings(arguments: argparse.Namespace) -> TaskSettings:
    fields = {name: value for name, value in vars(arguments).items() if name in TaskSettings.__struct_fields__}
    fields["parameters"] = {}
    for name, value in map(_parameter, arguments.parameter):
        if name in fields["parameters"]:
            raise InvalidRequest(f"--parameter {name} is given twice")
        fields["parameters"][name] = value
    fields["limits"] = {"memory_mb": arguments.memory_mb}
    try:
        json.dumps(fields["parameters"], ensure_ascii=False).encode()
        return msgspec.convert(fields, TaskSettings)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"an option is not valid: {error}") from None


def _parameter(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidRequest(f"--parameter takes NAME=VALUE, not {text!r}")
    try:
        decoded = msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return name, {"True": True, "False": False, "None": None}.get(value, value)
    try:
        check_keys(value)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"--parameter {name} is not valid: {error}") from None
    return name, decoded


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_with_progress(batch: EvalBatch, total: int, jobs: int) -> None:
    console = Console(stderr=True, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    counts: Counter[str] = Counter()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=total)

        def show(verdict: TaskResult) -> None:
            counts[verdict.status] += 1
            console.print(_line(verdict, verdict.id in batch.reused))
            progress.update(bar, advance=1, description=_counted(counts))

        batch.run(jobs, show)


def _line(verdict: TaskResult, is_reused: bool) -> Text:
    cost = "from an earlier run" if is_reused else f"{verdict.wall_ms / 1000:.1f} s"
    line = Text.assemble((f"{verdict.status:7}", _COLOURS[verdict.status]), _one_line(verdict.id), (f"  {cost}", "dim"))
    details = [verdict.resume_note(), verdict.explanation(), *verdict.warnings[:3]]
    if verdict.not_compared:
        more = f" (and {len(verdict.not_compared) - 1} more)" if len(verdict.not_compared) > 1 else ""
        details.append(f"not compared in {verdict.not_compared[0]}{more}")
    if verdict.kept:
        details.append(f"kept as sandbox {verdict.kept.sandbox_id}, kernel_id {verdict.kept.kernel_id}")
    return line.append("".join(f"\n       {_one_line(detail)}" for detail in details if detail))


def _one_line(text: str) -> str:
    """So that no notebook can print a line that looks like another's verdict."""
    return " ".join(printable(text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…").splitlines())


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in _COLOURS if counts[status])


def _write_reports(store: OutputFolder, batch: EvalBatch, tasks: list[Task]) -> None:
    store.write_results(batch.verdicts[task.name] for task in tasks if task.name in batch.verdicts)
    stopped = "the run was stopped before this notebook had finished"
    verdicts = [
        batch.verdicts.get(task.name) or msgspec.structs.replace(blank_result(task), status="error", message=stopped)
        for task in tasks
    ]
    write_junit(store, verdicts)
    write_page(store, verdicts)


def _summarise(store: OutputFolder, batch: EvalBatch, total: int, output: TextIO) -> None:
    verdicts = batch.verdicts.values()
    parts = [_counted(Counter(verdict.status for verdict in verdicts))]
    if partly := sum(bool(verdict.not_compared) for verdict in verdicts):
        parts.append(f"{partly:,} not wholly compared")
    if resumed := sum(bool(verdict.resumed_after) for verdict in verdicts):
        parts.append(f"{resumed:,} resumed part-way")
    if batch.reused:
        parts.append(f"{len(batch.reused):,} from an earlier run (--fresh runs them again)")
    if unfinished := total - len(verdicts):
        parts.append(f"{unfinished:,} not finished (the same command resumes)")
    print(printable(f"{'; '.join(filter(None, parts))}\nreport: {store.folder / REPORT}"), file=output, flush=True)


def _offer_kept(own: GatewayAddress | None) -> None:
    if own is None:
        note(f"The kept sandboxes stay on the gateway for {KEPT_S // 60} minutes.")
        return
    note(
        f"The kept sandboxes last as long as this command, and at most {KEPT_S // 60} minutes. Attach with\n"
        f"  FIRECELL_URL={own.url} FIRECELL_TOKEN={own.token}\n"
        "Press Enter to end them."
    )
    with contextlib.suppress(KeyboardInterrupt, OSError):
        if sys.stdin:
            sys.stdin.buffer.readline()
