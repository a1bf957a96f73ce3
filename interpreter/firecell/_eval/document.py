"""The executed notebook: valid in format 4.5, whatever the one that it came from got wrong."""

import itertools
import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from firecell._sources.notebooks import Json, is_json_type, tags_of

_CELL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class _LanguageInfo(Struct):
    name: str
    codemirror_mode: str | Json = ""
    file_extension: str = ""
    mimetype: str = ""
    pygments_lexer: str = ""


_NOTEBOOK_METADATA: Json = {"language_info": _LanguageInfo, "title": str, "authors": list}
_CELL_METADATA: Json = {
    "collapsed": bool,
    "execution": dict[str, str],
    "format": str,
    "jupyter": dict,
    "name": Annotated[str, Meta(pattern=r"^.+$")],
    "scrolled": bool | Literal["auto"],
}
# These are about the input file, or an earlier run of it.
_TRANSIENT = ("firecell", "orig_nbformat", "orig_nbformat_minor", "signature", "trusted")
_KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}


def blank_document(metadata: Json, cells: list[Json]) -> Json:
    """Make a notebook of the same cells in the same order, with no outputs."""
    kernelspec = {name: value for name, value in metadata.get("kernelspec", {}).items() if value is not None}
    kernelspec |= {name: str(kernelspec.get(name, default)) for name, default in _KERNELSPEC.items()}
    return {
        "cells": [_blank_cell(cell, cell_id) for cell, cell_id in zip(cells, _unique_ids(cells), strict=True)],
        "metadata": _valid_metadata(metadata, _NOTEBOOK_METADATA) | {"kernelspec": kernelspec},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def notebook_bytes(document: Json) -> bytes:
    """Encode a notebook with a line for each cell. Indentation would multiply the size of a deeply nested output."""
    cells = ",\n".join(json.dumps(cell, ensure_ascii=False) for cell in document["cells"])
    rest = json.dumps({name: part for name, part in document.items() if name != "cells"}, ensure_ascii=False)
    # Half a surrogate pair, which JSON can hold and UTF-8 cannot, comes out as JSON's own escape.
    return f'{{"cells": [\n{cells}\n], {rest[1:]}\n'.encode(errors="backslashreplace")


def valid_bundle(bundle: Json) -> Json:
    return {name: value for name, value in bundle.items() if isinstance(value, str) or is_json_type(name)}


def _unique_ids(cells: list[Json]) -> list[str]:
    given = [one if isinstance(one := cell.get("id"), str) and _CELL_ID.fullmatch(one) else None for cell in cells]
    unused = set(given) - {None}
    reserved = frozenset(unused)
    fresh = (name for number in itertools.count(1) if (name := f"firecell-{number}") not in reserved)
    ids = []
    for one in given:
        ids.append(one if one and one in unused else next(fresh))
        unused.discard(one)
    return ids


def _blank_cell(cell: Json, cell_id: str) -> Json:
    metadata = _valid_metadata(cell["metadata"], _CELL_METADATA)
    if "tags" in metadata:
        metadata["tags"] = list(dict.fromkeys(tag for tag in tags_of(cell) if tag and "," not in tag))
    source = cell.get("source")
    blank = {"cell_type": cell["cell_type"], "id": cell_id, "metadata": metadata}
    blank["source"] = source if isinstance(source, str) else ""
    if cell["cell_type"] == "code":
        return blank | {"execution_count": None, "outputs": []}
    if attachments := cell.get("attachments"):
        blank["attachments"] = {name: valid_bundle(bundle) for name, bundle in attachments.items()}
    return blank


def _valid_metadata(metadata: Json, types: Json) -> Json:
    lasting = {name: value for name, value in metadata.items() if name not in _TRANSIENT}
    return {name: value for name, value in lasting.items() if name not in types or _fits(value, types[name])}


def _fits(value: object, model: Any) -> bool:
    try:
        msgspec.convert(value, model)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True
