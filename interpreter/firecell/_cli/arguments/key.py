import argparse

from firecell._cli.arguments import OPERATOR_TOKEN_NOTE, add_actions, add_gateway, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    create, listing, revoke = add_actions(
        parser,
        create="make a key, and print its token",
        list="show the keys, without their tokens",
        revoke="end a key, its open requests and the sandbox tokens that it made",
    )
    create.add_argument("tenant", metavar="TENANT", help="a name in lower case; a new one makes a new tenant")
    create.add_argument("--name", metavar="TEXT", help="a note of what the key is for")
    create.add_argument("--ttl", type=float, metavar="SECONDS", help="when it expires (default: never)")
    listing.add_argument("tenant", nargs="?", metavar="TENANT", help="default: all")
    revoke.add_argument("id", metavar="ID", help="the key's id")
    for action, example in (
        (create, "firecell key create acme --name 'nightly reports' --ttl 86400"),
        (listing, "firecell key list acme"),
        (revoke, "firecell key revoke ID"),
    ):
        add_gateway(action)
        finish_help(action, example, json="the outcome as JSON", notes=OPERATOR_TOKEN_NOTE)
