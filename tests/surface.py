"""All that a program can depend on, a line for each thing. Run as a script, it prints surface.txt."""

import argparse
import inspect
import typing

import msgspec

import firecell
from firecell._cli.main import _parser
from firecell._config import Config
from firecell_gateway import _application
from firecell_gateway._cluster.node_routes import NodeRoutes
from support.tenant import registered_routes

_PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__")


def current():
    parts = [
        *(pair for name in firecell.__all__ for pair in python_class(name, getattr(firecell, name))),
        *commands(_parser()),
        *routes(),
        *settings("config", msgspec.inspect.type_info(Config)),
    ]
    return dict(sorted(parts))


def parse(text):
    return {name: words.split() for name, _, words in (line.partition(" |") for line in text.splitlines())}


def python_class(name, kind):
    if not inspect.isclass(kind):
        yield f"python {name}", [member.__name__ for member in typing.get_args(kind)]
        return
    if issubclass(kind, firecell.FirecellError):
        bases = [f"is:{base.__name__}" for base in kind.__mro__[1:] if base not in Exception.__mro__]
        yield f"python {name}", [f"code:{kind.code}", f"status:{kind.status}", *bases]
        return
    fields = getattr(kind, "__struct_fields__", ())
    yield f"python {name}", list(fields)
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("firecell")]
    for attribute, member in {key: value for base in own for key, value in vars(base).items()}.items():
        is_constructor = attribute == "__init__" and name.endswith(("Sandbox", "Keys", "Nodes", "Audit", "Approvals"))
        if attribute in fields or (attribute.startswith("_") and attribute not in _PROTOCOLS and not is_constructor):
            continue
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        reached = getter and getter.__annotations__.get("return")
        if isinstance(reached, str):
            reached = getter.__globals__.get(reached)
        if inspect.isclass(reached) and reached.__module__.startswith("firecell._sdk"):
            yield from python_class(f"{name}.{attribute}", reached)
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield f"python {name}.{attribute}()", list(arguments(function))
        else:
            yield f"python {name}.{attribute}", []


def arguments(function):
    """`2:name` can be given in the second place, and `name=` can be left out."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and (options := typing.get_args(parameter.annotation)):
            yield from (f"{option}=" for option in options[0].__annotations__)
        elif parameter.name not in ("self", "cls"):
            prefix = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}:"
            yield prefix + parameter.name + ("" if parameter.default is parameter.empty else "=")


def commands(parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from commands(child)
        elif action.dest != "help":
            words += action.option_strings or [(action.metavar or action.dest).upper()]
    yield f"command {parser.prog}", words


def routes():
    for route in (*registered_routes(), *NodeRoutes(None, None, None, None, None).routes()):
        query = [f"?{name}" for name in getattr(route.query, "__struct_encode_fields__", ())]
        yield (
            f"route {route.method} {route.path}",
            [*query, *getattr(route.request, "__struct_encode_fields__", ())],
        )
    for path in (_application.CHANNELS, _application.SOCKET):
        yield f"route WebSocket {path}", []


def settings(name, kind):
    if isinstance(kind, msgspec.inspect.StructType):
        yield name, [field.encode_name for field in kind.fields]
        for field in kind.fields:
            yield from settings(f"{name} {field.encode_name}", field.type)
    else:
        inner = (getattr(kind, attribute, None) for attribute in ("type", "item_type", "value_type"))
        for one in (*filter(None, inner), *getattr(kind, "types", ())):
            yield from settings(name, one)


if __name__ == "__main__":
    for name, words in current().items():
        print(name, *(["|", *words] if words else []))
