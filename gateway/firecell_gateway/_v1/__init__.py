"""The /v1 routes: a thin translation to the library."""

from firecell_gateway._v1 import (
    commands,
    contexts,
    executions,
    files,
    inquiries,
    keys,
    network,
    oversight,
    packages,
    ports,
    sandboxes,
    state,
)

ROUTES = [
    *sandboxes.ROUTES,
    *executions.ROUTES,
    *commands.ROUTES,
    *contexts.ROUTES,
    *files.ROUTES,
    *inquiries.ROUTES,
    *state.ROUTES,
    *keys.ROUTES,
    *network.ROUTES,
    *ports.ROUTES,
    *packages.ROUTES,
    *oversight.ROUTES,
]
