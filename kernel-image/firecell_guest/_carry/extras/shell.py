"""What IPython holds: extensions, configuration, magics, hooks, formatters, and the latest outputs."""

import contextlib
import io
import pickle
import sys
from typing import Any

from matplotlib.artist import Artist
from traitlets.config import Application, Config

from firecell_guest._carry import rebuild
from firecell_guest._carry.extras.settings import GONE, Setting, is_users, value, write_entry
from firecell_guest._carry.extras.survey import Survey, is_kernels, package_of

_PRINTERS = ("type_printers", "deferred_printers")
_TRANSFORMERS = ("ast_transformers", "input_transformers_cleanup", "input_transformers_post")
_SIMPLE = (str, int, float, bool, set, type(None))
_RELOADER_STATE = ("enabled", "check_all", "autoload_obj", "modules", "skip_modules", "modules_mtimes")
_MAX_OUTPUTS = 100
_MAX_OUTPUT_BYTES = 2**22


def _shell() -> Any:
    return rebuild.shell()


def _read_config(_: object) -> dict[tuple[str, str], object]:
    sections = {name: section for name, section in _shell().config.items() if isinstance(section, Config)}
    return {(name, trait): one for name, section in sections.items() for trait, one in section.items()}


def _write_config(_: object, key: tuple[str, str], new: object) -> None:
    if new is not GONE:
        for configurable in _shell().configurables:
            configurable.update_config(Config({key[0]: {key[1]: new}}))


def _configurables() -> dict[str, Any]:
    shell = _shell()
    found = (*shell.configurables, *shell.display_formatter.formatters.values())
    # The application has the addresses of this kernel.
    return {type(one).__name__: one for one in found if not isinstance(one, Application)}


def _read_traits(_: object) -> dict[tuple[str, str], object]:
    return {
        (name, trait): one
        for name, configurable in _configurables().items()
        for trait, one in configurable._trait_values.items()
        if type(one) in _SIMPLE and (kind := configurable._traits.get(trait)) and kind.metadata.get("config")
        if one != kind.default_value
    }


def _write_trait(_: object, key: tuple[str, str], new: object) -> None:
    if new is not GONE and (configurable := _configurables().get(key[0])) and getattr(configurable, key[1]) != new:
        setattr(configurable, key[1], new)


def _read_switches(_: object) -> dict[str, object]:
    shell = _shell()
    lists = {"active_types": list(shell.display_formatter.active_types), "dir_stack": list(shell.dir_stack)}
    return {"xmode": shell.InteractiveTB.mode, "call_pdb": shell.call_pdb, **lists}


def _write_switch(_: object, name: str, new: object) -> None:
    if name == "xmode":
        _shell().InteractiveTB.set_mode(new)
    else:
        setattr(_shell().display_formatter if name == "active_types" else _shell(), name, new)


def _read_printers(_: object) -> dict[tuple[str, str, object], object]:
    return {
        (mime, table, kind): printer
        for mime, formatter in _shell().display_formatter.formatters.items()
        for table in _PRINTERS
        for kind, printer in formatter._trait_values.get(table, {}).items()
    }


def _write_printer(_: object, key: tuple[str, str, object], new: object) -> None:
    write_entry(getattr(_shell().display_formatter.formatters[key[0]], key[1]), key[2], new)


def _is_users_printer(survey: Survey, key: object, printer: Any) -> bool:
    """Tell whether a printer was registered, and is not one of IPython's that has been looked up since."""
    if printer is GONE:
        return key[1] == "type_printers"  # type: ignore[index, no-any-return]
    return package_of(printer) != "IPython" and not is_kernels(printer)


def _read_magics(_: object) -> dict[tuple[str, str], object]:
    return {(kind, name): one for kind, table in _shell().magics_manager.magics.items() for name, one in table.items()}


def _is_users_magic(survey: Survey, _: object, magic: object) -> bool:
    return magic is GONE or type(magic).__name__ in ("Alias", "MagicAlias") or survey.is_users(magic)


def _hook_lists() -> dict[str, list[Any]]:
    shell = _shell()
    return {name: getattr(shell, name) for name in _TRANSFORMERS} | dict(shell.events.callbacks)


def _read_hooks(_: object) -> dict[tuple[str, int], object]:
    return {(name, place): hook for name, hooks in _hook_lists().items() for place, hook in enumerate(hooks)}


def _write_hook(_: object, key: tuple[str, int], hook: object) -> None:
    if hook not in (hooks := _hook_lists()[key[0]]):
        hooks.append(hook)


def _reloader() -> Any:
    return _shell().magics_manager.registry["AutoreloadMagics"]._reloader


