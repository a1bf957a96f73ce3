"""The name of an artist, as the picture shows it or else as the user gave it."""

from collections.abc import Iterable
from typing import Any

from matplotlib.artist import Artist
from matplotlib.legend import Legend

from firecell_guest._results.charts.mpl.notes import ENTRIES, SOURCE_DATA


class LegendNames:
    def __init__(self, legends: Iterable[Legend], container_labels: dict[Artist, Any]) -> None:
        self._container_labels = container_labels
        self._by_artist: dict[Artist, str] = {}
        self._by_label: dict[str, str] = {}
        for legend in legends:
            for (handle, label), text in zip(ENTRIES.get(legend, []), legend.get_texts(), strict=False):
                if artist := handle and handle():
                    self._by_artist[artist] = text.get_text()
                self._by_label[label] = text.get_text()

    def of(self, *pieces: Artist) -> str | None:
        listed = (self._by_artist.get(piece) for piece in pieces)
        noted = (self.of_group(SOURCE_DATA[piece].label) for piece in pieces if piece in SOURCE_DATA)
        # The bars of one call have labels of their own only to give each a legend entry.
        own = (self._container_labels.get(piece) for piece in pieces), (piece.get_label() for piece in pieces)
        labels = (str(label) for source in (listed, noted, *own) for label in source if label is not None)
        # matplotlib gives a name that starts with an underscore to whatever the user left unnamed.
        return next((label for label in labels if label and not label.startswith("_")), None)

    def of_group(self, label: str | None) -> str | None:
        """Return a group's name in the legend, where seaborn lists a stand-in that the cell may have renamed."""
        return label and self._by_label.get(label, label)

    def are_all_in(self, legend: Legend, known: set[str | None]) -> bool:
        """Tell whether each entry names a series, or an artist that is accounted for some other way."""
        entries = zip(ENTRIES.get(legend, []), legend.get_texts(), strict=False)
        return all(
            text.get_text() in known or getattr(handle and handle(), "axes", None) for (handle, _), text in entries
        )
