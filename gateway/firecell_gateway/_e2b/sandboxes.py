"""E2B's control plane for sandboxes."""

import asyncio
import datetime
import math
import os
import re
import weakref
from collections.abc import Awaitable, Callable

from firecell._config import Config
from firecell._errors import CheckpointNotFound, IdempotencyKeyReused, InvalidRequest, SandboxPaused
from firecell._manager.manager import OnUnclaimed
from firecell._models.checkpoints import ForkRequest
from firecell._models.names import DEFAULT_IMAGE
from firecell._models.parsing import build_request, checked_idempotency_key
from firecell._models.sandboxes import SandboxRequest
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b import network, requests, tokens
from firecell_gateway._e2b.charts import Json
from firecell_gateway._e2b.handlers import default_ttl
from firecell_gateway._e2b.options import page_of, refuse_if
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Route, open_to

# The SDKs offer a feature only from the version of E2B's agent that brought it.
ENVD_VERSION = "0.6.4"

_ONE = "/sandboxes/{id}"
_TEMPLATES = {"base": DEFAULT_IMAGE, "code-interpreter-v1": DEFAULT_IMAGE}
_AT_ONCE_S = 0.001
_NEVER = datetime.datetime(9999, 1, 1, tzinfo=datetime.UTC)
_ADDRESS = re.compile(r"^(?:[0-9.]+|\[[0-9a-f:.]+\])(?=:|$)")
_Key = tuple[str, str]


class IdempotentCreates:
    """Creations with an Idempotency-Key. A repeat gets the first one's sandbox, for as long as that lasts."""

    def __init__(self) -> None:
        self._made: dict[_Key, tuple[object, LiveSandbox]] = {}
        self._locks: weakref.WeakValueDictionary[_Key, asyncio.Lock] = weakref.WeakValueDictionary()

    async def once(
        self,
        tenant: str,
        key: str | None,
        request: object,
        create: Callable[[OnUnclaimed | None], Awaitable[LiveSandbox]],
    ) -> LiveSandbox:
        if (key := checked_idempotency_key(key)) is None:
            return await create(None)

        def remember(sandbox: LiveSandbox) -> None:
            self._made[tenant, key] = request, sandbox

        async with self._locks.setdefault((tenant, key), asyncio.Lock()):
            self._made = {name: made for name, made in self._made.items() if not made[1].end_reason}
            if (tenant, key) not in self._made:
                remember(await create(remember))
            first, sandbox = self._made[tenant, key]
        if first != request:
            raise IdempotencyKeyReused("this Idempotency-Key has already made a sandbox with other options")
        return sandbox


