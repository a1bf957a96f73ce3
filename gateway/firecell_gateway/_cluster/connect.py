"""A gateway's connection to Ray, with a clear error for whatever is lacking."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import socket
from urllib.parse import urlsplit

from firecell._errors import BackendUnavailable, InvalidRequest
from firecell_gateway._server import ServerSettings

_CONNECT_S = 10.0


def join(settings: ServerSettings, address: str) -> None:
    if address != "auto":
        _check_listens(address)
    if lacking := [name for name in ("ray", "psycopg", "botocore") if importlib.util.find_spec(name) is None]:
        raise BackendUnavailable(f"{lacking[0]} is not installed; install firecell with its extra `cluster`")
    # Under `uv run`, Ray would copy the working directory to every node.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray

    from firecell._cluster.models import NAMESPACE
    from firecell_gateway._cluster.server import serve_gateway

    try:
        # Workers would import from the folder that the gateway was started in, before their own packages.
        with contextlib.chdir("/"):
            ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BackendUnavailable(
            f"cannot join the Ray cluster at {address}: {error}\n"
            "A gateway runs on one of its nodes, with the same versions of Ray and Python."
        ) from None
    try:
        asyncio.run(serve_gateway(settings))
    finally:
        ray.shutdown()


def _check_listens(address: str) -> None:
    """Refuse a bad address. Ray would try for many minutes, and take `local` for an order to start a cluster."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or "/" in address:
        raise InvalidRequest(f"--cluster takes the HOST:PORT that `ray start --head` printed, or auto; not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise BackendUnavailable(f"no Ray cluster answers at {address}: {error}") from None
