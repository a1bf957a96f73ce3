"""Make widget state harmless to a model of any kind, so that nothing rests on what a comm was opened as.

Any string may reach `innerHTML`: a link copies it to another widget, and a view that fails shows its error as HTML.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw

from firecell._agent.streams import decode
from firecell._jupyter.sanitize.bundles import left_out, sanitize_bundle
from firecell._jupyter.sanitize.markup import MarkupSanitizer, neutralize_tags
from firecell_guest._wire import WireError

_MAX_VALUES = 200_000
_MAX_HTML_MODELS = 2**16
_MODULES = (None, "@jupyter-widgets/base", "@jupyter-widgets/controls", "@jupyter-widgets/output")
_HTML_MODELS = ("HTMLModel", "HTMLMathModel")
_OUTPUT_FIELDS = ("output_type", "execution_count", "metadata", "name", "text", "ename", "evalue", "traceback")
# A link to any other attribute would get around the checks here.
_LINKABLE = re.compile(r"(?!(outputs|format|source|target)$)[a-z][a-z_]*")
# It ends the type of a blob, which has the page's origin when it is opened in a tab.
_FORMAT = re.compile(r"(?!.*xml)[ -.0-~]{1,32}", re.IGNORECASE)
_NAMES = {
    "_model_module": "@jupyter-widgets/controls",
    "_model_module_version": "2.0.0",
    "_model_name": "LabelModel",
    "_view_module": "@jupyter-widgets/controls",
    "_view_module_version": "2.0.0",
    "_view_name": "LabelView",
}


class WidgetSanitizer:
    def __init__(self) -> None:
        # Only for looks: their values are cleaned as HTML, and those of the others are shown as text.
        self._html_models: dict[int, None] = {}

    def sanitize_data(self, comm_id: str, data: Raw, markup: MarkupSanitizer) -> dict[str, Any]:
        fields: dict[str, Any] = decode(data, dict[str, Raw])
        if not fields.keys() & {"state", "states", "buffer_paths"}:
            return fields
        if sum(map(bytes(data).count, b",[{")) > _MAX_VALUES:
            raise WireError(f"it has over {_MAX_VALUES:,} values")
        paths = decode(fields.get("buffer_paths", b"[]"), list[list[str | int]])
        if "states" in fields:
            models = decode(fields["states"], dict[str, dict[str, Raw]])
            models.pop("__proto__", None)
            fields["states"] = {name: self._model(name, model, markup) for name, model in models.items()}
        if "state" in fields:
            sent, state = fields["state"], self._state(comm_id, fields["state"], markup)
            if "method" in fields and decode(fields["method"], object) == "echo_update":
                # What a person is typing must not change under their hands.
                typed = decode(sent, dict[str, object])
                state = {name: value for name, value in state.items() if typed.get(name) == value}
            fields["state"] = state
        if "buffer_paths" in fields:
            # Buffers are matched by position, so one that has no business here goes where nothing reads it.
            is_nested = "states" in fields
            if is_nested and not ("state" not in fields and all(map(_is_in_a_model, paths))):
                raise WireError("a buffer is outside a widget's state")
            start = 2 * is_nested
            fields["buffer_paths"] = [path if _is_value(path[start:]) else [*path[:start], "unused"] for path in paths]
        return fields

    def _model(self, comm_id: str, model: dict[str, Raw], markup: MarkupSanitizer) -> dict[str, object]:
        state = self._state(comm_id, model.get("state", Raw(b"{}")), markup)
        names = ("model_name", "model_module", "model_module_version")
        return {**{name: state.get(f"_{name}") for name in names}, "state": state}

    def _state(self, comm_id: str, sent: Raw, markup: MarkupSanitizer) -> dict[str, object]:
        fields = decode(sent, dict[str, Raw])
        outputs = fields.pop("outputs", None)
        values = {name: decode(value, object) for name, value in fields.items()}
        for module in (values.get("_model_module"), values.get("_view_module")):
            if module not in _MODULES:
                return {**_NAMES, "value": neutralize_tags(left_out(f"a widget of {str(module)[:80]}"))}
        if values.get("_model_name") in _HTML_MODELS:
            self._html_models[hash(comm_id)] = None
            if len(self._html_models) > _MAX_HTML_MODELS:
                del self._html_models[next(iter(self._html_models))]
        state: dict[str, object] = _neutralize_all(
            {name: value for name, value in values.items() if _may_pass(name, value)}
        )
        if hash(comm_id) in self._html_models and isinstance(value := values.get("value"), str):
            state["value"] = markup.sanitize_html(value)
        if outputs is not None:
            state["outputs"] = [_output(one, markup) for one in decode(outputs, list[dict[str, Raw]])]
        return state


def _output(output: dict[str, Raw], markup: MarkupSanitizer) -> Raw:
    kept: dict[str, object] = {name: output[name] for name in _OUTPUT_FIELDS if name in output}
    if "data" in output:
        kept["data"] = sanitize_bundle(output["data"], markup)
    return Raw(msgspec.json.encode(kept))


def _may_pass(name: str, value: object) -> bool:
    match name, value:
        case "source" | "target", [str(), str(attribute)]:
            return bool(_LINKABLE.fullmatch(attribute))
        case "format", str(text):
            return bool(_FORMAT.fullmatch(text))
    return name not in ("source", "target", "format")


def _neutralize_all(value: Any) -> Any:
    if isinstance(value, str):
        return neutralize_tags(value)
    if isinstance(value, list):
        return list(map(_neutralize_all, value))
    if isinstance(value, dict):
        # When a browser copies this key, its value's keys are inherited.
        return {neutralize_tags(name): _neutralize_all(one) for name, one in value.items() if name != "__proto__"}
    return value


def _is_in_a_model(path: list[str | int]) -> bool:
    return path[1:2] == ["state"] and path[0] != "__proto__"


def _is_value(path: list[str | int]) -> bool:
    """Say whether a buffer is the value of a picture, a sound or a video, or one of the files of an upload."""
    match path:
        case ["value"] | ["value", int(), "content"]:
            return True
    return False
