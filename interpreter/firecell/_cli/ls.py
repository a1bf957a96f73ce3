"""`firecell ls`: the sandboxes on a gateway."""

import argparse

from firecell._cli.formatting import json_line, minute, print_columns, visible
from firecell._cli.gateways import gateway_of
from firecell._models.sandboxes import SandboxInfo
from firecell._sdk.loop import background_loop

_METADATA_CHARS = 60


def main(arguments: argparse.Namespace) -> int:
    listed = background_loop().wait(gateway_of(arguments).call("GET", "/sandboxes", list[SandboxInfo]))
    listed.sort(key=lambda sandbox: sandbox.created_at)
    if arguments.json:
        print(json_line([sandbox.id for sandbox in listed] if arguments.quiet else listed))
    elif arguments.quiet:
        for sandbox in listed:
            print(sandbox.id)
    else:
        print_columns([("ID", "STATE", "TENANT", "BACKEND", "CREATED", "EXPIRES", "METADATA"), *map(_row, listed)])
    return 0


def _row(one: SandboxInfo) -> tuple[str, ...]:
    metadata = " ".join(f"{name}={value}" for name, value in one.metadata.items())
    shown = visible(metadata if len(metadata) <= _METADATA_CHARS else f"{metadata[:_METADATA_CHARS]}...")
    return one.id, one.state, one.tenant, one.backend, minute(one.created_at), minute(one.expires_at), shown
