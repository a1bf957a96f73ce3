"""`firecell rm`: destroy sandboxes on a gateway."""

import argparse

from firecell._cli.formatting import json_line
from firecell._cli.gateways import gateway_of
from firecell._cli.terminal import note
from firecell._errors import InvalidRequest, SandboxNotFound
from firecell._sdk.loop import background_loop
from firecell._sdk.remote import RemoteSandbox


def main(arguments: argparse.Namespace) -> int:
    if not all(one and one.isprintable() for one in arguments.ids):
        raise InvalidRequest("an ID is empty, or is not text")
    gateway = gateway_of(arguments)
    removed: list[str] = []
    not_found: list[str] = []
    try:
        for sandbox_id in dict.fromkeys(arguments.ids):
            try:
                background_loop().wait(RemoteSandbox(gateway, sandbox_id).destroy())
            except SandboxNotFound as error:
                not_found.append(sandbox_id)
                note(f"firecell: {error}")
            else:
                removed.append(sandbox_id)
                if not arguments.json:
                    print(f"Removed {sandbox_id}", flush=True)
    finally:
        if arguments.json:
            print(json_line({"removed": removed, "not_found": not_found}))
    return 1 if not_found else 0
