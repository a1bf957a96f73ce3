import argparse

from firecell._cli.arguments import BAD_INPUT, CANNOT_RUN, add_gateway, finish_help

TIMED_OUT, END_UNKNOWN = 124, 125

_NOTES = """\
One word is a script for bash, and several are a program and its arguments. Options go before the first.
A pipe or a file on stdin is passed on. In a terminal, Enter ~ . detaches, and leaves the shell running."""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="the sandbox's id")
    # All from the first word on, or the -n of `git clean -n` would be taken for ours.
    words = add("words", nargs=argparse.PARSER, metavar="COMMAND", help="default: bash, on a terminal if this is one")
    words.required, words.default = False, []
    parser.allow_abbrev = False
    parser.usage = "%(prog)s ID [OPTION ...] [[--] COMMAND ...]"
    add("-t", "--terminal", action="store_true", help="run the command on a terminal")
    add("-n", "--no-stdin", action="store_true", help="pass no input on")
    add("--attach", metavar="COMMAND_ID", help="join a command or a terminal that was started before")
    add("--list", action="store_true", help="list the sandbox's commands instead")
    add("--cwd", metavar="DIR", help="default: /home/user")
    add("-u", "--user", metavar="NAME", help="user, or root if the sandbox has it (default: user)")
    add("-e", "--env", action="append", default=[], type=_variable, metavar="NAME=VALUE", help="a further variable")
    add("--timeout", type=float, metavar="SECONDS", help="kill it after so long (default: never)")
    add_gateway(parser)
    finish_help(
        parser,
        "firecell shell ID",
        "firecell shell ID 'ls | wc -l'",
        "firecell shell ID --cwd /tmp python train.py --epochs 3",
        "firecell shell ID --list",
        json="the outcome instead of the output, or each listed command, as one line of JSON",
        notes=_NOTES,
        exits={
            0: "the command succeeded. Any other code may also be its own, with 128 + N for signal N",
            BAD_INPUT: "bad input",
            CANNOT_RUN: "firecell could not do its part",
            TIMED_OUT: "it ran past --timeout",
            END_UNKNOWN: "it has no exit code: its sandbox was paused or ended, or its outcome is withheld",
        },
    )


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (name and has_value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
