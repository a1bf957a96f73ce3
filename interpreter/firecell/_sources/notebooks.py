"""Read a notebook as people save it, or a script as a notebook of one cell."""

import tokenize
from pathlib import Path
from typing import Any

from firecell._errors import InvalidRequest

Json = dict[str, Any]

MAX_SOURCE_BYTES = 256 * 2**20


def read_notebook(path: Path) -> Json:
    """In format 4, with each source as one string. It need not keep to the rest of the schema."""
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise ValueError(f"it is over {MAX_SOURCE_BYTES // 2**20} MiB")
        if path.suffix.lower() == ".ipynb":
            return _parse(path.read_text(encoding="utf-8-sig"))
        if path.suffix.lower() == ".py":
            with tokenize.open(path) as script:
                return {"metadata": {}, "cells": [code_cell(script.read())]}
        raise ValueError("give a .ipynb or .py file, and pass data with --upload")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"cannot read {path}: save it as UTF-8 ({error})") from None
    except (ValueError, SyntaxError) as error:
        raise InvalidRequest(f"cannot run {path}: {error}") from None


def code_cell(source: str, *tags: str) -> Json:
    return {"cell_type": "code", "source": source, "metadata": {"tags": list(tags)} if tags else {}}


def has_code(cell: Json) -> bool:
    return cell["cell_type"] == "code" and bool(cell["source"].strip())


def tags_of(cell: Json) -> list[str]:
    tags = cell["metadata"].get("tags")
    return [tag for tag in (tags if isinstance(tags, list) else [tags]) if isinstance(tag, str)]


def _parse(text: str) -> Json:
    import nbformat

    try:
        # Not `nbformat.reads`: its schema check would object to flaws, such as in cell ids, that harm no run.
        notebook: Any = nbformat.convert(nbformat.reader.reads(text), 4)
        language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
        unknown = {cell.cell_type for cell in notebook.cells} - {"code", "markdown", "raw"}
        is_text = [isinstance(cell.source, str) for cell in notebook.cells if cell.cell_type == "code"]
    except Exception as error:
        # nbformat fails in many ways, depending on what is wrong with the file.
        raise ValueError(f"it is not a valid notebook ({error.__cause__ or error!r})") from None
    if not (all(is_text) and isinstance(notebook.cells, list)):
        raise ValueError("it is not a valid notebook (its cells are not a list, or the source of one is not text)")
    if unknown:
        raise ValueError(f"it has cells of an unknown type: {unknown.pop()!r}")
    if not str(language).lower().startswith("python"):
        raise ValueError(f"its language is {language}, and sandboxes run Python")
    return dict(notebook)
