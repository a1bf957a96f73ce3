"""The settings and registries of the libraries for analysis, beyond those in `interpreter_state`."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from firecell_guest._carry.extras.settings import GONE, Setting, attributes, functions, mapping, value
from firecell_guest._carry.extras.survey import Survey
from firecell_guest._results.charts.watching import wrap

_ALTAIR_REGISTRIES = ("data_transformers", "renderers", "theme._themes", "vegalite_compilers")

# The functions that have seeded a generator whose state cannot be read.
_seeded: set[str] = set()


def _write_font(module: Any, _: object, font: object) -> None:
    if font is not GONE and font not in module.fontManager.ttflist:
        module.fontManager.ttflist.append(font)
        module.fontManager._findfont_cached.cache_clear()


def _write_style(style: Any, name: str, new: object) -> None:
    style.library[name] = new
    style.available[:] = sorted(one for one in style.library if not one.startswith("_"))


def _altair_registries(altair: Any) -> dict[str, Any]:
    registries = {name: getattr(altair, name, None) for name in _ALTAIR_REGISTRIES}
    return registries | {"theme._themes": altair.theme._themes}


def _read_altair(altair: Any) -> dict[tuple[str, ...], object]:
    found: dict[tuple[str, ...], object] = {}
    for name, registry in _altair_registries(altair).items():
        found |= {(name, "plugin", key): plugin for key, plugin in registry._plugins.items()}
        found[name, "active"] = (registry.active, dict(registry._options), dict(registry._global_settings))
    return found


def _write_altair(altair: Any, key: tuple[str, ...], new: Any) -> None:
    registry = _altair_registries(altair)[key[0]]
    if key[1] == "plugin":
        registry.register(key[2], None if new is GONE else new)
    else:
        registry.enable(new[0], **new[1])
        registry._global_settings.update(new[2])


def _read_express_defaults(module: Any) -> dict[str, object]:
    return {name: getattr(module.defaults, name) for name in module.defaults.__slots__}


def _write_template(module: Any, name: str, template: Any) -> None:
    if template is GONE:
        del module.templates[name]
    else:
        module.templates[name] = template


def _read_polars(polars: Any) -> dict[str, object]:
    return dict(polars.Config.state())


def _write_polars(polars: Any, name: str, new: object) -> None:
    """Set one of Polars' settings. The others are variables of the environment, which it reads once."""
    if name.startswith("set_"):
        getattr(polars.Config, name)(new)
    elif hasattr(polars.Config, "reload_env_vars"):
        polars.Config.reload_env_vars()


def _nesting(module: str) -> Setting:
    return value(module, lambda _: hasattr(asyncio, "_nest_patched"), lambda one, _: one.apply())


def _mentioning(name: str, setting: Setting) -> Setting:
    """Count a change only if the user's code has this name. The library itself loads the entries on first use."""
    return setting._replace(counts=lambda survey, *_: survey.mentions(name))


SETTINGS = {
    "altair.registries": Setting("altair", _read_altair, _write_altair),
    "joblib.parallel_config": mapping("joblib.parallel", lambda one: vars(one._backend)),
    "matplotlib.color_sequences": mapping("matplotlib.colors", lambda one: one._color_sequences._color_sequences),
    "matplotlib.colormaps": mapping("matplotlib", lambda one: one.colormaps._cmaps, is_shared=True),
    "matplotlib.colors": mapping("matplotlib.colors", lambda one: one._colors_full_map),
    "matplotlib.fonts": Setting(
        "matplotlib.font_manager", lambda one: {id(font): font for font in one.fontManager.ttflist}, _write_font
    ),
    "matplotlib.style": _mentioning("style", Setting("matplotlib.style", lambda one: one.library, _write_style)),
    "nest_asyncio.apply": _nesting("nest_asyncio"),
    "nest_asyncio2.apply": _nesting("nest_asyncio2"),
    "numpy.polynomial.set_default_printstyle": attributes(
        "numpy.polynomial._polybase", "ABCPolyBase", ["_use_unicode"]
    ),
    "numpy.setbufsize": functions("numpy", "getbufsize", "setbufsize"),
    "numpy.seterrcall": functions("numpy", "geterrcall", "seterrcall"),
    "plotly.express.defaults": Setting(
        "plotly.express._core", _read_express_defaults, lambda one, name, new: setattr(one.defaults, name, new)
    ),
    "plotly.io.renderers": attributes("plotly.io._renderers", "renderers", ["default", "render_on_display"]),
    "plotly.io.templates": _mentioning(
        "templates", Setting("plotly.io._templates", lambda one: one.templates._templates, _write_template)
    ),
    "plotly.io.templates.default": value(
        "plotly.io._templates",
        lambda one: one.templates.default,
        lambda one, new: setattr(one.templates, "default", new),
    ),
    "polars.Config": Setting("polars", _read_polars, _write_polars),
    "pyarrow.set_cpu_count": _mentioning("set_cpu_count", functions("pyarrow", "cpu_count", "set_cpu_count")),
    "scipy.special.seterr": Setting(
        "scipy.special", lambda one: one.geterr(), lambda one, name, new: one.seterr(**{name: new})
    ),
    "sklearn.set_config": Setting(
        "sklearn", lambda one: one.get_config(), lambda one, name, new: one.set_config(**{name: new})
    ),
    "sympy.init_printing": mapping("sympy.printing.printer", lambda one: one.Printer._global_settings),
}


def watch_polars_seed(polars: Any) -> None:
    def set_seed(call: Callable[..., None], /, *arguments: object, **options: object) -> None:
        call(*arguments, **options)
        _seeded.add("polars.set_random_seed")

    wrap(polars, "set_random_seed", set_seed)
    polars.set_random_seed.__module__ = "polars"


def name_seeds(survey: Survey) -> None:
    for name in _seeded:
        survey.lose(f"the seed of `{name}`")


def carry_open_figures(survey: Survey) -> None:
    """Carry the figures that pyplot has open, as it has between cells unless it draws inline."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    for number, manager in list(helpers.Gcf.figs.items()) if helpers else ():
        survey.carry(f"matplotlib.pyplot.figure({number})", restore_open_figure, manager.canvas.figure, number)


def restore_open_figure(figure: Any, number: int) -> None:
    """Give a figure its number, and make it the current one. Loading has opened it under the next that was free."""
    managers, manager = sys.modules["matplotlib._pylab_helpers"].Gcf.figs, figure.canvas.manager
    if managers.get(manager.num) is manager:
        del managers[manager.num]
    manager.num = number
    vars(figure).update({name: number for name in ("number", "_number") if name in vars(figure)})
    managers.pop(number, None)
    managers[number] = manager
