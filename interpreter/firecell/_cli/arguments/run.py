import argparse
from pathlib import Path

from firecell._cli.arguments import add_backend, add_data, add_image, add_network, add_root, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="a notebook, or a .py, .sh, .R, .js or .ts file"
    )
    source.add_argument("-c", dest="code", help="code to run as one cell")
    add = parser.add_argument
    add("--language", metavar="NAME", help="python, bash, r, javascript or typescript (default: the file's, or python)")
    add("--upload", type=Path, action="append", default=[], metavar="PATH", help="a file or folder to put in the home")
    add("--out", type=Path, default="firecell-out", metavar="DIR", help="for pictures and files (default: %(default)s)")
    add_image(parser)
    add_root(parser)
    add_data(parser)
    add_network(parser)
    add("--timeout", type=float, metavar="SECONDS", help="the limit for each cell (default: 300)")
    add_backend(parser)
    finish_help(
        parser,
        "firecell run notebooks/tour.ipynb",
        "firecell run analysis.py --upload sales.csv --out report",
        "firecell run -c '1 + 1' --json",
        json="each cell's Execution as one line of JSON",
        notes="A folder NAME.data beside NAME.ipynb or NAME.py is uploaded too.\n"
        "With FIRECELL_URL and FIRECELL_TOKEN set, the sandbox runs on that gateway.",
        exits={0: "every cell ran", 1: "a cell failed"},
    )
