"""What each command takes: a module for each, with `declare(parser)`, that imports nothing heavy.

The module of the same name in the package above does the work.
"""

import argparse
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path

BAD_INPUT, CANNOT_RUN, INTERRUPTED = 2, 3, 130
OPERATOR_TOKEN_NOTE = "FIRECELL_TOKEN must be the operator's token."

_EXITS = {0: "done", BAD_INPUT: "bad input", CANNOT_RUN: "firecell could not do its part", INTERRUPTED: "interrupted"}


def finish_help(
    parser: argparse.ArgumentParser,
    *examples: str,
    json: str | None,
    notes: str = "",
    exits: Mapping[int, str | None] | None = None,
) -> None:
    """Finish a command's help, and give it `--json`.

    `json` says what that prints, and is None only for a command that prints no data. `exits` has the exit codes that
    differ from the usual ones, with None for one that the command never gives.
    """
    if json:
        parser.add_argument("--json", action="store_true", help=f"print {json}")
    codes = [f"  {code:<3}  {meaning}" for code, meaning in sorted({**_EXITS, **(exits or {})}.items()) if meaning]
    parts = ["examples:\n" + textwrap.indent("\n".join(examples), "  "), notes, "\n".join(["exit codes:", *codes])]
    parser.epilog = "\n\n".join(filter(None, parts))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def add_actions(parser: argparse.ArgumentParser, **summaries: str) -> list[argparse.ArgumentParser]:
    actions = parser.add_subparsers(dest="action", required=True)
    parser.epilog = f"`{parser.prog} ACTION --help` has examples and exit codes."
    return [actions.add_parser(name, help=summary, description=summary) for name, summary in summaries.items()]


def add_gateway(parser: argparse.ArgumentParser, default: str = "FIRECELL_URL") -> None:
    parser.add_argument("--url", help=f"the gateway (default: {default})")
    parser.add_argument(
        "--ca-file", type=Path, metavar="FILE", help="the authority of a gateway's TLS (default: FIRECELL_CA_FILE)"
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="default: FIRECELL_BACKEND, or auto")


def add_image(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--image", metavar="NAME", help="one that `firecell image build` has made (default: default)")


def add_root(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--root", action="store_const", const=True, help="give its code sudo and a writable system (not on process)"
    )


def add_data(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--data", action="append", metavar="NAME", help="a data source of the operator's, read-only at /data/NAME"
    )


def add_network(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--allow", action="append", default=[], metavar="HOST[:PORT]", help="a host that it may reach")
    add("--upstream", action="append", default=[], metavar="NAME", help="an upstream that it may call")


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir", type=Path, metavar="DIR", help="default: FIRECELL_DATA_DIR, or ~/.local/share/firecell"
    )


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return whole_number


def port(text: str) -> int:
    if count(text) > 65535:
        raise argparse.ArgumentTypeError("ports end at 65535")
    return int(text)
