"""`firecell serve`: the one place where the library reaches up to the gateway."""

import argparse
import asyncio
import logging
import os

from msgspec.structs import replace

from firecell._config import Config, config_path, load_config
from firecell._data_dir import data_dir
from firecell._errors import InvalidRequest
from firecell._models.network import check_each
from firecell._network.rules import parse_target


def main(arguments: argparse.Namespace) -> int:
    from firecell_gateway._server import Settings, serve

    token = os.environ.get("FIRECELL_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("FIRECELL_TOKEN must be printable ASCII, because it travels in a header")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # It would log each call to Firecracker.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    folder = data_dir(arguments.data_dir)
    settings = Settings(
        arguments.host,
        arguments.port,
        arguments.backend,
        folder,
        arguments.pool,
        token or None,
        arguments.cull_idle,
        arguments.on_stop,
        arguments.snapshot_quota,
        arguments.trust_output,
        _with_private(load_config(config_path(arguments.config)), arguments.allow_private),
    )
    asyncio.run(serve(settings))
    return 0


def _with_private(config: Config, targets: list[str]) -> Config:
    try:
        check_each("--allow-private", targets, parse_target)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return replace(config, network=replace(config.network, allow_private=(*config.network.allow_private, *targets)))
