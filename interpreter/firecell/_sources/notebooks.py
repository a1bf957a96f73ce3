"""Read a notebook as people save it, or a script as a notebook of one cell."""

import json
import tokenize
from collections.abc import Collection
from pathlib import Path
from typing import Any

from firecell._errors import InvalidRequest


def check_nesting(value: object, max_levels: int) -> None:
    """Refuse JSON that parses, but is too deep for the code that walks it or writes it again."""
    level = [value]
    for _ in range(max_levels + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"it is nested over {max_levels} levels deep")


Json = dict[str, Any]

MAX_SOURCE_BYTES = 256 * 2**20
SCRIPT_LANGUAGES = {".py": "python", ".sh": "bash", ".r": "r", ".js": "javascript", ".ts": "typescript"}
_MAX_LEVELS = 300


def read_notebook(path: Path, languages: Collection[str] = ("python",)) -> Json:
    """Read a notebook in format 4, with each source as one string. It need not keep to the rest of the schema."""
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise ValueError(f"it is over {MAX_SOURCE_BYTES // 2**20} MiB")
        if path.suffix.lower() == ".ipynb":
            return _parse(path.read_text(encoding="utf-8-sig"), languages)
        if path.suffix.lower() == ".py":
            with tokenize.open(path) as script:
                return {"metadata": {}, "cells": [code_cell(script.read())]}
        if (language := SCRIPT_LANGUAGES.get(path.suffix.lower())) in languages:
            cells = [code_cell(path.read_text(encoding="utf-8-sig"))]
            return {"metadata": {"kernelspec": {"language": language}}, "cells": cells}
        suffixes = ", ".join(suffix for suffix, language in SCRIPT_LANGUAGES.items() if language in languages)
        raise ValueError(f"give a .ipynb or {suffixes} file, and pass data with --upload")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"cannot read {path}: save it as UTF-8 ({error})") from None
    except (ValueError, SyntaxError) as error:
        raise InvalidRequest(f"cannot run {path}: {error}") from None


def language_of(notebook: Json) -> str:
    name = str(notebook["metadata"].get("kernelspec", {}).get("language") or "python").lower()
    return "python" if name.startswith("python") else name


def code_cell(source: str, *tags: str) -> Json:
    return {"cell_type": "code", "source": source, "metadata": {"tags": list(tags)} if tags else {}}


def has_code(cell: Json) -> bool:
    return cell["cell_type"] == "code" and bool(cell["source"].strip())


def tags_of(cell: Json) -> list[str]:
    tags = cell["metadata"].get("tags")
    return [tag for tag in (tags if isinstance(tags, list) else [tags]) if isinstance(tag, str)]


def is_json_type(mime: str) -> bool:
    """Return whether a MIME type is JSON, the only kind whose value the format lets be more than text."""
    return mime == "application/json" or (mime.startswith("application/") and mime.endswith("+json"))


def _parse(text: str, languages: Collection[str]) -> Json:
    try:
        notebook: Json = json.loads(text)
        check_nesting(notebook, _MAX_LEVELS)
        if notebook.get("nbformat") != 4:
            notebook = _upgraded(text)
        language = notebook.setdefault("metadata", {}).get("kernelspec", {}).get("language") or "python"
        notebook["cells"] = list(map(_joined_cell, notebook["cells"]))
        unknown = {cell["cell_type"] for cell in notebook["cells"]} - {"code", "markdown", "raw"}
    except Exception as error:
        # Any part can be missing or of another type, and nbformat too fails in many ways.
        raise ValueError(f"it is not a valid notebook ({error.__cause__ or error!r})") from None
    if unknown:
        raise ValueError(f"it has cells of an unknown type: {unknown.pop()!r}")
    if language_of(notebook) not in languages:
        raise ValueError(f"its language is {language}, and this runs only {', '.join(languages)}")
    return notebook


def _upgraded(text: str) -> Json:
    # Only for old formats: where JupyterLab is installed, this import takes about a second.
    import nbformat

    # Not `nbformat.reads`: its schema check would object to flaws that harm no run.
    return dict(nbformat.convert(nbformat.reader.reads(text), 4))


def _joined_cell(cell: Json) -> Json:
    """Join a cell's texts, each of which may be stored as a list of its lines."""
    cell["metadata"] = dict(cell.get("metadata") or {})
    if cell["cell_type"] == "code":
        cell["source"] = cell["source"] if isinstance(cell["source"], str) else "".join(cell["source"])
        for output in cell.get("outputs") or ():
            _join_lines(output, ["text"])
            _join_bundle(output.get("data", {}))
    else:
        _join_lines(cell, ["source"])
        for bundle in (cell.get("attachments") or {}).values():
            _join_bundle(bundle)
    return cell


def _join_bundle(bundle: Json) -> None:
    _join_lines(bundle, [mime for mime, _ in bundle.items() if not is_json_type(mime)])


def _join_lines(holder: Json, keys: list[str]) -> None:
    for key in keys:
        if isinstance(lines := holder.get(key), list) and all(isinstance(line, str) for line in lines):
            holder[key] = "".join(lines)