class SandboxRoutes:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._creates = IdempotentCreates()

    def routes(self) -> list[Route]:
        """Return the routes. Older SDKs create and connect without `/v2`."""
        return open_to(
            Audience.TENANT,
            *(Route("POST", f"{v}/sandboxes", "", self.e2b_create, 201, requests.NewSandbox) for v in ("/v2", "")),
            *(Route("POST", f"{v}{_ONE}/connect", "", self.e2b_connect, 200, requests.Connect) for v in ("/v2", "")),
            Route("GET", "/templates/aliases/{checkpoint}", "", self.e2b_find_template),
            Route("GET", "/v2/sandboxes", "", self.e2b_list, query=requests.SandboxQuery),
            Route("GET", _ONE, "", self.e2b_describe),
            Route("DELETE", _ONE, "", e2b_kill, 204),
            Route("POST", f"{_ONE}/timeout", "", e2b_set_timeout, 204, requests.Timeout),
            Route("POST", f"{_ONE}/pause", "", e2b_pause, 204, requests.Pause),
            Route("POST", f"{_ONE}/fork", "", self.e2b_fork, 201, requests.Fork),
            Route("GET", f"{_ONE}/metrics", "", e2b_metrics, query=requests.MetricsQuery),
            Route("PUT", f"{_ONE}/network", "", e2b_set_network, 204, network.NetworkUpdate),
        )

    async def e2b_create(self, call: Call) -> Json:
        asked: requests.NewSandbox = call.request
        asked.check()
        is_public = (ingress := asked.network or network.NetworkOptions()).allow_public_traffic
        remedy = "send the traffic token, or have the operator set `e2b.public_ports`"
        refuse_if(is_public and not self._config.e2b.public_ports, "public ports on this gateway", remedy)
        request, key = self._request_for(call, asked), call.header("Idempotency-Key") or None
        sandbox = await self._creates.once(
            call.caller.tenant, key, asked, lambda keep: call.view.create(request, if_unclaimed=keep)
        )
        opens_ports = self._config.e2b.public_ports and is_public is not False
        return await self._with_tokens(call, sandbox, opens_ports, ingress.mask_request_host)

    async def e2b_connect(self, call: Call) -> Json:
        sandbox = call.sandbox
        call.request.check()
        ttl_s, expires_at = _ttl(call), sandbox.stored().expires_at
        if sandbox.is_paused:
            sandbox.set_ttl(ttl_s)
            await sandbox.resume()
            call.response.set_status(201)
        elif expires_at and (expires_at - datetime.datetime.now(datetime.UTC)).total_seconds() < ttl_s:
            sandbox.set_ttl(ttl_s)
        return await self._with_tokens(call, sandbox)

    async def e2b_fork(self, call: Call) -> list[Json]:
        if (parent := call.sandbox).is_paused:
            raise InvalidRequest("the sandbox is paused; connect to it first")
        is_public = tokens.public_caller(call.keyring, parent.id) is not None
        children = await call.view.fork(parent.id, build_request(ForkRequest, count=call.request.count, ttl=_ttl(call)))
        host_mask = parent.stored().host_mask
        return [{"sandbox": await self._with_tokens(call, child, is_public, host_mask)} for child in children]

    async def e2b_describe(self, call: Call) -> Json:
        return self._detail(call, call.view.sandbox(call.path["id"]))

    async def e2b_list(self, call: Call) -> list[Json]:
        query: requests.SandboxQuery = call.query
        states, metadata = query.states(), query.wanted_metadata().items()

        def is_wanted(sandbox: LiveSandbox) -> bool:
            info = sandbox.info()
            return (
                info.state in states
                and metadata <= info.metadata.items()
                and (query.template is None or self._image_for(query.template) == _image_of(sandbox))
                and (query.started_after is None or info.created_at >= query.started_after)
            )

        page = page_of(call, filter(is_wanted, call.view.sandboxes()), lambda one: (one.stored().created_at, one.id))
        return [self._detail(call, sandbox) for sandbox in page]

    async def e2b_find_template(self, call: Call) -> Json:
        name = call.path["checkpoint"]
        if snapshot_id := self._snapshot_for(call, name):
            return {"templateID": snapshot_id, "public": False}
        if (image := self._image_for(name)) in (DEFAULT_IMAGE, *call.view.image_names()):
            return {"templateID": image, "public": True}
        raise CheckpointNotFound(f"no template, snapshot or image is called {name[:100]!r}")

    def _snapshot_for(self, call: Call, template: str) -> str | None:
        is_known = template in _TEMPLATES or template in self._config.e2b.templates
        snapshots = [] if is_known else call.view.checkpoints_called(template)
        return snapshots[-1].id if snapshots else None

    def _image_for(self, template: str) -> str:
        return (_TEMPLATES | self._config.e2b.templates).get(template, template)

    def _request_for(self, call: Call, asked: requests.NewSandbox) -> SandboxRequest:
        template, egress = asked.template_id, asked.network or network.Egress()
        snapshot_id = self._snapshot_for(call, template)
        policy = network.policy_for(call.view, egress, asked.allow_internet_access)
        limits = {"cpus": asked.cpu_count, "memory_mb": asked.memory_mb}
        return build_request(
            SandboxRequest,
            **({"checkpoint": snapshot_id} if snapshot_id else {"image": self._image_for(template)}),
            ttl=_ttl(call),
            root=True if self._config.e2b.root and not snapshot_id else None,
            env=asked.env_vars,
            metadata=asked.metadata,
            limits=limits if asked.has_size else None,
            # The most that a copy may have is its snapshot's policy.
            network=None if snapshot_id and not network.is_restricted(egress, asked.allow_internet_access) else policy,
            on_expiry=asked.on_expiry(),
            auto_resume=bool(asked.auto_resume and asked.auto_resume.enabled),
        )

    async def _with_tokens(
        self, call: Call, sandbox: LiveSandbox, opens_ports: bool = False, host_mask: str | None = None
    ) -> Json:
        if host_mask:
            sandbox.set_host_mask(host_mask)
        token = await tokens.access_token(call.keyring, sandbox, call.caller)
        if opens_ports:
            await tokens.open_ports_to_all(call.keyring, sandbox, call.caller)
        call.response.set_header("Cache-Control", "no-store")
        return self._summary(call, sandbox) | {
            "envdAccessToken": token,
            "trafficAccessToken": tokens.traffic_token(token),
        }

    def _summary(self, call: Call, sandbox: LiveSandbox) -> Json:
        """Describe a sandbox briefly.

        Without a `domain`, an SDK would turn to E2B's own. An address has no subdomains, so localhost takes its place.
        """
        origin = self._config.ports.origin
        return {
            "sandboxID": sandbox.id,
            "templateID": _image_of(sandbox),
            "alias": _image_of(sandbox),
            "clientID": "firecell",
            "envdVersion": ENVD_VERSION,
            "domain": origin.partition("*.")[2] if origin else _ADDRESS.sub("localhost", call.response.request.host),
        }

    def _detail(self, call: Call, sandbox: LiveSandbox) -> Json:
        info = sandbox.info()
        detail = self._summary(call, sandbox) | network.describe(call.view, info.network)
        is_public = self._config.e2b.public_ports and tokens.public_caller(call.keyring, sandbox.id) is not None
        detail["network"]["allowPublicTraffic"] = is_public
        if host_mask := sandbox.stored().host_mask:
            detail["network"]["maskRequestHost"] = host_mask
        return detail | {
            "startedAt": info.created_at,
            "endAt": info.expires_at or _NEVER,
            "cpuCount": math.ceil(info.limits.cpus or len(os.sched_getaffinity(0))),
            "memoryMB": info.limits.memory_mb,
            "diskSizeMB": info.limits.disk_mb,
            "state": info.state,
            # A paused sandbox is kept until it is killed.
            "pausedRetentionSeconds": None,
            "expiresAt": None,
            "metadata": info.metadata,
            "lifecycle": {
                "onTimeout": "kill" if info.on_expiry == "destroy" else "pause",
                "autoResume": info.auto_resume,
            },
        }


