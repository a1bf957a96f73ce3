import argparse

from firecell._cli.arguments import OPERATOR_TOKEN_NOTE, add_actions, add_gateway, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    listing, drain, reopen, restart = add_actions(
        parser,
        list="show the nodes that have a worker",
        drain="move a node's sandboxes to others, and give it no more",
        reopen="let a drained node have sandboxes again",
        restart="replace an idle node's worker by one with a gateway's present settings",
    )
    for action in (drain, reopen, restart):
        action.add_argument("id", metavar="ID", help="the node's id")
    drain.add_argument("--accept-loss", action="store_true", help="move sandboxes that would lose something too")
    drain.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="the wait for running cells (default: 600)"
    )
    for action, example in (
        (listing, "firecell node list"),
        (drain, "firecell node drain ID --timeout 60"),
        (reopen, "firecell node reopen ID"),
        (restart, "firecell node restart ID"),
    ):
        add_gateway(action)
        exits = {1: "some sandboxes stayed"} if action is drain else None
        finish_help(action, example, json="the outcome as JSON", notes=OPERATOR_TOKEN_NOTE, exits=exits)
