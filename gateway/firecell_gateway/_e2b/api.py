"""All of E2B's routes, in groups that share a handler."""

from firecell._config import Config
from firecell._http.messages import RequestHead
from firecell._models.callers import Caller
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b import files, interpreter, processes, snapshots, tokens
from firecell_gateway._e2b.filesystem import Filesystem
from firecell_gateway._e2b.handlers import ContextsHandler, ControlHandler, RpcHandler, TrafficHandler
from firecell_gateway._e2b.sandboxes import SandboxRoutes
from firecell_gateway._web.access import AccessControl
from firecell_gateway._web.handler import Handler, Route


def admit_to_ports(access: AccessControl, config: Config) -> None:
    """Accept E2B's credentials at a port's own host name, which its `get_host` gives."""

    def caller_for(head: RequestHead, sandbox_id: str, _: int) -> Caller | None:
        holder = tokens.caller_with_traffic_token(access.keyring, sandbox_id, head[tokens.TRAFFIC_HEADER])
        return holder or (tokens.public_caller(access.keyring, sandbox_id) if config.e2b.public_ports else None)

    access.ingress.other_credentials.append(caller_for)


def groups(config: Config, tasks: TaskScope) -> list[tuple[type[Handler], list[Route], str]]:
    """Return each handler with its routes, and a pattern for its other paths, which it refuses in E2B's form."""
    return [
        (
            ControlHandler,
            [*SandboxRoutes(config).routes(), *snapshots.ROUTES],
            "/(?:v[23]/)?(?:sandboxes|snapshots|templates|volumes|secrets)(?:/.*)?",
        ),
        (TrafficHandler, [*files.ROUTES, interpreter.execute_route(config)], "/files/.*"),
        (ContextsHandler, interpreter.CONTEXT_ROUTES, "/contexts/.*"),
        (
            RpcHandler,
            [*processes.routes(config), *Filesystem(tasks).routes()],
            r"/(?:process|filesystem)\.\w+/.*",
        ),
    ]
