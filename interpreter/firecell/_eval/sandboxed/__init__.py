"""Code that an evaluation sends into a sandbox as text, so that any gateway will do.

A module may import only what any sandbox has, and the modules that `loader_expression` is given before it: firecell
is not installed there.
"""

import functools
from importlib.resources import files


@functools.cache
def loader_expression(*names: str) -> str:
    """Return an expression that runs these modules in a kernel, without naming a variable, and gives the last."""
    sources = [(f"{__name__}.{name}", files(__name__).joinpath(f"{name}.py").read_text("utf-8")) for name in names]
    return (
        "[(exec(compile(source, name, 'exec'), vars(module)), module)[1] "
        f"for name, source in {sources!r} "
        "for module in [__import__('types').ModuleType(name)] "
        "if not __import__('sys').modules.update({name: module})][-1]"
    )
