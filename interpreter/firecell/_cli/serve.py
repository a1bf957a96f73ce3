"""`firecell serve`: the one place where the library reaches up to the gateway."""

import argparse
import asyncio
import logging
import os

from firecell._config import config_path, load_config
from firecell._data_dir import data_dir
from firecell._errors import InvalidRequest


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
        load_config(config_path(arguments.config)),
    )
    asyncio.run(serve(settings))
    return 0
