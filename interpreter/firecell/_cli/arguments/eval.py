import argparse
from pathlib import Path

from firecell._cli.arguments import add_backend, add_data, add_image, between, count, finish_help

IGNORED = ("durations", "missing", "pictures", "stderr", "styling", "unmarked", "widgets")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a .ipynb or .py file, a folder, or a .jsonl task list")
    add("-j", "--jobs", type=between(1, 256), metavar="N", help="notebooks to run at once (default: one for each core)")
    add("--out", type=Path, default="firecell-eval", metavar="DIR", help="for all results (default: %(default)s)")
    add("--fresh", action="store_true", help="also run what an earlier run into DIR finished")
    add("--keep-failed", action="store_true", help="leave the sandbox of a failed notebook to attach to")
    add("--resume-failed", action="store_true", help="keep the state before a failing cell, to go on from next time")
    add_backend(parser)
    settings = parser.add_argument_group("settings, which a task in a list may also have")
    add = settings.add_argument
    add("--setup", metavar="FILE", help="a .ipynb or .py file to run once; each notebook starts from a copy")
    add("--allow-errors", action="store_true", help="let any cell raise, except a grading cell")
    add("--compare", action="store_true", help="check outputs against those stored in the notebook")
    add("--tolerance", type=float, metavar="X", help="the relative difference allowed in a number")
    add("--abs-tolerance", type=float, metavar="X", help="the absolute difference allowed in a number")
    add("--picture-tolerance", type=float, metavar="X", help="the fraction of a picture's pixels that may differ")
    add("--ignore", action="append", choices=IGNORED, metavar="KIND", help=f"do not compare: {', '.join(IGNORED)}")
    add("--mask", action="append", metavar="REGEX", help="text that may differ, such as a date")
    add("-p", "--parameter", action="append", default=[], metavar="NAME=VALUE", help="VALUE is JSON, or else text")
    add("--upload", action="append", default=[], metavar="PATH", help="a file or folder to put in the home")
    add_image(settings)
    add_data(settings)
    add("--grading", metavar="FILE", help="a .ipynb or .py file to run once the notebook has ended")
    add("--grading-upload", action="append", default=[], metavar="PATH", help="a file or folder for the grading only")
    add("--grade-apart", action="store_true", help="grade in a new sandbox, from the notebook's files and outputs")
    add("--timeout", type=float, metavar="SECONDS", help="the limit for each cell (default: 300)")
    add("--notebook-timeout", type=float, metavar="SECONDS", help="the limit for all the cells of a notebook")
    add("--memory-mb", type=count, metavar="N", help="the memory of each sandbox (default: 2048)")
    finish_help(
        parser,
        "firecell eval notebooks/ --compare",
        "firecell eval answers/ --grading checks.py --upload sales.csv",
        "firecell eval tasks.jsonl --jobs 8 --out results",
        json="each notebook's result as one line of JSON, and the summary on stderr",
        notes="The same command again resumes: it runs only what has not finished, or has changed.\n"
        "With FIRECELL_URL and FIRECELL_TOKEN set, the sandboxes run on that gateway.",
        exits={0: "all passed", 1: "some did not"},
    )
