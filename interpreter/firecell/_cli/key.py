"""`firecell key`: make, list and revoke tenants' keys on a running gateway."""

import argparse

import msgspec

from firecell._cli.formatting import minute, print_columns
from firecell._cli.terminal import note, printable
from firecell._models.keys import Key
from firecell._sdk.keys import Keys


def main(arguments: argparse.Namespace) -> int:
    keys = Keys(arguments.url, ca_file=arguments.ca_file)
    {"create": _create, "list": _list, "revoke": _revoke}[arguments.action](keys, arguments)
    return 0


def _create(keys: Keys, arguments: argparse.Namespace) -> None:
    key = keys.create(arguments.tenant, name=arguments.name, ttl=arguments.ttl)
    if arguments.json:
        print(msgspec.json.encode(key).decode())
    else:
        note(f"Made the key {key.id} for {key.tenant}. Its token is shown only now:")
        print(key.token)


def _list(keys: Keys, arguments: argparse.Namespace) -> None:
    listed = keys.list(arguments.tenant)
    if arguments.json:
        print(msgspec.json.encode(listed).decode())
        return
    print_columns([("ID", "TENANT", "CREATED", "EXPIRES", "NAME"), *map(_row, listed)])


def _revoke(keys: Keys, arguments: argparse.Namespace) -> None:
    keys.revoke(arguments.id)
    key_id = arguments.id.partition("_")[0]
    print(msgspec.json.encode({"revoked": key_id}).decode() if arguments.json else f"Revoked {key_id}")


def _row(key: Key) -> tuple[str, str, str, str, str]:
    name = " ".join(printable(key.name or "").split())
    return key.id, key.tenant, minute(key.created_at), minute(key.expires_at), name
