"""The /v1 routes: a thin translation to the library."""

from firecell_gateway._v1 import (
    audit,
    commands,
    contexts,
    executions,
    files,
    keys,
    network,
    queries,
    sandboxes,
    state,
)

ROUTES = [
    *sandboxes.ROUTES,
    *executions.ROUTES,
    *commands.ROUTES,
    *contexts.ROUTES,
    *files.ROUTES,
    *queries.ROUTES,
    *state.ROUTES,
    *keys.ROUTES,
    *network.ROUTES,
    *audit.ROUTES,
]
