"""The /v1 routes: a thin translation to the library."""

from firecell_gateway._v1 import executions, files, inquiries, keys, network, oversight, sandboxes, state

ROUTES = [
    *sandboxes.ROUTES,
    *executions.ROUTES,
    *files.ROUTES,
    *inquiries.ROUTES,
    *state.ROUTES,
    *keys.ROUTES,
    *network.ROUTES,
    *oversight.ROUTES,
]
