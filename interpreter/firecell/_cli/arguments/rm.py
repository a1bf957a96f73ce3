import argparse

from firecell._cli.arguments import add_gateway, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="a sandbox's id, as `firecell ls` shows it")
    add_gateway(parser)
    finish_help(
        parser,
        "firecell rm sb5c1e0b7a9d2f4e6a8c31",
        "firecell rm ID ID --json",
        json="the ids that were removed, and those that were not found, as JSON",
        notes="The token is FIRECELL_TOKEN. A sandbox's checkpoints are kept.",
        exits={0: "all were removed", 1: "some were not found; the others were removed"},
    )