SETTINGS = {
    "IPython.config": Setting("IPython", _read_config, _write_config),
    "IPython.traits": Setting("IPython", _read_traits, _write_trait),
    "IPython.switches": Setting("IPython", _read_switches, _write_switch),
    "IPython.formatters": Setting(
        "IPython",
        lambda _: _shell().display_formatter.formatters,
        lambda _, mime, new: write_entry(_shell().display_formatter.formatters, mime, new),
    ),
    "IPython.printers": Setting("IPython", _read_printers, _write_printer, True, _is_users_printer),
    "IPython.magics": Setting(
        "IPython",
        _read_magics,
        lambda _, key, new: write_entry(_shell().magics_manager.magics[key[0]], key[1], new),
        counts=_is_users_magic,
    ),
    "IPython.hooks": Setting("IPython", _read_hooks, _write_hook, counts=is_users),
    "IPython.methods": Setting(
        "IPython",
        lambda _: {name: one for name, one in vars(_shell()).items() if callable(getattr(type(_shell()), name, None))},
        lambda _, name, new: setattr(_shell(), name, new),
        counts=is_users,
    ),
    "IPython.set_custom_exc": value(
        "IPython",
        lambda _: (_shell().custom_exceptions, _custom_handler()),
        lambda _, new: _shell().set_custom_exc(*new),
    ),
    "IPython.autoreload": Setting(
        "IPython.extensions.autoreload",
        lambda _: {name: getattr(_reloader(), name) for name in _RELOADER_STATE},
        lambda _, name, new: setattr(_reloader(), name, new),
    ),
}


def _custom_handler() -> object:
    """Return the handler that `set_custom_exc` has wrapped."""
    wrapper = _shell().CustomTB.__func__
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return cells["handler"].cell_contents if "handler" in cells else None


def carry_extensions(survey: Survey) -> None:
    for name in sorted(survey.shell.extension_manager.loaded - {"IPython.extensions.storemagic", "storemagic"}):
        survey.carry(f"%load_ext {name}", restore_extension, name, name in survey.own_modules)


def restore_extension(name: str, is_own: bool) -> None:
    """Load an extension. What one of the user's own did is carried, as a cell's doing is."""
    manager = _shell().extension_manager
    manager.loaded.add(name) if is_own else manager.load_extension(name)


class _OutputPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # Most plotting calls return an artist, which holds its whole figure. Polars may hang in a fork.
        if isinstance(value, Artist) or package_of(value) == "polars":
            raise pickle.PicklingError("it is not worth saving")
        return NotImplemented


class _Budget(io.BytesIO):
    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._room:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


def carry_outputs(survey: Survey, variables: dict[str, object]) -> None:
    """Carry `Out`: those that are variables, and the latest small ones. Few are used again, so none is a loss."""
    names = {id(one): name for name, one in variables.items()}
    outputs: dict[int, str | bytes | None] = {}
    room = _MAX_OUTPUT_BYTES
    for number, output in reversed(survey.shell.history_manager.output_hist.items()):
        outputs[number] = names.get(id(output))
        if outputs[number] is None and len(outputs) <= _MAX_OUTPUTS:
            with contextlib.suppress(Exception):
                _OutputPickler(stream := _Budget(room), pickle.HIGHEST_PROTOCOL).dump(output)
                outputs[number], room = stream.getvalue(), room - stream.tell()
    if outputs:
        survey.carry("IPython.Out", restore_outputs, outputs)


def restore_outputs(outputs: dict[int, str | bytes | None]) -> None:
    shell = _shell()
    history, shown = shell.history_manager.output_hist, {}
    for number, saved in reversed(outputs.items()):
        with contextlib.suppress(Exception):
            history[number] = shown[f"_{number}"] = shell.user_ns[saved] if type(saved) is str else pickle.loads(saved)  # type: ignore[arg-type]
    for name, number in zip(("_", "__", "___"), outputs, strict=False):
        # One that the user has set is a variable, and IPython leaves it alone.
        if number in history and shell.user_ns.get(name) is getattr(shell.displayhook, name):
            setattr(shell.displayhook, name, history[number])
            shown[name] = history[number]
    shell.push(shown, interactive=False)


def name_widgets(survey: Survey, variables: dict[str, object]) -> None:
    """Name the widgets that call the user's code. Others, such as a finished progress bar, are only output."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    for widget in list(getattr(module, "_instances", {}).values()):
        if any(widget is one for one in variables.values()):
            continue
        observers = [one for kinds in widget._trait_notifiers.values() for some in kinds.values() for one in some]
        clicks = getattr(getattr(widget, "_click_handlers", None), "callbacks", [])
        if any(survey.is_users(one, 1) for one in (*observers, *clicks, vars(widget).get("f"))):
            survey.lose(f"a widget ({type(widget).__name__})")
