"""Calls to workers, which Ray carries. Sandboxes' output and files never go this way."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from firecell._cluster.models import NAMESPACE, worker_name
from firecell._errors import FirecellError, NodeLost


async def result_of(reference: Any) -> Any:
    """Await a call to a worker. It raises what the worker did, or NodeLost."""
    try:
        return await reference
    except RayTaskError as error:
        if isinstance(error.cause, FirecellError):
            raise error.cause from None
        raise FirecellError(f"a worker failed: {error.cause!r}") from error
    except RayError as error:
        raise NodeLost(f"Ray reports {type(error).__name__} for its worker") from error


async def worker_on(node: str) -> Any:
    try:
        return await asyncio.to_thread(ray.get_actor, worker_name(node), NAMESPACE)
    except ValueError:
        raise NodeLost(f"node {node} has no worker") from None


async def ray_nodes() -> list[dict[str, Any]]:
    return list(await asyncio.to_thread(ray.nodes))
