"""Fresh randomness for each copy of an interpreter, except where the user has chosen a seed."""

import functools
import os
import random
import ssl
import tempfile
from types import ModuleType
from typing import Any

import numpy as np

# The names of the modules whose global generator was last seeded with a value.
SEEDED: set[str] = set()

_MODULES = (random, np.random)


def watch_seeding() -> None:
    """Keep `SEEDED` up to date from now on."""
    for module in _MODULES:
        if not hasattr(module.seed, "__wrapped__"):
            _watch(module)


def renew_randomness() -> None:
    # Libraries notice a fork by a changed pid, but a kernel's pid in its namespace can equal the template's.
    for module in _MODULES:
        if module.__name__ not in SEEDED:
            module.seed()
    ssl.RAND_add(os.urandom(48), 48)
    tempfile._name_sequence = None  # type: ignore[attr-defined]


def _watch(module: ModuleType) -> None:
    original = module.seed

    @functools.wraps(original)
    def seed(*arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        value = arguments[0] if arguments else options.get("a", options.get("seed"))
        (SEEDED.discard if value is None else SEEDED.add)(module.__name__)

    # So that pickle finds it by name.
    seed.__module__, seed.__qualname__ = module.__name__, "seed"
    vars(module)["seed"] = seed
