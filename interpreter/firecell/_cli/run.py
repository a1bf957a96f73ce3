"""`firecell run`: cells in, readable results and saved files out."""

import argparse
import contextlib

from firecell._cli import liveness
from firecell._cli.saving import RunSaver
from firecell._cli.terminal import CellPrinter, note
from firecell._errors import InvalidRequest, SandboxFailed, SandboxNotFound
from firecell._models.executions import DEFAULT_TIMEOUT_S, ExecutionRequest
from firecell._models.parsing import build_request
from firecell._models.sandboxes import longest_ttl
from firecell._sdk.sandbox import Sandbox
from firecell._sdk.uploads import plan_uploads
from firecell._sources.programs import Program, ProgramCell, read_program
from firecell._util.signals import treat_termination_as_ctrl_c


def main(arguments: argparse.Namespace) -> int:
    language = arguments.language and arguments.language.lower()
    arguments.language, cells, script = (
        read_program(arguments.file, language)
        if arguments.file
        else Program(language or "python", [ProgramCell(arguments.code)])
    )
    uploads = plan_uploads([*arguments.upload, *filter(None, [script])], arguments.file)
    for cell in cells:
        build_request(ExecutionRequest, code=cell.code, timeout=arguments.timeout, language=arguments.language)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InvalidRequest(f"--out {arguments.out} is not a folder")
    network = {"allow": arguments.allow, "upstreams": arguments.upstream}
    treat_termination_as_ctrl_c()
    box = Sandbox(
        backend=arguments.backend,
        image=arguments.image,
        root=arguments.root,
        data=arguments.data,
        network=network,
    )
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(box)
        box.set_ttl(longest_ttl(box.info(), _longest_run_s(len(cells), arguments.timeout)))
        for name, file in uploads.items():
            box.files.upload(file, name)
        if (names := [name for name, file in uploads.items() if file != script]) and not arguments.json:
            note(f"uploaded {', '.join(names) if len(names) <= 5 else f'{len(names):,} files'}")
        saver = RunSaver(box, arguments.out)
        try:
            all_ran = _run_cells(box, cells, saver, arguments)
            # The kernel's exit completes the files that its cells left open. A sandbox that has ended says so below.
            with contextlib.suppress(SandboxFailed, SandboxNotFound):
                box.restart()
        except liveness.GatewaySilent:
            cleanup.pop_all()
            raise
        except BaseException:
            saver.save_files(has_failed=True)
            raise
        all_saved = saver.save_files(has_failed=not all_ran)
    return 1 if not all_ran else 0 if all_saved else 3


def _run_cells(box: Sandbox, cells: list[ProgramCell], saver: RunSaver, arguments: argparse.Namespace) -> bool:
    for number, (code, tags) in enumerate(cells, 1):
        if "skip-execution" in tags:
            note(f"skipped cell {number}, which is tagged skip-execution")
            continue
        request = build_request(ExecutionRequest, code=code, timeout=arguments.timeout, language=arguments.language)
        if arguments.json:
            execution = liveness.run(box._driver, request)
            # Not sys.stdout: unbuffered, it passes over a short write.
            with open(1, "wb", closefd=False) as output:
                output.write(execution.to_json().encode() + b"\n")
        else:
            heading = f"cell {number} of {len(cells)}" if len(cells) > 1 else None
            execution = CellPrinter().follow(heading, liveness.stream(box._driver, request))
        saver.take(number, execution)
        if execution.status != "ok" and not (execution.status == "error" and "raises-exception" in tags):
            if number < len(cells):
                note(f"stopped at cell {number}; {len(cells) - number} more did not run")
            return False
    return True


def _longest_run_s(cells: int, timeout_s: float | None) -> float:
    """Return a ttl that the run cannot reach, so that a gateway's default one does not cut it short."""
    return 3600 + cells * (timeout_s or DEFAULT_TIMEOUT_S)
