import argparse
from pathlib import Path

from firecell._cli.arguments import add_data_dir, add_gateway, count, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sandbox", nargs="?", metavar="SANDBOX", help="the id of one, which may have ended (default: all)")
    add("--after", type=count, default=0, metavar="N", help="only the entries after number N")
    add_gateway(parser)
    add_data_dir(parser)
    add("--config", type=Path, metavar="FILE.toml", help="for its audit.path (default: FIRECELL_CONFIG)")
    finish_help(
        parser,
        "firecell audit",
        "firecell audit SANDBOX --after 120 --json",
        json="each entry as one line of JSON",
        notes="With a gateway's address it asks that, with FIRECELL_TOKEN.\nOtherwise it reads this machine's disk.",
    )
