"""The oversight of one sandbox. Whatever evaluates a client's text opens a case here first."""

import asyncio
import contextlib
import datetime
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from firecell._audit.admission import Admission
from firecell._audit.env_masking import current_masker, masker_of
from firecell._audit.services import AuditServices
from firecell._models.audit import Actor, AuditEntry, Submission
from firecell._models.callers import OPERATOR, RequestOrigin, current_origin
from firecell._models.contexts import DEFAULT_CONTEXT
from firecell._models.sandboxes import SandboxInfo, SandboxRequest
from firecell._models.stored import StoredSandbox

_DESCRIPTION = ("backend", "limits", "network", "data", "metadata", "expires_at")
_EMBEDDER = RequestOrigin(caller=OPERATOR, protocol="embedded", request_id="")


def record_event(oversight: AuditServices, sandbox_id: str, tenant: str, event: str, **details: object) -> None:
    """Something that the current caller did with what a sandbox has left."""
    now, caller = datetime.datetime.now(datetime.UTC), _actor(oversight)
    entry = AuditEntry(at=now, sandbox_id=sandbox_id, tenant=tenant, event=event, caller=caller, details=details)
    oversight.trail.put(uuid.uuid4().hex, entry)


class Auditor:
    def __init__(self, oversight: AuditServices, facts: Callable[[], StoredSandbox]) -> None:
        self.services = oversight
        self._facts = facts
        self.env_masker = masker_of(facts().id)
        self.env_masker.keep(facts().env)
        self._cases: set[Admission] = set()
        self._one_at_a_time = asyncio.Lock()
        self._has_ended = False
        self._destroyer: Actor | None = None

    def record(self, event: str, **details: object) -> None:
        """Something that the current caller did."""
        self.record_entry(event, caller=_actor(self.services), details=msgspec.to_builtins(details))

    @contextlib.contextmanager
    def recording(self, event: str, **details: object) -> Iterator[dict[str, object]]:
        """For work that may fail halfway. The block may add to the details."""
        status, error = "ok", None
        try:
            yield details
        except BaseException as failure:
            status, error = (
                ("error", type(failure).__name__) if isinstance(failure, Exception) else ("interrupted", None)
            )
            raise
        finally:
            self.record_entry(
                event, caller=_actor(self.services), details=msgspec.to_builtins(details), status=status, error=error
            )

    def open_entry(self, event: str) -> Callable[..., None]:
        """Returns what writes the details of one entry, as often as they change. From the second time it has an end."""
        key, entry, is_new = uuid.uuid4().hex, self._entry(event, caller=_actor(self.services)), True

        def write(**details: object) -> None:
            nonlocal is_new
            ended_at, is_new = None if is_new else datetime.datetime.now(datetime.UTC), False
            changed = msgspec.structs.replace(entry, details=msgspec.to_builtins(details), ended_at=ended_at)
            self.services.trail.put(key, changed)

        return write

    def record_entry(self, event: str, **fields: Any) -> None:
        self.services.trail.put(uuid.uuid4().hex, self._entry(event, **fields), self.env_masker)

    def record_created(self, info: SandboxInfo, request: SandboxRequest, parent_id: str | None) -> None:
        """The values of its variables may be secret, and are left out."""
        self.env_masker.keep(self._facts().env)
        if parent_id:
            self.env_masker.inherit(masker_of(parent_id))
        described = {name: value for name, value in msgspec.structs.asdict(info).items() if name in _DESCRIPTION}
        asked = {"env": sorted(self._facts().env), "checkpoint": request.checkpoint, "forked_from": parent_id}
        self.record("created", **{name: value for name, value in (described | asked).items() if value})

    def open_admission(self, submission: Submission, keeps_code: bool = True) -> Admission:
        if current_origin.get():
            current_masker.set(self.env_masker)
        entry = self._entry(
            "execution",
            caller=_actor(self.services),
            details=submission.details,
            execution_id=submission.id,
            kind=submission.kind,
            code=submission.code if keeps_code else None,
        )
        case = Admission(self.services, submission, entry, self._facts(), self._one_at_a_time)
        self._cases.add(case)
        case.on_close = self._cases.discard
        if self._has_ended:
            case.cancel("the sandbox ended", for_good=True)
        return case

    def held(self) -> set[str]:
        """The ids of the submissions that wait for a person."""
        return {case.id for case in self._cases if case.is_held}

    def interrupt(self, context_id: str = DEFAULT_CONTEXT) -> None:
        for case in self._cases:
            if case.context_id == context_id:
                case.cancel("it was interrupted while it waited")

    def withdraw(self, submission_id: str) -> None:
        for case in self._cases:
            if case.id == submission_id:
                case.withdraw("its client went away while it waited")

    def remember_destroyer(self) -> None:
        """A timer's context still names whoever set it, so an end has a caller only if this came first."""
        self._destroyer = _actor(self.services)

    def end(self, reason: str | None) -> None:
        self.record_entry("ended", caller=self._destroyer, details={"reason": reason})
        self._has_ended = True
        for case in self._cases:
            case.cancel("the sandbox ended", for_good=True)

    def _entry(self, event: str, **fields: Any) -> AuditEntry:
        facts, now = self._facts(), datetime.datetime.now(datetime.UTC)
        return AuditEntry(at=now, sandbox_id=facts.id, tenant=facts.tenant, event=event, **fields)


def _actor(oversight: AuditServices) -> Actor | None:
    if origin := current_origin.get() or (_EMBEDDER if oversight.is_embedded else None):
        caller = origin.caller
        return Actor(tenant=caller.tenant, key=caller.key, protocol=origin.protocol, request_id=origin.request_id)
    return None
