"""`firecell node`: list, drain, reopen and restart a cluster's nodes."""

import argparse

import msgspec

from firecell._cli.formatting import column_lines
from firecell._cli.terminal import printable
from firecell._sdk.nodes import Nodes


def main(arguments: argparse.Namespace) -> int:
    nodes, code = Nodes(arguments.url, ca_file=arguments.ca_file), 0
    outcome: object
    if arguments.action == "list":
        outcome = listed = nodes.list()
        rows = [("ID", "ADDRESS", "STATE", "BACKEND", "SANDBOXES", "IMAGES")]
        rows += [
            (one.id, one.address, one.state, one.backend, str(one.sandboxes), ",".join(one.images)) for one in listed
        ]
        lines = column_lines(rows)
    elif arguments.action == "drain":
        outcome = drained = nodes.drain(arguments.id, accept_loss=arguments.accept_loss, timeout=arguments.timeout)
        lines = [f"{len(drained.moved):,} moved, {len(drained.stayed):,} stayed"]
        for sandbox_id, why in drained.stayed.items():
            lines.append(f"{sandbox_id}: {' '.join(printable(why).split()).replace('`accept_loss`', '--accept-loss')}")
        code = 1 if drained.stayed else 0
    else:
        (nodes.reopen if arguments.action == "reopen" else nodes.restart)(arguments.id)
        outcome, lines = {f"{arguments.action}ed": arguments.id}, [f"{arguments.action.title()}ed {arguments.id}"]
    print(msgspec.json.encode(outcome).decode() if arguments.json else "\n".join(lines))
    return code
