import argparse

from firecell._cli.arguments import finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    finish_help(
        parser,
        "firecell doctor",
        json="the findings as JSON",
        exits={0: "the backend that auto takes is ready", 1: "auto has no backend to take"},
    )
