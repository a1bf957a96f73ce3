"""Adding the chart to the MIME bundles that Plotly and Altair make for themselves."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from firecell_guest._results.charts.encoding import MAX_NUMBERS_IN_CHART, encode_chart
from firecell_guest._results.charts.model import Chart
from firecell_guest._results.charts.plotly.figure import read_plotly
from firecell_guest._results.charts.vega.chart import read_vega_lite
from firecell_guest._results.charts.watching import ignoring_errors, wrap
from firecell_guest._wire import CHART_MIME

_Spec = dict[str, Any]


def watch_plotly(module: ModuleType) -> None:
    def build(method: Callable[..., Any], config: object, figure: _Spec, /, *arguments: Any, **options: Any) -> Any:
        bundle = method(config, figure, *arguments, **options)
        return bundle and {**_entries("Plotly", read_plotly, figure), **bundle}

    wrap(type(module.renderers), "_build_mime_bundle", build)
    # This is its choice in a stock kernel. In ours it would also send all of plotly.js with the first figure.
    if not os.environ.get("PLOTLY_RENDERER"):
        module.renderers.default = "plotly_mimetype"


def watch_altair(altair: ModuleType) -> None:
    mime = f"application/vnd.vegalite.{altair.SCHEMA_VERSION.split('.')[0]}+json"

    def get(method: Callable[..., Any], registry: object) -> Any:
        render = method(registry)

        def render_with_chart(spec: _Spec, **options: Any) -> Any:
            rendered = render(spec, **options)
            bundle, metadata = rendered if isinstance(rendered, tuple) else (rendered, {})
            spec_entry = {} if any("vegalite" in name for name in bundle) else {mime: spec}
            return {**_entries("Altair", read_vega_lite, spec), **spec_entry, **bundle}, metadata

        return render and render_with_chart

    wrap(type(altair.renderers), "get", get)


def _entries(library: str, read: Callable[[_Spec], Chart], spec: _Spec) -> dict[str, Any]:
    chart = encode_chart(Chart(None, [], {"figure"}))
    with ignoring_errors():
        # The specification shares the message.
        chart = encode_chart(read(spec), MAX_NUMBERS_IN_CHART // 2)
    return {CHART_MIME: chart, "text/plain": f"<{library} figure>"}
