import argparse

from firecell._cli.arguments import OPERATOR_TOKEN_NOTE, add_actions, add_gateway, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    listing, show, allow, deny = add_actions(
        parser,
        list="show what is waiting",
        show="show the whole code, and any output",
        allow="let it run, or release its output",
        deny="refuse it, or withhold its output",
    )
    for action in (show, allow, deny):
        action.add_argument("id", metavar="ID", help="the approval's id")
    for action in (allow, deny):
        action.add_argument("--reason", metavar="TEXT", help="for the audit trail and, with a deny, the submitter")
    for action, example, json in (
        (listing, "firecell approval list", "each as one line of JSON"),
        (show, "firecell approval show ID", "it as one line of JSON"),
        (allow, "firecell approval allow ID", "the outcome as JSON"),
        (deny, "firecell approval deny ID --reason 'it drops a table'", "the outcome as JSON"),
    ):
        add_gateway(action)
        finish_help(action, example, json=json, notes=OPERATOR_TOKEN_NOTE)
