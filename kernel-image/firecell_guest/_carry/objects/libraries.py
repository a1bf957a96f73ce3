"""Objects of everyday libraries that a finished piece of work leaves behind."""

import importlib
import math
import operator
import pickle
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import (
    ATOMS,
    Reducers,
    Saving,
    by_attributes,
    parts_of,
    picklable_attributes,
    reduce_whole,
    refuse,
    spent_if,
)


def _reduce_workbook_writer(writer: Any, saving: Saving) -> Any:
    """Reduce pandas' `ExcelWriter`, whose `__new__` wants a path."""
    kept = {name: part for name, part in vars(writer).items() if saving.can_pickle(part)}
    if len(kept) < len(vars(writer)) and not getattr(writer._handles.handle, "closed", True):
        refuse("an open Excel writer")
    return by_attributes(writer, kept, make=object.__new__)


class _EndedParser:
    """What pandas' reader asks of a parser that has no more rows."""

    def read(self, *_: object) -> None:
        raise StopIteration

    def close(self) -> None:
        pass


def _reduce_chunk_reader(reader: Any, saving: Saving) -> Any:
    if not getattr(getattr(reader.handles, "handle", None), "closed", False):
        refuse("a reader that is partway through a file")
    return by_attributes(reader, picklable_attributes(reader, saving) | {"_engine": None}, restore_chunk_reader)


def restore_chunk_reader(reader: Any, state: dict[str, object]) -> None:
    vars(reader).update(state, _engine=_EndedParser())


def _reduce_array_archive(archive: Any, saving: Saving) -> Any:
    state = {name: part for name, part in vars(archive).items() if name != "f"}
    return by_attributes(archive, state, restore_array_archive)


def restore_array_archive(archive: Any, state: dict[str, object]) -> None:
    vars(archive).update(state, f=importlib.import_module(np.load.__globals__["__name__"]).BagObj(archive))


def _reduce_universal_function(function: Any, saving: Saving) -> Any:
    """Reduce what `np.frompyfunc` made. Every other has a name."""
    if not function.__name__.endswith(" (vectorized)"):
        return NotImplemented
    return np.frompyfunc, (next(filter(callable, parts_of(function))), function.nin, function.nout)


def _reduce_frame(frame: Any, saving: Saving) -> Any:
    """Reduce a frame or a series with the attributes that the user has set on it, which pandas would drop."""
    names = vars(frame).keys() - frame._internal_names_set
    if not (own := {name: vars(frame)[name] for name in names if not hasattr(type(frame), name)}):
        return NotImplemented
    make, arguments, state, *_ = frame.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return make, arguments, (state, own), None, None, restore_frame


def restore_frame(frame: Any, parts: tuple[object, dict[str, object]]) -> None:
    frame.__setstate__(parts[0])
    vars(frame).update(parts[1])


def _reduce_progress_bar(bar: Any, saving: Saving) -> Any:
    """Reduce a progress bar to its numbers and words. One that is not closed gets a new display."""
    kept = {name: part for name, part in vars(bar).items() if type(part) in ATOMS}
    if bar.disable:
        kept["iterable"] = bar.iterable if saving.can_pickle(bar.iterable) else None
        return by_attributes(bar, dict.fromkeys(vars(bar)) | kept, make=object.__new__)
    options = {"iterable": bar.iterable, "total": bar.total, "file": getattr(bar.fp, "_wrapped", bar.fp)}
    return restore_progress_bar, (type(bar), options), kept


def restore_progress_bar(kind: Any, options: dict[str, object]) -> object:
    # With a delay, it shows nothing yet.
    return kind(**options, delay=math.inf)


def _reduce_joblib_default(default: Any, saving: Saving) -> Any:
    """Reduce what stands for an option that was not given, which joblib tells by its identity."""
    name = next(name for name, one in _joblib_defaults().items() if one is default)
    return restore_joblib_default, (name,)


def restore_joblib_default(name: str) -> object:
    return _joblib_defaults()[name]


def _joblib_defaults() -> Any:
    return rebuild.attribute("joblib.parallel", "default_parallel_config")


class _Document:
    """All the nodes of a Beautiful Soup tree. Pickled one by one, each would hold the next, and the stack overflow."""

    def __init__(self, root: Any) -> None:
        self._nodes = [root, *getattr(root, "descendants", ())]
        self.places = {id(node): place for place, node in enumerate(self._nodes)}

    def __reduce__(self) -> Any:
        return restore_document, ([self._describe(node) for node in self._nodes],)

    def _describe(self, node: Any) -> tuple[object, ...]:
        own, links = {}, {}
        for name, part in vars(node).items():
            if type(part) is list and part and all(id(one) in self.places for one in part):
                links[name] = [self.places[id(one)] for one in part]
            elif id(part) in self.places:
                links[name] = self.places[id(part)]  # type: ignore[assignment]
            elif name != "_most_recent_element":
                own[name] = part
        return type(node), str.__str__(node) if isinstance(node, str) else None, own, links


def _reduce_node(node: Any, saving: Saving) -> Any:
    """Reduce a node to its place in its tree. Beautiful Soup would parse the tree again, apart from the node."""
    root = [node, *node.parents][-1]
    document = saving.once(root, lambda: _Document(root))
    return operator.getitem, (document, document.places[id(node)])


def restore_document(described: list[tuple[Any, ...]]) -> list[Any]:
    nodes = [object.__new__(kind) if text is None else str.__new__(kind, text) for kind, text, _, _ in described]
    for node, (_, _, own, links) in zip(nodes, described, strict=True):
        vars(node).update(own)
        for name, link in links.items():
            vars(node)[name] = nodes[link] if type(link) is int else [nodes[place] for place in link]
    return nodes


REDUCERS: Reducers = {
    ("bs4", "PageElement"): _reduce_node,
    ("httpx", "BaseClient"): spent_if(lambda client: client.is_closed),
    ("jinja2", "Template"): reduce_whole,
    ("joblib", "_Sentinel"): _reduce_joblib_default,
    ("numpy", "NpzFile"): _reduce_array_archive,
    ("numpy", "ufunc"): _reduce_universal_function,
    ("pandas", "ExcelWriter"): _reduce_workbook_writer,
    ("pandas", "NDFrame"): _reduce_frame,
    ("pandas", "TextFileReader"): _reduce_chunk_reader,
    # Plotly would turn a figure's arrays into Base64, and part its traces and its layout from it.
    ("plotly", "BaseFigure"): reduce_whole,
    ("plotly", "BasePlotlyType"): reduce_whole,
    ("tqdm", "tqdm"): _reduce_progress_bar,
}