async def e2b_kill(call: Call) -> None:
    await call.sandbox.destroy()


async def e2b_set_timeout(call: Call) -> None:
    call.sandbox.set_ttl(_ttl(call))


async def e2b_pause(call: Call) -> None:
    sandbox = call.sandbox
    if sandbox.is_paused:
        raise SandboxPaused("the sandbox is already paused")
    await sandbox.pause(keep_memory=call.request.memory is not False)


async def e2b_metrics(call: Call) -> list[Json]:
    sandbox = call.view.sandbox(call.path["id"])
    shape, start, end = sandbox.stored().shape, call.query.start, call.query.end
    return [
        {
            "timestamp": sample.at,
            "timestampUnix": second,
            "cpuCount": math.ceil(sample.cpus),
            "cpuUsedPct": round(100 * sample.cpus_busy / sample.cpus, 2),
            "memUsed": sample.memory_bytes,
            "memTotal": shape.memory_mb * 2**20,
            "memCache": 0 if shape.has_disk else sample.disk_bytes,
            "diskUsed": sample.disk_bytes,
            "diskTotal": shape.disk_mb * 2**20,
        }
        for sample in await sandbox.usage.samples()
        if start <= (second := int(sample.at.timestamp())) <= end
    ]


async def e2b_set_network(call: Call) -> None:
    sandbox = call.sandbox
    policy = network.policy_for(call.view, call.request, call.request.allow_internet_access).policy()
    await sandbox.set_network(policy, may_widen=True)


def _ttl(call: Call) -> float:
    seconds: float | None = call.request.timeout
    return default_ttl(call) if seconds is None else max(seconds, _AT_ONCE_S)


def _image_of(sandbox: LiveSandbox) -> str:
    return sandbox.stored().shape.image_name
