"""The machine of a paused sandbox, from when it is frozen until it is thawed or its memory is released."""

import asyncio
import contextlib
import datetime
import random
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from firecell._backends.base import FreezingBackend, Machine
from firecell._config import Config
from firecell._errors import SandboxFailed
from firecell._kernels.instance import Instance
from firecell._models.stored import Freeze, StoredSandbox
from firecell._sandbox.services import Services
from firecell._sandbox.stored_state import StoredState

# At uneven times, so that no process can hide between the checks.
_CHECK_EVERY_S = 1.0, 3.0
# An honest process can be slow to stop, or be killed, and is then seen to have run once or twice.
_MAX_RUNS = 3
# For a thawed agent to notice that a kernel has ended.
_NOTICE_S = 0.2
# A sandbox that could do without its machine spends at most this share of its remaining `lifetime` frozen.
_SHARE_OF_LIFE = 0.1


class FrozenMachine:
    def __init__(
        self,
        machine: Machine,
        instance: Instance | None,
        stored: StoredState,
        services: Services,
        release: Callable[[str], asyncio.Task[None]],
    ) -> None:
        """`release` is given a reason, and must `close` this. A machine from an earlier gateway has no `instance`."""
        backend = services.snapshots.backend
        assert isinstance(backend, FreezingBackend)
        self.machine = machine
        self._freezer = backend.freezer(machine)
        self._instance = instance
        self._stored = stored
        self._capacity, self._config = services.capacity, services.config
        self._release = release
        self._stopped_pids = freeze.stopped_pids if (freeze := stored.value.freeze) else []
        self._timer: asyncio.TimerHandle | None = None
        self._runs = 0
        self._is_closed = False

    async def freeze(self, may_release: bool) -> Freeze:
        self._stopped_pids = await self._freezer.freeze()
        return Freeze(since=_now(), may_release=may_release, stopped_pids=self._stopped_pids)

    def thaw(self) -> Instance:
        self._freezer.thaw(self._stopped_pids)
        if self._instance is None:
            stored = self._stored.value
            self._instance = Instance(self.machine, stored.shape, stored.contexts)
            self._instance.assume_environment(stored.env)
        return self._instance

    def watch(self, accept_loss: bool = False) -> None:
        """Keep it frozen until its time is up or the host needs its memory. The store must have it as paused."""
        self._stop_watching()
        stored = self._stored.value
        assert stored.freeze
        freeze = replace(stored.freeze, may_release=stored.freeze.may_release or accept_loss)
        freeze.until = _release_time(replace(stored, freeze=freeze), self._config)
        self._stored.amend(freeze=freeze)
        if freeze.may_release:
            self._capacity.offer(stored.id, freeze.since, lambda: self._release("capacity"))
        self._set_timer(freeze.until)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep it from being released, for a resume. If the block raises, it is watched again."""
        self._stop_watching()
        try:
            yield
        except BaseException:
            if not self._is_closed:
                self.watch()
            raise

    async def has_its_kernels(self) -> bool:
        """Return False if the agent or a kernel was killed meanwhile, as by a host that ran out of memory."""
        if self._instance and self._instance.failure:
            return False
        if (is_intact := self._freezer.is_intact) and self._instance:
            return True
        if not self._freezer.is_alive:
            return False
        # Only the agent knows which processes are kernels. A new instance must also learn the agent's capabilities.
        instance = self.thaw()
        kernels = [kernel for kernel in instance.kernels.values() if not kernel.death]
        await asyncio.sleep(0 if is_intact else _NOTICE_S)
        with contextlib.suppress(SandboxFailed):
            for kernel in kernels:
                await kernel.relay.recall()
        self._stopped_pids = await self._freezer.freeze()
        return not (instance.failure or any(kernel.death for kernel in kernels))

    def close(self) -> None:
        """Stop watching for good. The machine stays frozen until `kill`."""
        self._is_closed = True
        self._stop_watching()

    async def kill(self) -> None:
        await (self._instance.close() if self._instance else self.machine.kill())

    def _stop_watching(self) -> None:
        self._capacity.withdraw(self._stored.value.id)
        if self._timer:
            self._timer.cancel()

    def _set_timer(self, until: datetime.datetime | None) -> None:
        wait_s = random.uniform(*_CHECK_EVERY_S)
        if until:
            wait_s = min(wait_s, (until - _now()).total_seconds())
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._check, until)

    def _check(self, until: datetime.datetime | None) -> None:
        self._runs += self._freezer.has_run()
        if until and until <= _now():
            self._release("time")
        elif self._runs > _MAX_RUNS:
            self._release("ran")
        elif not self._freezer.is_alive:
            self._release("died")
        else:
            self._set_timer(until)
            self._capacity.relieve_host()


def _release_time(stored: StoredSandbox, config: Config) -> datetime.datetime | None:
    freeze = stored.freeze
    assert freeze
    spans_s = [config.capacity.max_frozen_for, config.capacity.frozen_for if freeze.may_release else None]
    if lifetime_s := config.limits.max.lifetime:
        left_at_freeze_s = lifetime_s - stored.ran_by_now_s() + (_now() - freeze.since).total_seconds()
        spans_s.append(left_at_freeze_s * (_SHARE_OF_LIFE if freeze.may_release else 1))
    span_s = min((one for one in spans_s if one is not None), default=None)
    return None if span_s is None else freeze.since + datetime.timedelta(seconds=span_s)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
