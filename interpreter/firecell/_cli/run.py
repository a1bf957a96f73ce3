"""`firecell run`: cells in, readable results and saved files out."""

import argparse
import base64
import sys
from pathlib import Path

from firecell import Execution, FirecellError, Result, Sandbox
from firecell._cli.sources import plan_uploads, read_cells
from firecell._cli.terminal import Terminal, note
from firecell._errors import InvalidRequest
from firecell._models.executions import DEFAULT_TIMEOUT_S, ExecutionRequest
from firecell._models.parsing import build_request
from firecell._models.sandboxes import MAX_TTL_S

_PICTURE_SUFFIXES = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/svg+xml": ".svg"}


def main(arguments: argparse.Namespace) -> int:
    cells = read_cells(arguments.file) if arguments.file else [arguments.code]
    uploads = plan_uploads(arguments.upload, arguments.file)
    for code in cells:
        build_request(ExecutionRequest, code=code, timeout=arguments.timeout)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InvalidRequest(f"--out {arguments.out} is not a folder")
    produced: set[str] = set()
    failed = False
    with Sandbox(backend=arguments.backend, ttl=_longest_run_s(len(cells), arguments.timeout)) as box:
        for name, file in uploads.items():
            box.files.upload(file, name)
        if uploads and not arguments.json:
            note(f"uploaded {', '.join(uploads) if len(uploads) <= 5 else f'{len(uploads):,} files'}")
        for number, code in enumerate(cells, 1):
            if arguments.json:
                execution = box.run(code, timeout=arguments.timeout)
                sys.stdout.buffer.write(execution.to_json().encode() + b"\n")
                sys.stdout.flush()
            else:
                heading = f"cell {number} of {len(cells)}" if len(cells) > 1 else None
                execution = Terminal().follow(heading, box.stream(code, timeout=arguments.timeout))
            for position, result in enumerate(execution.results, 1):
                _save_picture(result, arguments.out / "pictures" / f"cell-{number}-{position}")
            _note_changes(execution, produced)
            if failed := execution.status != "ok":
                if number < len(cells):
                    note(f"stopped at cell {number}; {len(cells) - number} more did not run")
                break
        all_saved = _save_files(box, produced, arguments.out / "files")
    return 1 if failed else 0 if all_saved else 3


def _longest_run_s(cells: int, timeout_s: float | None) -> float:
    """A ttl that the run cannot reach, so that a gateway's default one does not cut it short."""
    return min(3600 + cells * (timeout_s or DEFAULT_TIMEOUT_S), MAX_TTL_S)


def _note_changes(execution: Execution, produced: set[str]) -> None:
    for change in execution.files:
        if change.change == "deleted":
            produced.discard(change.path)
        else:
            produced.add(change.path)


def _save_picture(result: Result, stem: Path) -> None:
    if mime := next((name for name in _PICTURE_SUFFIXES if name in result.mime), None):
        content = result.mime[mime]
        path = stem.with_suffix(_PICTURE_SUFFIXES[mime])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if mime == "image/svg+xml" else base64.b64decode(content))
        note(f"saved {path}")


def _save_files(box: Sandbox, produced: set[str], folder: Path) -> bool:
    # Sparse files and hard links can add up to far more than the sandbox's disk.
    room = (box.info().limits.disk_mb or 0) * 2**20 if produced else 0
    all_saved = True
    for path in sorted(produced):
        destination = folder / path
        try:
            if room < 0:
                raise FirecellError("the files add up to more than the sandbox's disk")
            if not destination.resolve().is_relative_to(folder.resolve()):
                raise FirecellError(f"it would land outside {folder}")
            destination.parent.mkdir(parents=True, exist_ok=True)
            box.files.download(path, destination)
        except (FirecellError, OSError) as error:
            note(f"could not save {path}: {error}")
            all_saved = False
        else:
            room -= destination.stat().st_size
            note(f"saved {destination}")
    return all_saved
