"""The parts of a Plotly specification with their template's defaults, and an account of what has been read."""

import functools
import re
from collections import Counter
from typing import Any

from firecell_guest._results.charts.model import Floats
from firecell_guest._results.charts.plotly.decoration import ARRANGEMENTS, IGNORED, STYLES
from firecell_guest._results.charts.plotly.values import Array, array, is_array, numbers, plain, spelled, varies

Spec = dict[str, Any]

# These are no groups of attributes, though they are mappings.
_WHOLE = {"geojson", "labelalias", "meta"}
_PART = re.compile(r"([a-z]+axis|scene|polar|ternary|geo|map|mapbox|smith|legend)\d*|template|grid|\w+defaults")
_META = re.compile(r"%\{meta((?:\[\d+\]|\.\w+)*)\}")
_UNREAD_NAMES = {
    "showscale": "colour bar",
    "colorbar": "colour bar",
    "coloraxis": "colour bar",
    "geojson": "map outlines",
    "layers": "map outlines",
}


class Attributes:
    """The attributes of a trace or of a part of the layout, by paths such as `marker.size`. Later sources win."""

    def __init__(self, *sources: Spec | None, meta: Any = None) -> None:
        self._values: Spec = {}
        for source in filter(None, sources):
            self._add(source, "")
        self._meta = self._values.get("meta", meta)
        self._arrays: dict[str, Array] = {}
        self._seen: set[str] = set()

    def _add(self, source: Spec, prefix: str) -> None:
        for key, value in source.items():
            if key in IGNORED or value is None:
                continue
            if type(value) is not dict or "bdata" in value or key in _WHOLE:
                self._values[prefix + key] = value
            elif prefix or not _PART.fullmatch(key):
                self._add(value, f"{prefix}{key}.")

    def __contains__(self, path: str) -> bool:
        return path in self._values

    def __getitem__(self, path: str) -> Any:
        self._seen.add(path)
        return self._values[path]

    def get(self, path: str, default: Any = None) -> Any:
        self._seen.add(path)
        return self._values.get(path, default)

    def peek(self, path: str, default: Any = None) -> Any:
        """Get an attribute without counting it as read."""
        return self._values.get(path, default)

    def has_array(self, path: str) -> bool:
        return path in self._values and is_array(self._values[path])

    def array(self, path: str) -> Array:
        """Return an array, which is empty if there is none."""
        if path not in self._arrays:
            self._arrays[path] = array(self[path] if self.has_array(path) else [])
        return self._arrays[path]

    def numbers(self, path: str) -> Floats:
        return numbers(self.array(path))

    def text(self, path: str) -> str | None:
        text = self.get(path)
        return plain(_META.sub(self._meta_text, text) if isinstance(text, str) and "%{" in text else text)

    def _meta_text(self, field: re.Match[str]) -> str:
        value = self._meta
        try:
            for key in re.findall(r"\w+", field[1]):
                value = value[key] if isinstance(value, dict) else value[int(key)]
        except (LookupError, TypeError, ValueError):
            return field[0]
        return spelled(value) or ""

    def skip(self, *paths: str) -> None:
        """Count attributes as read, because they show nothing here."""
        self._seen.update(paths)

    def under(self, prefix: str) -> list[str]:
        return [path for path in self._values if path.startswith(prefix)]

    def unread(self) -> set[str]:
        """Name the attributes that may show something and that nobody has read."""
        names = set()
        for path in self._values.keys() - self._seen:
            key, value = path.rpartition(".")[2], self._values[path]
            if key in STYLES and not (is_array(value) and varies(array(value))):
                continue
            if key in ARRANGEMENTS or path in ("domain", "domain.x", "domain.y") or value is False:
                continue
            names.add(next((_UNREAD_NAMES[part] for part in path.split(".") if part in _UNREAD_NAMES), path))
        return names


class Trace(Attributes):
    def __init__(self, index: int, own: Spec, defaults: Spec | None, meta: Any) -> None:
        super().__init__(defaults, own, meta=meta)
        self.index = index
        self.type: str = own.get("type", "scatter")
        self.is_drawn = self.get("visible", True) is True

    @functools.cached_property
    def is_horizontal(self) -> bool:
        if "orientation" in self:
            return bool(self["orientation"] == "h")
        has_x, has_y = self.has_array("x"), self.has_array("y")
        if "q1" in self:
            on_x, on_y = (self.array(name).ndim == 1 if self.has_array(name) else f"{name}0" in self for name in "xy")
            return not on_x and (on_y or has_x)
        if self.type == "funnel":
            return has_x or not has_y
        return has_y and not has_x if self.type == "histogram" else has_x and not has_y

    @property
    def sides(self) -> tuple[str, str]:
        """The axis of the positions, and that of the values."""
        return ("y", "x") if self.is_horizontal else ("x", "y")


class Layout(Attributes):
    """The layout's own attributes. Axes, subplots, legends and lists of things are parts with their own."""

    def __init__(self, own: Spec) -> None:
        self._own, self._template = own, own.get("template") or {}
        self._defaults = self._template.get("layout", {})
        super().__init__(self._defaults, own)
        self._parts: dict[tuple[str, ...], Attributes] = {}
        self.has_grid = "grid" in own

    def part(self, *path: str) -> Attributes:
        """Return a part, such as `xaxis2`, or the `radialaxis` of `polar`."""
        if path not in self._parts:
            own, defaults = self._own, self._defaults
            for name in path:
                own, defaults = own.get(name) or {}, defaults.get(name) or defaults.get(name.rstrip("0123456789"), {})
            self._parts[path] = Attributes(defaults, own, meta=self._meta)
        return self._parts[path]

    def items(self, name: str) -> list[Attributes]:
        """Return the visible things in a list, such as `shapes`. Those that the template names are drawn too."""
        if name not in self:
            return []
        self.skip(name)
        named = {item["name"]: item for item in self._defaults.get(name, []) if "name" in item}
        own, defaults = self._own.get(name, []), self._defaults.get(f"{name[:-1]}defaults")
        used = {item.get("templateitemname") for item in own}
        sources = [(named.get(item.get("templateitemname"), defaults), item) for item in own]
        sources = [pair for pair in sources if pair[1].get("templateitemname") in (None, *named)]
        sources += [(None, item) for key, item in named.items() if key not in used]
        items = [Attributes(*pair, meta=self._meta) for pair in sources]
        return [item for item in items if item.get("visible", True) is True and item.get("opacity") != 0]

    def traces(self, data: list[Spec]) -> list[Trace]:
        """Give each trace its defaults, which the traces of one type take in turn."""
        traces, counts = [], Counter[str]()
        for index, own in enumerate(data):
            kind = own.get("type", "scatter")
            defaults = self._template.get("data", {}).get(kind) or [None]
            traces.append(Trace(index, own, defaults[counts[kind] % len(defaults)], self._meta))
            counts[kind] += 1
        return traces

    def unread(self) -> set[str]:
        return super().unread().union(*(part.unread() for part in self._parts.values()))
