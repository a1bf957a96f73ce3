"""Keep a cell's patches, such as `socket.socket = …`, away from the code that freezes, revives and saves its kernel."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

_MODULES = ("builtins", "gc", "json", "os", "random", "select", "signal", "socket", "time")
# Not the code that looks for such patches, to carry them.
_SHIELDED = tuple(
    f"firecell_guest.{name}"
    for name in (
        *("_undo", "_system", "_carry.bulk", "_carry.saving", "_carry.sending", "_carry.state"),
        *("_kernel.kernel", "_kernel.own_descriptors", "_kernel.revival", "_kernel.spare_descriptors"),
    )
)
_copies: dict[ModuleType, ModuleType] = {}


def shield_own_code() -> None:
    """Have that code use copies of these modules, as they are now."""
    for module in map(importlib.import_module, _MODULES):
        _copies[module] = ModuleType(module.__name__)
        vars(_copies[module]).update(vars(module))
    for names in [vars(module) for name, module in sys.modules.items() if name.startswith(_SHIELDED)]:
        names.update({name: _copies.get(one, one) for name, one in names.items() if isinstance(one, ModuleType)})
        names.setdefault("open", open)


@contextlib.contextmanager
def without_patches() -> Iterator[None]:
    """Take the patches off these modules, for a block that calls libraries while no thread of the user's runs."""
    patches = [
        (vars(module), name, original, patch)
        for module, copy in _copies.items()
        for name, original in vars(copy).items()
        if callable(original) and (patch := vars(module).get(name, original)) is not original
    ]
    for names, name, original, _ in patches:
        names[name] = original
    try:
        yield
    finally:
        for names, name, _, patch in patches:
            names[name] = patch
