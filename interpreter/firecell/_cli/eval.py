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
    folder = OutputFolder(arguments.out)
    inputs = {*task_lists, *(path for task in tasks for path in paths_of(task))}
    folder.check_inputs_are_safe(inputs, (task.name for task in tasks))
    url = None if arguments.backend else os.environ.get("FIRECELL_URL")
    backend = arguments.backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    treat_termination_as_ctrl_c()
    state = StateFolder(folder.path, url)
    with folder, contextlib.ExitStack() as held:
        held.callback(state.tidy)
        needs_own = not url and (arguments.keep_failed or arguments.resume_failed)
        own = held.enter_context(private_gateway(arguments.backend, state.gateway)) if needs_own else None
        sandboxes = RunSandboxes(arguments.backend, *(own or ()))
        batch = EvalBatch(
            tasks,
            folder,
            sandboxes,
            Fingerprints(f"{backend} {url or ''}", sandboxes),
            CheckpointLedger(sandboxes, state.ledger if url or own else None),
            ResumePoints(state.resume_points),
            task_lists=task_lists,
            fresh=arguments.fresh,
            keep_failed=arguments.keep_failed,
            resume_failed=arguments.resume_failed,
        )
        folder.begin_results()
        try:
            _run_with_progress(batch, len(tasks), arguments.jobs or _cores())
        finally:
            _write_reports(folder, batch, tasks)
            if arguments.json:
                for task in tasks:
                    if result := batch.results.get(task.name):
                        print(json_line(result))
            _summarise(folder, batch, len(tasks), sys.stderr if arguments.json else sys.stdout)
        if any(result.kept for result in batch.results.values()):
            _offer_kept(own)
    return 0 if all(result.status == "passed" for result in batch.results.values()) else 1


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

        def show(result: TaskResult) -> None:
            counts[result.status] += 1
            console.print(_line(result, result.id in batch.reused))
            progress.update(bar, advance=1, description=_counted(counts))

        batch.run(jobs, show)


def _line(result: TaskResult, is_reused: bool) -> Text:
    cost = "from an earlier run" if is_reused else f"{result.wall_ms / 1000:.1f} s"
    line = Text.assemble((f"{result.status:7}", _COLOURS[result.status]), _one_line(result.id), (f"  {cost}", "dim"))
    details = [result.resume_note(), result.explanation(), *result.warnings[:3]]
    if result.not_compared:
        more = f" (and {len(result.not_compared) - 1} more)" if len(result.not_compared) > 1 else ""
        details.append(f"not compared in {result.not_compared[0]}{more}")
    if result.kept:
        details.append(f"kept as sandbox {result.kept.sandbox_id}, kernel_id {result.kept.kernel_id}")
    return line.append("".join(f"\n       {_one_line(detail)}" for detail in details if detail))


def _one_line(text: str) -> str:
    """Cut text to one line, so that no notebook can print a line that looks like another's result."""
    return " ".join(printable(text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…").splitlines())


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in _COLOURS if counts[status])


def _write_reports(folder: OutputFolder, batch: EvalBatch, tasks: list[Task]) -> None:
    folder.write_results(batch.results[task.name] for task in tasks if task.name in batch.results)
    stopped = "the run was stopped before this notebook had finished"
    results = [
        batch.results.get(task.name) or msgspec.structs.replace(blank_result(task), status="error", message=stopped)
        for task in tasks
    ]
    write_junit(folder, results)
    write_page(folder, results)


def _summarise(folder: OutputFolder, batch: EvalBatch, total: int, output: TextIO) -> None:
    results = batch.results.values()
    parts = [_counted(Counter(result.status for result in results))]
    if partly := sum(bool(result.not_compared) for result in results):
        parts.append(f"{partly:,} not wholly compared")
    if resumed := sum(bool(result.resumed_after) for result in results):
        parts.append(f"{resumed:,} resumed part-way")
    if batch.reused:
        parts.append(f"{len(batch.reused):,} from an earlier run (--fresh runs them again)")
    if unfinished := total - len(results):
        parts.append(f"{unfinished:,} not finished (the same command resumes)")
    print(printable(f"{'; '.join(filter(None, parts))}\nreport: {folder.path / REPORT}"), file=output, flush=True)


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
