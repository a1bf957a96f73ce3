"""The commands and their exit codes. A command, and even its arguments, are imported only when it is chosen."""

import argparse
import importlib
import io
import sys
from collections.abc import Container

from firecell._cli.arguments import BAD_INPUT, CANNOT_RUN, INTERRUPTED
from firecell._errors import FirecellError, InvalidRequest

# Each has `declare(parser)` in arguments/NAME.py, and `main(arguments)` in NAME.py.
_COMMANDS = {
    "run": "run a notebook, a script or some code in a new sandbox",
    "eval": "run many notebooks, each in a new sandbox, and report which pass",
    "serve": "serve sandboxes over HTTP",
    "mcp": "give a client of the Model Context Protocol a sandbox",
    "ls": "list the sandboxes on a running gateway",
    "rm": "destroy sandboxes on a running gateway",
    "shell": "open a terminal, or run a command, in a sandbox on a running gateway",
    "key": "make, list or revoke tenants' keys on a running gateway",
    "node": "list, drain or restart the nodes of a cluster",
    "audit": "show what was sent to sandboxes, by whom, and what it did",
    "approval": "see, allow or deny what hooks hold on a running gateway",
    "doctor": "say which backends are ready, and how to enable the others",
    "image": "build, list or remove the image that microVMs and gVisor run",
    "kernel": "install or remove a sandboxed kernel for Jupyter and VS Code",
}

_EPILOG = """\
examples:
  firecell run -c '1 + 1'
  firecell doctor

`firecell COMMAND --help` has each command's examples and exit codes."""


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"firecell {version('firecell')}")
        parser.exit()


def _parser(chosen: Container[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="firecell",
        description="Run untrusted notebook cells in sandboxes.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in chosen:
            importlib.import_module(f"firecell._cli.arguments.{name}").declare(command)
    return parser


def main() -> int:
    arguments = _parser(sys.argv[1:]).parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status: int = importlib.import_module(f"firecell._cli.{arguments.command}").main(arguments)
    except (FirecellError, OSError) as error:
        from firecell._cli.terminal import note

        note(f"firecell: {error}")
        return BAD_INPUT if isinstance(error, InvalidRequest) else CANNOT_RUN
    except KeyboardInterrupt:
        return INTERRUPTED
    return status
