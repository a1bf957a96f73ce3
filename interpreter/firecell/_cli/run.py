"""`firecell run`: cells in, readable results and saved files out."""

import argparse
import contextlib

from firecell import Sandbox
from firecell._cli import deadline
from firecell._cli.saving import Saver
from firecell._cli.signals import stop_as_on_ctrl_c
from firecell._cli.sources import MayRaise, Program, read_program
from firecell._cli.terminal import Terminal, note
from firecell._errors import InvalidRequest
from firecell._models.executions import DEFAULT_TIMEOUT_S, ExecutionRequest
from firecell._models.parsing import build_request
from firecell._models.sandboxes import longest_ttl
from firecell._sources.uploads import plan_uploads


def main(arguments: argparse.Namespace) -> int:
    language, cells = read_program(arguments.file) if arguments.file else Program("python", [arguments.code])
    arguments.language = arguments.language.lower() if arguments.language else language
    uploads = plan_uploads(arguments.upload, arguments.file)
    for code in cells:
        build_request(ExecutionRequest, code=code, timeout=arguments.timeout, language=arguments.language)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InvalidRequest(f"--out {arguments.out} is not a folder")
    network = {"allow": arguments.allow, "upstreams": arguments.upstream}
    stop_as_on_ctrl_c()
    box = Sandbox(
        backend=arguments.backend,
        image=arguments.image,
        data=arguments.data,
        network=network,
    )
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(box)
        box.set_ttl(longest_ttl(box.info(), _longest_run_s(len(cells), arguments.timeout)))
        for name, file in uploads.items():
            box.files.upload(file, name)
        if uploads and not arguments.json:
            note(f"uploaded {', '.join(uploads) if len(uploads) <= 5 else f'{len(uploads):,} files'}")
        saver = Saver(box, arguments.out)
        try:
            all_ran = _run_cells(box, cells, saver, arguments)
        except deadline.GatewaySilent:
            cleanup.pop_all()
            raise
        except BaseException:
            saver.save_files()
            raise
        all_saved = saver.save_files()
    return 1 if not all_ran else 0 if all_saved else 3


def _run_cells(box: Sandbox, cells: list[str], saver: Saver, arguments: argparse.Namespace) -> bool:
    for number, code in enumerate(cells, 1):
        request = build_request(ExecutionRequest, code=code, timeout=arguments.timeout, language=arguments.language)
        if arguments.json:
            execution = deadline.run(box._connection, request)
            # Not sys.stdout: unbuffered, it passes over a short write.
            with open(1, "wb", closefd=False) as output:
                output.write(execution.to_json().encode() + b"\n")
        else:
            heading = f"cell {number} of {len(cells)}" if len(cells) > 1 else None
            execution = Terminal().follow(heading, deadline.stream(box._connection, request))
        saver.take(number, execution)
        if execution.status != "ok" and not (execution.status == "error" and isinstance(code, MayRaise)):
            if number < len(cells):
                note(f"stopped at cell {number}; {len(cells) - number} more did not run")
            return False
    return True


def _longest_run_s(cells: int, timeout_s: float | None) -> float:
    """A ttl that the run cannot reach, so that a gateway's default one does not cut it short."""
    return 3600 + cells * (timeout_s or DEFAULT_TIMEOUT_S)
