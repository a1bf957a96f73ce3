import argparse

from firecell._cli.arguments import add_gateway, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the ids")
    add_gateway(parser)
    finish_help(
        parser,
        "firecell ls",
        "firecell ls --url http://127.0.0.1:8888 --json",
        json="them as a JSON list",
        notes="It shows those that FIRECELL_TOKEN may see: a key its tenant's, and the operator's token all.",
    )
