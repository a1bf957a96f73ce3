"""What only a later Python gets wrong. `.ci/newest-python` runs it on one."""

import importlib
import inspect
import pkgutil

import pytest

import firecell._sdk

pytestmark = pytest.mark.on_newest_python


def test_every_method_of_the_sdk_has_a_signature():
    """Since Python 3.14, `list[...]` in an annotation finds a method of that name."""
    found = pkgutil.walk_packages(firecell._sdk.__path__, "firecell._sdk.")
    modules = [importlib.import_module(one.name) for one in found]
    classes = {one for module in modules for one in vars(module).values() if inspect.isclass(one)}
    ours = [one for one in classes if one.__module__.startswith("firecell.")]
    methods = [method for one in ours for _, method in inspect.getmembers(one, inspect.isfunction)]
    assert "list" in {method.__name__ for method in methods}
    assert all(inspect.signature(method) is not None for method in methods)
