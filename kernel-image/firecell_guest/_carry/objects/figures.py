"""Matplotlib's artists, with the notes from which their charts' data is read."""

import dataclasses
import pickle
from typing import Any

from matplotlib.figure import Figure

from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
)
from firecell_guest._results.charts.mpl import notes

_NOTES: dict[str, Any] = {"origin": notes.ORIGINS, "source": notes.SOURCE_DATA, "entries": notes.ENTRIES}
# Their callbacks serve a canvas, and a figure gets a new one.
_OF_A_WINDOW = ("firecell_guest", "ipympl", "matplotlib._pylab_helpers", "matplotlib.animation", "matplotlib.backend")


def _reduce_artist(artist: Any, saving: Saving) -> Any:
    noted = {name: table[artist] for name, table in _NOTES.items() if artist in table}
    is_original_figure = isinstance(artist, Figure) and artist not in notes.COPIES
    if not (noted or is_original_figure):
        return NotImplemented
    make, arguments, state, *_ = artist.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return make, arguments, (state, noted, is_original_figure), None, None, restore_artist


def restore_artist(artist: Any, parts: tuple[dict[str, object], dict[str, object], bool]) -> None:
    state, noted, is_original_figure = parts
    getattr(artist, "__setstate__", vars(artist).update)(state)
    for name, note in noted.items():
        if name in _NOTES and note is not None:
            _NOTES[name][artist] = note
    if is_original_figure:
        notes.COPIES.discard(artist)


def _reduce_callbacks(registry: Any, saving: Saving) -> Any:
    """Reduce a registry with its callbacks, such as a colour bar's or the user's. Matplotlib would drop most."""
    make, arguments, state, *_ = registry.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    for signal, callbacks in registry.callbacks.items():
        for number, reference in callbacks.items():
            if (callback := reference()) and not str(getattr(callback, "__module__", "")).startswith(_OF_A_WINDOW):
                state["callbacks"][signal][number] = callback
        state["callbacks"][signal] = dict(sorted(state["callbacks"][signal].items()))
    return make, arguments, state


def _reduce_note(note: Any, saving: Saving) -> Any:
    return restore_note, (type(note).__name__, vars(note))


def restore_note(name: str, fields: dict[str, object]) -> object:
    """Make a note. One that this release does not know leaves its artist unread."""
    try:
        return getattr(notes, name)(**fields)
    except (AttributeError, TypeError):
        return None if name == "SourceData" else notes.Unread("copy")


REDUCERS: Reducers = {
    ("matplotlib", "Artist"): _reduce_artist,
    ("matplotlib", "CallbackRegistry"): _reduce_callbacks,
    **{("firecell_guest", name): _reduce_note for name, kind in vars(notes).items() if dataclasses.is_dataclass(kind)},
}
