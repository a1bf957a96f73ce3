"""What `firecell run` takes from the user's disk: cells, and files to upload."""

import tokenize
from pathlib import Path
from typing import Any

from firecell._errors import InvalidRequest
from firecell._sdk.local import contents_of, own_name

MAX_SOURCE_BYTES = 256 * 2**20


class MayRaise(str):
    """The code of a cell with Jupyter's tag `raises-exception`: an error in it does not stop the run."""


def read_cells(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise ValueError(f"it is over {MAX_SOURCE_BYTES // 2**20} MiB")
        if path.suffix.lower() == ".ipynb":
            return _notebook_cells(path.read_text(encoding="utf-8-sig"))
        if path.suffix.lower() == ".py":
            with tokenize.open(path) as script:
                return [script.read()]
        raise ValueError("give a .ipynb or .py file, and pass data with --upload")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"cannot read {path}: save it as UTF-8 ({error})") from None
    except (ValueError, SyntaxError) as error:
        raise InvalidRequest(f"cannot run {path}: {error}") from None


def _notebook_cells(text: str) -> list[str]:
    import nbformat

    try:
        # Not `nbformat.reads`: its schema check would object to flaws, such as in cell ids, that harm no run.
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
        cells = [_code_of(cell) for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
        unknown = {cell.cell_type for cell in notebook.cells} - {"code", "markdown", "raw"}
    except Exception as error:
        # nbformat fails in many ways, depending on what is wrong with the file.
        raise ValueError(f"it is not a valid notebook ({error.__cause__ or error!r})") from None
    if unknown:
        raise ValueError(f"it has cells of an unknown type: {unknown.pop()!r}")
    if not str(language).lower().startswith("python"):
        raise ValueError(f"its language is {language}, and sandboxes run Python")
    return cells


def _code_of(cell: Any) -> str:
    tags = (cell.get("metadata") or {}).get("tags") or ()
    return MayRaise(cell.source) if "raises-exception" in tags else str(cell.source)


def plan_uploads(offered: list[Path], source: Path | None) -> dict[str, Path]:
    """Map paths in the sandbox to local files. Nothing inside a notebook can add to them."""
    if source and (beside := source.with_suffix(".data")).is_dir() and not beside.is_symlink():
        offered = [*offered, beside]
    uploads: dict[str, Path] = {}
    for path in offered:
        if not path.exists():
            raise InvalidRequest(f"cannot upload {path}: there is no such file or folder")
        for name, file in _files_of(path).items():
            if not uploads.setdefault(name, file).samefile(file):
                raise InvalidRequest(f"{uploads[name]} and {file} would both be uploaded as {name}")
    return uploads


def _files_of(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {own_name(path): path}
    return {f"{own_name(path)}/{name}": file for name, file in contents_of(path).files.items()}
