"""Calls to workers, which Ray carries. Sandboxes' output and files never go this way."""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from firecell._cluster.models import NAMESPACE, worker_name
from firecell._errors import FirecellError, NodeLost

# Ray logs a traceback when it cannot unpickle the class of another firecell's worker, though calls to that still work.
logging.getLogger("ray._private.function_manager").addFilter(
    lambda record: not str(record.msg).startswith("Failed to load actor class")
)


async def call_worker(actor: Any, method: str, **arguments: object) -> Any:
    """Call a method of a worker. It raises what the worker did, or NodeLost.

    Arguments go by name. Where Ray cannot unpickle the class of another firecell's worker, it refuses any other.
    """
    try:
        return await getattr(actor, method).remote(**arguments)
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
