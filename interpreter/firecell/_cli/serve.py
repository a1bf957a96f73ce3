"""`firecell serve`: the one place where the library reaches up to the gateway."""

import argparse
import asyncio
import logging
import os
from pathlib import Path

from firecell._errors import InvalidRequest


def main(arguments: argparse.Namespace) -> int:
    from firecell_gateway._server import Settings, serve

    token = os.environ.get("FIRECELL_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("FIRECELL_TOKEN must be printable ASCII, because it travels in a header")
    user_data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    data_dir = arguments.data_dir or os.environ.get("FIRECELL_DATA_DIR") or Path(user_data, "firecell")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = Settings(
        arguments.host, arguments.port, arguments.backend, Path(data_dir), arguments.pool, token or None
    )
    asyncio.run(serve(settings))
    return 0
